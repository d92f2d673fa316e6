"""Follows a few axes, such as the tokens and the experts, from one tensor of an op to its others.

An op that they can be followed through treats each of their indices by itself, or sums over them.
So it can be built again for some of the indices.

Unlike a `Layout`, this says nothing of a tensor's other axes. So a walk may come to a tensor by any
route, and gives it the same description.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stablehlo_passes.analysis.axes import Axes, Axis, AxisPool, Labelled, Layout, size_of
from stablehlo_passes.analysis.labels import OpLabels, labels_of, mixed_dims
from stablehlo_passes.ir import Builder, Op, TensorType, Value, traits
from stablehlo_passes.ir.builder import spaced
from stablehlo_passes.ir.ops import (
    Dims,
    Dot,
    Elementwise,
    Iota,
    Pad,
    Reduce,
    Reshape,
    Scatter,
    Slice,
)
from stablehlo_passes.ir.types import with_entry

_FIT_FOR_SLOTS = traits.VIEWS | traits.SLICING | {"concatenate", "dot_general", "pad", "reduce"}


class Place(NamedTuple):
    """An axis lies in dimension `dim`, after `outer` indices of other axes.

    As in a pad, `low` and `high` count the indices that the tensor has before and after those of
    the axis. The axis is then a *window*. They are negative where a slice has dropped some.
    """

    axis: Axis
    dim: int
    outer: int = 1
    low: int = 0
    high: int = 0

    @property
    def size(self) -> int:
        return self.low + self.axis.size + self.high

    @property
    def is_window(self) -> bool:
        return bool(self.low or self.high)

    def reshaped(self, old: Dims, new: Dims, split: bool = False) -> "Place | None":
        """None if the reshape cuts through the axis. With `split`, that raises `AxisWasSplit`."""
        major = math.prod(old[: self.dim]) * self.outer
        for dim, size in enumerate(new if all(new) else ()):
            outer, left = divmod(major, math.prod(new[:dim]))
            if not outer or left or size % outer:
                continue
            if (room := size // outer) % self.size == 0:
                return self._replace(dim=dim, outer=outer)
            if split and room > 1 and self.size % room == 0 and not self.is_window:
                self.axis.split(room)
        return None

    def shifted(self, op: Pad | Slice, is_forward: bool) -> "Place | None":
        """From the op's operand to its result, or back. It must have its dimension to itself."""
        dim, sign = self.dim, 1 if is_forward else -1
        if isinstance(op, Pad):
            low, high, is_dense = op.low[dim], op.high[dim], not op.interior[dim]
        else:
            low, high = -op.starts[dim], op.limits[dim] - op.operand.shape[dim]
            is_dense = op.strides[dim] == 1
        moved = self._replace(low=self.low + sign * low, high=self.high + sign * high)
        is_alone = self.size == (op.operand if is_forward else op.result).shape[dim]
        return moved if is_dense and is_alone and moved.size > 0 else None


@dataclass(frozen=True)
class Tracked:
    """A tensor, and where it has the followed axes. It is the same all along any that it lacks."""

    value: Value
    places: frozenset[Place] = frozenset()

    @staticmethod
    def at(value: Value, *places: Place) -> "Tracked":
        return Tracked(value, frozenset(places))

    @staticmethod
    def of(x: Labelled, axes: Collection[Axis]) -> "Tracked":
        places = (
            Place(axis, dim, size_of(held[:index]))
            for dim, held in enumerate(x.layout)
            for index, axis in enumerate(held)
            if axis in axes and axis.size > 1
        )
        return Tracked.at(x.value, *places)

    @cached_property
    def axes(self) -> Axes:
        return tuple(x.axis for x in sorted(self.places, key=lambda x: (x.dim, x.outer)))

    @cached_property
    def rest(self) -> Dims:
        """The shape that remains for one index of each followed axis."""
        shape = list(self.value.shape)
        for place in self.places:
            shape[place.dim] //= place.size
        return tuple(shape)

    @property
    def width(self) -> int:
        return math.prod(self.rest)

    @property
    def has_window(self) -> bool:
        return any(place.is_window for place in self.places)

    def has(self, axes: Collection[Axis]) -> bool:
        return set(self.axes).issuperset(axes)

    def only(self, axes: Collection[Axis]) -> "Tracked":
        return Tracked(self.value, frozenset(x for x in self.places if x.axis in axes))

    def place(self, axis: Axis) -> Place:
        return next(place for place in self.places if place.axis is axis)

    def resized(self, axis: Axis, count: int) -> TensorType:
        """Its type with that many indices of the axis, if it has the axis."""
        if axis not in self.axes:
            return self.value.type
        place, shape = self.place(axis), self.value.shape
        size = shape[place.dim] // place.size * count
        return self.value.type.with_shape(with_entry(shape, place.dim, size))

    def unfolded(self, axis: Axis, count: int) -> Dims:
        """The shape of `resized`, in which the axis has the dimension `dim + 1` to itself."""
        place, shape = self.place(axis), self.value.shape
        inner = shape[place.dim] // place.size // place.outer
        return (*shape[: place.dim], place.outer, count, inner, *shape[place.dim + 1 :])

    def after_splits(self) -> "Tracked":
        """With the parts of any axis that a reshape has split since. It must have no window."""
        places = (
            place._replace(axis=part, outer=place.outer * size_of(parts[:index]))
            for place in self.places
            for parts in [place.axis.leaves()]
            for index, part in enumerate(parts)
        )
        return Tracked.at(self.value, *places)

    def in_window(self, b: Builder, layout: Layout | None = None) -> Labelled:
        """Without the indices before and after a window. The layout is one from `labelled`."""
        kept = {x.dim: spaced(x.low, x.axis.size, 1) for x in self.places if x.is_window}
        return Labelled(b.slice_along(self.value, kept), layout or self.labelled().layout)

    def labelled(
        self, pool: AxisPool | None = None, labels: Sequence[Hashable] | None = None
    ) -> Labelled:
        """The other axes come from the pool, named after the `labels` of their dimensions.

        A dimension with a window gets that axis alone, so its value must be `in_window`.
        """
        layout, pool = [], pool or AxisPool()
        for dim, label in enumerate(labels or range(self.value.rank)):
            held: Axes = ()
            size = self.value.shape[dim]
            for place in sorted((x for x in self.places if x.dim == dim), key=lambda x: x.outer):
                held += (*pool.get((label, len(held)), place.outer // size_of(held)), place.axis)
                size -= place.low + place.high
            layout.append(held + pool.get((label, len(held)), size // size_of(held)))
        return Labelled(self.value, tuple(layout))


@dataclass(frozen=True)
class Step:
    """An op, and where each of its tensors has the followed axes."""

    op: Op
    operands: tuple[Tracked, ...]
    results: tuple[Tracked, ...]

    @property
    def result(self) -> Tracked:
        return self.results[0]

    @property
    def tensors(self) -> list[Tracked]:
        return [*self.operands, *self.results]

    @property
    def is_sum(self) -> bool:
        """Whether it is a matmul or a reduction over all the followed axes."""
        return not self.result.places and any(x.places for x in self.operands)


def follow(op: Op, x: Tracked, split: bool = False, labels: OpLabels | None = None) -> Step | None:
    """From one of the op's tensors. None if the op is not known, or moves data along an axis.

    `split` is as in `Place.reshaped`. `labels` stand in for `labels_of(op)`.
    """
    values, count = [*op.operands, *op.results], len(op.operands)
    if not (labels := labels or labels_of(op)) and not isinstance(op, Reshape):
        return None
    found: list[list[Place]] = [[] for _ in values]
    for place in x.places:
        places = _places(op, values, values.index(x.value), place, split, labels)
        if not places or not (places[-1] or isinstance(op, Dot | Reduce)):
            return None
        for own, each in zip(found, places, strict=True):
            own += [each] if each else []
    tensors = tuple(Tracked.at(value, *own) for value, own in zip(values, found, strict=True))
    is_consistent = all(y == x for y in tensors if y.value is x.value)
    return Step(op, tensors[:count], tensors[count:]) if is_consistent else None


def _places(
    op: Op, values: list[Value], position: int, place: Place, split: bool, labels: OpLabels | None
) -> list[Place | None] | None:
    """The place of one axis in each of the op's values, given that in the one at `position`."""
    if labels is None:  # A reshape keeps the number of indices that are major to each axis.
        other = place.reshaped(values[position].shape, values[1 - position].shape, split)
    elif isinstance(op, Pad | Slice) and place.dim in (mixed_dims(op) or ()):
        other = place.shifted(op, is_forward=position == 0)
    else:
        each = labels[0] + labels[1]
        label = each[position][place.dim]
        # A dimension along which the op moves data has a label of its own in each tensor.
        is_mixed = type(label) is object or (isinstance(op, Iota) and op.dim == place.dim)
        # A scatter's target and updates must both have the axis, though its indices need not.
        if is_mixed or (isinstance(op, Scatter) and label not in each[2]):
            return None
        return [place._replace(dim=own.index(label)) if label in own else None for own in each]
    operand, result = (other, place) if position else (place, other)
    return [operand, *[None] * (len(values) - 2), result] if other else None


def across(op: Op, x: Tracked, split: bool = False) -> list[Tracked] | None:
    """The op's operands and then its result, if `InSlots` can rebuild it or take it as a sum."""
    is_known = isinstance(op, Elementwise) or op.short_name in _FIT_FOR_SLOTS or op.is_marker
    if not is_known or len(op.results) != 1 or not op.is_static or not op.result.type.size:
        return None
    if not (step := follow(op, x, split)) or not all(map(_has_whole_axes, step.tensors)):
        return None
    moves_window = isinstance(op, Pad | Slice) and step.operands[0].places != step.result.places
    return None if moves_window and len(mixed_dims(op) or ()) > 1 else step.tensors


def sources(x: Tracked, split: bool = False) -> list[Tracked] | None:
    """The operands of its producer."""
    found = across(x.value.producer, x, split) if x.value.producer else None
    return found and found[:-1]


def _has_whole_axes(x: Tracked) -> bool:
    """Whether it lacks no index, and has at most one window, in a dimension of its own."""
    windows = [place for place in x.places if place.is_window]
    return len(windows) < 2 and all(
        min(place.low, place.high) >= 0 and place.size == x.value.shape[place.dim]
        for place in windows
    )
