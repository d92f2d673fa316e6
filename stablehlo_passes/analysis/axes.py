"""Follows the meaning of each axis through transposes, reshapes and broadcasts.

An `Axis` is a logical index, such as "head". A `Layout` says which axes each dimension of a tensor
holds, major first: several after a reshape that merges, and none for a dimension of size one or one
along which the tensor only repeats.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from stablehlo_passes.ir import Op, Value, traits
from stablehlo_passes.ir.ops import (
    Broadcast,
    Constant,
    Convert,
    Reduce,
    Reshape,
    Transpose,
)
from stablehlo_passes.ir.types import DType

T = TypeVar("T")


@dataclass(eq=False)
class Axis:
    """A logical index. Two axes of the same size are still different ones."""

    size: int
    origin: Hashable
    """Shared by the parts of an axis that was split."""
    parts: tuple["Axis", ...] = ()

    def leaves(self) -> "Axes":
        return tuple(leaf for part in self.parts for leaf in part.leaves()) or (self,)

    def split(self, major: int) -> NoReturn:
        self.parts = (Axis(major, self.origin), Axis(self.size // major, self.origin))
        raise AxisWasSplit


Axes = tuple[Axis, ...]
Layout = tuple[Axes, ...]


class AxisWasSplit(Exception):
    """A reshape cut through an axis. Every layout made so far is stale: start the match again."""


class AxisPool:
    """Hands out axes by name, and remembers their splits from one try at a match to the next."""

    def __init__(self) -> None:
        self._axes: dict[Hashable, Axis] = {}

    @property
    def axes(self) -> Axes:
        """Every axis that was handed out, oldest first."""
        return flatten(axis.leaves() for axis in self._axes.values())

    def settled(self, match: Callable[["AxisPool"], T]) -> T:
        """Tries the match until no axis is split any more."""
        while True:
            with suppress(AxisWasSplit):
                return match(self)

    def get(self, name: Hashable, size: int) -> Axes:
        if size == 1:
            return ()
        return self._axes.setdefault((name, size), Axis(size, name)).leaves()

    def labelled(self, x: Value, labels: Iterable[Hashable]) -> "Labelled":
        """Each dimension gets the axes of its label."""
        return Labelled(x, tuple(map(self.get, labels, x.shape)))


@dataclass(frozen=True)
class Labelled:
    """A tensor whose axes are known. It is taken to be constant along every other axis."""

    value: Value
    layout: Layout

    @property
    def axes(self) -> Axes:
        return flatten(self.layout)


def flatten(layout: Iterable[Axes]) -> Axes:
    return tuple(axis for dim in layout for axis in dim)


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def without(axes: Iterable[Axis], excluded: Iterable[Axis]) -> Axes:
    excluded = set(excluded)
    return tuple(axis for axis in axes if axis not in excluded)


def common(axes: Iterable[Axis], others: Iterable[Axis]) -> Axes:
    others = set(others)
    return tuple(axis for axis in axes if axis in others)


def union(*groups: Iterable[Axis]) -> Axes:
    return tuple(dict.fromkeys(axis for group in groups for axis in group))


def varying_axes(layout: Layout, compact_shape: Sequence[int]) -> Axes:
    """The axes along which a compacted array still has more than one element."""
    return flatten(dim for dim, size in zip(layout, compact_shape, strict=True) if size > 1)


def elementwise_operands(op: Op, layout: Layout) -> list[Labelled]:
    """The op's operands. Each has the result's layout, unless it is a scalar."""
    return [Labelled(x, layout if x.rank else ()) for x in op.operands]


def moves_data_only(op: Op) -> bool:
    """Whether the op is one of `traits.VIEWS`, or a sum that only drops dimensions of size one."""
    if isinstance(op, Reduce):
        return _is_squeeze(op)
    return op.short_name in traits.VIEWS


def is_view(op: Op) -> bool:
    """`moves_data_only`, for an op whose shapes may be symbolic. False if they are."""
    return op.is_static and moves_data_only(op)


def before_views(x: Labelled, split: bool = False) -> Labelled:
    """The tensor before any ops that `moves_data_only`. It lacks the axes that those repeat.

    It looks through markers too, so the caller must mind the walls.
    """
    while (op := x.value.producer) and (is_view(op) or (op.is_marker and op.is_static)):
        if (layout := operand_layout(op, x.layout, split)) is None:
            break
        x = Labelled(op.operand, layout)
    return x


def before_converts(x: Labelled, with_repeats: bool = True) -> tuple[Labelled, list[DType]]:
    """Like `before_views`, but before converts too. Also gives their result types, in order."""
    dtypes: list[DType] = []
    while True:
        if len((earlier := before_views(x, split=True)).axes) == len(x.axes) or with_repeats:
            x = earlier
        if not isinstance(op := x.value.producer, Convert) or not op.is_static:
            return x, dtypes
        x, dtypes = Labelled(op.operand, x.layout), [op.result.dtype, *dtypes]


def repeats_data(op: Op) -> bool:
    return isinstance(op, Broadcast) and op.result.type.size != op.operand.type.size


def kept_dims(op: Op) -> dict[int, int]:
    """Maps each dimension that a shape op or a reduction leaves whole to its place in the result.

    Dimensions of size one are left out.
    """
    moves: dict[int, int] = {}
    match op:
        case Transpose():
            moves = {old: new for new, old in enumerate(op.permutation)}
        case Broadcast():
            moves = dict(enumerate(op.dims))
        case Reduce():
            kept = (dim for dim in range(op.operand.rank) if dim not in op.dims)
            moves = {old: new for new, old in enumerate(kept)}
        case Reshape():
            # A dimension stays whole if its size, and the product of the sizes before it, do.
            before, after = (
                {(math.prod(x.shape[:dim]), size): dim for dim, size in enumerate(x.shape)}
                for x in (op.operand, op.result)
            )
            moves = {dim: after[place] for place, dim in before.items() if place in after}
    return {old: new for old, new in moves.items() if op.operand.shape[old] != 1}


def result_layout(op: Op, operand: Layout, split: bool = False) -> Layout | None:
    """The layout after an op that `moves_data_only`.

    A reshape that cuts through an axis gives None, or with `split` raises `AxisWasSplit`.
    """
    match op:
        case Transpose():
            return tuple(operand[dim] for dim in op.permutation)
        case Broadcast():
            placed = dict(zip(op.dims, operand, strict=True))
            return tuple(placed.get(dim, ()) for dim in range(op.result.rank))
    return _regroup(operand, op.operand.shape, op.result.shape, split)


def operand_layout(op: Op, result: Layout, split: bool = False) -> Layout | None:
    """The layout before an op that `moves_data_only`. `split` is as in `result_layout`."""
    match op:
        case Transpose():
            return tuple(result[op.permutation.index(dim)] for dim in range(len(result)))
        case Broadcast():
            sizes = op.operand.shape
            return tuple(result[d] if n > 1 else () for d, n in zip(op.dims, sizes, strict=True))
    return _regroup(result, op.result.shape, op.operand.shape, split)


def merged(layouts: Sequence[Layout]) -> Layout | None:
    """The layout of an elementwise op's result, unless those of its operands disagree."""
    if len(set(map(len, layouts))) != 1:
        return None
    dims = []
    for choices in zip(*layouts, strict=True):
        if len(held := set(filter(None, choices))) > 1:
            return None
        dims.append(held.pop() if held else ())
    return tuple(dims) if len(union(*dims)) == len(flatten(dims)) else None


def _regroup(layout: Layout, old: Sequence[int], new: Sequence[int], split: bool) -> Layout | None:
    """A reshape leaves each axis at its place: the number of indices that are major to it."""
    places = {
        math.prod(old[:dim]) * size_of(held[:index]): axis
        for dim, held in enumerate(layout)
        for index, axis in enumerate(held)
    }
    regrouped, place = [], 1
    for size in new:
        held: Axes = ()
        room = size
        while room > 1 and (axis := places.pop(place * size_of(held), None)):
            if room % axis.size:
                if split and axis.size % room == 0:
                    axis.split(room)
                return None
            held, room = (*held, axis), room // axis.size
        if held and room > 1:
            return None
        regrouped.append(held)
        place *= size
    return None if places else tuple(regrouped)


def _is_squeeze(op: Reduce) -> bool:
    """The gradient of a broadcast sums over dimensions of size one."""
    if op.combiner != "add" or any(op.operand.shape[dim] != 1 for dim in op.dims):
        return False
    init = op.init.producer
    return isinstance(init, Constant) and bool(init.array == 0)
