"""The ops that take some rows from a tensor, and those that put some rows among zeros."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate

from stablehlo_passes.analysis.axes import Axis, Labelled, Layout, common, size_of
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.analysis.lookups import Lookup, lookup_of, unclamped_indices
from stablehlo_passes.analysis.tracking import Place, Step, Tracked
from stablehlo_passes.ir import Builder, Op, Value, traits
from stablehlo_passes.ir.ops import Broadcast, Gather, Pad, Scatter, Slice
from stablehlo_passes.ir.types import has_zero, with_entry
from stablehlo_passes.ir.walks import source_of
from stablehlo_passes.passes.skip_unused_rows.selections import Picks, Selection, Window

TAKING = traits.SLICING | {"gather"}
PUTTING = traits.JOINING | {"scatter"}

_axis = cache(Axis)
"""Accesses to the same rows must have the same axes. None of these is ever split."""


@dataclass(frozen=True)
class Access(Step):
    """One axis along which an op takes or puts rows. It may also do so along others."""

    whole: Tracked
    """The only one of the op's tensors that has the axis."""
    selection: Selection
    build: Callable[[Builder, Value, Selection], Value]
    """Does the op's job on a tensor that has only the rows of a selection which holds its own.

    For an op that puts, that tensor is zeros.
    """

    @property
    def is_taking(self) -> bool:
        return self.op.short_name in TAKING


def accesses_of(op: Op, constants: ConstantValues) -> list[Access]:
    """The one that skips the most first."""
    if op.short_name not in TAKING | PUTTING or not op.is_static:
        return []
    if not all(x.type.size for x in (*op.operands, *op.results)):
        return []
    find = _of_lookup if isinstance(op, Gather | Scatter) else _of_windows
    fewer = (x for x in find(op, constants) if x.selection.count < x.selection.axis.size)
    return sorted(fewer, key=lambda x: x.selection.count / x.selection.axis.size)


def _access(
    op: Op, places: Sequence[Place], selection: Selection, build: Callable[..., Value]
) -> Access:
    whole = Tracked.at(op.operand if op.short_name in TAKING else op.result, *places)
    *operands, result = (
        whole if x is whole.value else Tracked(x) for x in (*op.operands, op.result)
    )
    return Access(op, tuple(operands), (result,), whole, selection, build)


def is_zero(x: Value, constants: ConstantValues) -> bool:
    scalar = source_of(x, traits.VIEWS)
    is_plain = scalar.producer is not None and scalar.producer.short_name in ("constant", "convert")
    return is_plain and has_zero(x.dtype) and constants.splat(scalar) == 0


def _of_windows(op: Op, constants: ConstantValues) -> Iterator[Access]:
    """One for each dimension, or none if the op puts its rows among anything but zeros."""
    part, whole = (op.result, op.operand) if op.short_name in TAKING else (op.operand, op.result)
    starts: Sequence[Value | int]
    steps: Sequence[int] = [1] * whole.rank
    if isinstance(op, Slice):
        starts, steps = op.starts, op.strides
    elif op.short_name == "dynamic_slice":
        starts = _clamped(whole, op.operands[1:], part, constants)
    elif op.short_name == "dynamic_update_slice" and is_zero(op.operand, constants):
        part = op.operands[1]
        starts = _clamped(whole, op.operands[2:], part, constants)
    elif isinstance(op, Pad) and is_zero(op.fill, constants) and min((0, *op.low, *op.high)) == 0:
        starts, steps = op.low, [gap + 1 for gap in op.interior]
    elif op.short_name == "concatenate" and (found := _only_nonzero_part(op, constants)):
        starts, part = found
    else:
        return
    axes = [_axis(size, "rows") for size in whole.shape]
    windows = list(map(Window, axes, starts, part.shape, steps))
    for dim, window in enumerate(windows):
        yield _access(
            op, [Place(window.axis, dim)], window, partial(_within, op, part, windows, dim)
        )


def _only_nonzero_part(op: Op, constants: ConstantValues) -> tuple[Sequence[int], Value] | None:
    """That of a concatenation, and before it where it starts."""
    dim, operands = op.attribute("dimension"), op.operands
    starts = accumulate((x.shape[dim] for x in operands), initial=0)
    kept = [(n, x) for n, x in zip(starts, operands, strict=False) if not is_zero(x, constants)]
    if len(kept) != 1:
        return None
    [(start, part)] = kept
    return with_entry([0] * part.rank, dim, start), part


def _clamped(
    whole: Value, starts: Sequence[Value], part: Value, constants: ConstantValues
) -> list[Value | int]:
    clamped = []
    for size, start, count in zip(whole.shape, starts, part.shape, strict=True):
        known = 0 if size == count else constants.splat(start)
        clamped.append(start if known is None else min(max(int(known), 0), size - count))
    return clamped


def _within(
    op: Op, part: Value, windows: list[Window], dim: int, b: Builder, x: Value, selection: Window
) -> Value:
    own, axis = windows[dim], Axis(selection.count, "selected")
    if own == selection:
        own = Window(axis, 0, own.count)
    else:
        assert isinstance(own.start, int) and isinstance(selection.start, int)
        own = Window(axis, own.start - selection.start, own.count, own.step)
    x, move = (x, Window.take_along) if op.short_name in TAKING else (part, Window.put_along)
    for each, window in enumerate(with_entry(windows, dim, own)):
        if window.count < window.axis.size:
            x = move(window, b, x, each)
    return x


def _of_lookup(op: Op, constants: ConstantValues) -> Iterator[Access]:
    if isinstance(op, Scatter) and not is_zero(op.operand, constants):
        return
    unclamped = unclamped_indices(op, constants) if isinstance(op, Scatter) else None
    if (lookup := lookup_of(op, constants, indices=unclamped)) is None:
        return
    table, rows = lookup.table, _axis(size_of(lookup.rows), "rows")
    axes = {x: _axis(x.size, n) for n, x in enumerate(lookup.index.axes)}
    batch = (Place(axes[x], table.layout.index((x,))) for x in common(axes, table.axes))
    index = source_of(lookup.index.value, _keeps_order)
    picks = Picks(rows, index, tuple(axes.values()), tuple(axes[x] for x in lookup.picks))
    if isinstance(op, Gather):
        build = partial(_gathered, lookup)
    else:
        build = partial(_scattered, lookup, unclamped is not None)
    yield _access(op, [Place(rows, lookup.dim), *batch], picks, build)


def _keeps_order(op: Op) -> bool:
    """So that a gather and the scatter in its gradient are seen to have the same index."""
    if isinstance(op, Broadcast) and op.is_static:
        return op.result.type.size == op.operand.type.size and list(op.dims) == sorted(op.dims)
    return op.is_static and op.short_name in ("reshape", "sdy.sharding_constraint")


def _of_the_picks(lookup: Lookup) -> Layout:
    return with_entry(lookup.table.layout, lookup.dim, lookup.picks)


def _gathered(lookup: Lookup, b: Builder, x: Value, _: Selection) -> Value:
    return LabelledBuilder(b).arrange(Labelled(x, _of_the_picks(lookup)), lookup.picked.layout)


def _scattered(lookup: Lookup, clamps: bool, b: Builder, _: Value, __: Selection) -> Value:
    lb, layout, size = LabelledBuilder(b), _of_the_picks(lookup), size_of(lookup.rows)
    index = lb.clamped_index(lookup.index, size) if clamps else lookup.index
    # The scatter drops the others, but the gathers that will stand beside it clamp them.
    is_inside = lb.is_index(index, size)
    if lb.size(lookup.picks) == 1:
        return lb.arrange(lb.select(is_inside, lookup.picked, 0), layout)
    # The updates of one row are added up first, in the last of their places, so that later ops
    # round their sum and not each term.
    last = lb.put(lb.positions(lookup.picks), lookup.rows, index, lookup.picks, "maximum")
    places = lb.select(is_inside, lb.take(last, lookup.rows, index), -1)
    return lb.arrange(lb.put(lookup.picked, lookup.picks, places, lookup.picks), layout)
