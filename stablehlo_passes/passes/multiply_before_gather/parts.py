"""Finds the parts of a matmul's operand that are gathered, and those of its result that are summed.

A part is a range of one axis: an operand of a concatenation, or a slice. Without either, the whole
tensor is the only part.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from stablehlo_passes.analysis.axes import (
    Axes,
    AxisPool,
    Labelled,
    before_converts,
    before_views,
    common,
    is_view,
    repeats_data,
    result_layout,
    size_of,
)
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.lookups import Lookup, lookup_of
from stablehlo_passes.ir import Op, Value, traits
from stablehlo_passes.ir.ops import Compare, Convert, Reduce, Scatter, Slice
from stablehlo_passes.ir.sharding import final_uses, unconstrained
from stablehlo_passes.ir.types import DType, is_float, with_entry
from stablehlo_passes.ir.walks import source_of


class Range(NamedTuple):
    """The indices of `whole` from `start` on, which are the axes `own`."""

    whole: Axes = ()
    start: int = 0
    own: Axes = ()


class OperandPart(NamedTuple):
    where: Range
    tensor: Labelled
    dtypes: list[DType]
    """The types to which it, or its table, is converted on the way to the matmul."""
    lookup: Lookup | None = None
    fill: float | None = None
    """What an index out of range gives. Without this, it gives the nearest row."""


class ResultPart(NamedTuple):
    where: Range
    tensor: Labelled
    scatter: Scatter | None = None
    lookup: Lookup | None = None
    bias: Labelled | None = None


def operand_parts(x: Labelled, pool: AxisPool, constants: ConstantValues) -> list[OperandPart]:
    joined, dtypes = before_converts(x, with_repeats=False)
    op = joined.value.producer
    if op is None or op.short_name != "concatenate" or not op.is_static:
        return [_gathered(OperandPart(Range(), x, []), constants)]
    dim = op.attribute("dimension")
    starts = accumulate((each.shape[dim] for each in op.operands), initial=0)
    return [
        _gathered(OperandPart(*_part(joined, dim, start, each, pool), dtypes), constants)
        for start, each in zip(starts, op.operands, strict=False)
        if each.type.size
    ]


def _part(
    whole: Labelled, dim: int, start: int, part: Value, pool: AxisPool
) -> tuple[Range, Labelled]:
    where = Range(whole.layout[dim], start, pool.get((part, start), part.shape[dim]))
    return where, Labelled(part, with_entry(whole.layout, dim, where.own))


def _gathered(part: OperandPart, constants: ConstantValues) -> OperandPart:
    """With its `lookup`, if it repeats the rows of a smaller table."""
    x, dtypes = before_converts(part.tensor, with_repeats=False)
    op, mask, fill = x.value.producer, None, None
    if op is not None and op.short_name == "select" and op.is_static:
        mask, picked, filler = op.operands
        op, fill = unconstrained(picked).producer, _zero_or_nan(filler, constants)
    if op is None or isinstance(op, Scatter) or not (lookup := lookup_of(op, constants, x.layout)):
        return part
    is_plain = mask is None or (
        fill is not None and _tests_bounds(Labelled(mask, x.layout), lookup, constants)
    )
    if not is_plain or size_of(lookup.rows) >= size_of(lookup.picks):
        return part
    return part._replace(dtypes=dtypes + part.dtypes, lookup=lookup, fill=fill)


def _zero_or_nan(x: Value, constants: ConstantValues) -> float | None:
    scalar = source_of(x, traits.VIEWS)
    array = constants.array(scalar) if is_float(x.dtype) and scalar.type.size == 1 else None
    number = math.inf if array is None else float(array.item())
    return number if number == 0 or math.isnan(number) else None


def _tests_bounds(mask: Labelled, lookup: Lookup, constants: ConstantValues) -> bool:
    """Whether it is `0 <= index <= last`, as in `jnp.take` and the gradient of a `segment_sum`."""
    if mask.value.rank != len(mask.layout):
        return False
    mask = before_views(mask)
    if isinstance(op := mask.value.producer, Reduce) and op.combiner == "and":
        is_plain = op.operand.type.size == op.result.type.size and constants.splat(op.init) == 1
        op = unconstrained(op.operand).producer if is_plain else None
    if op is None or op.short_name != "and" or mask.axes != lookup.index.axes:
        return False
    index = unconstrained(lookup.index.value)
    tests = [unconstrained(x).producer for x in op.operands]
    return [("GE", 0), ("LE", size_of(lookup.rows) - 1)] == [
        (test.direction, constants.splat(test.operands[1]))
        for test in tests
        if isinstance(test, Compare) and unconstrained(test.operand) is index
    ]


def result_parts(x: Labelled, pool: AxisPool, constants: ConstantValues) -> list[ResultPart]:
    users = [use.op for use in final_uses(x.value)]
    cuts = {tuple(_cut_dims(op)) if isinstance(op, Slice) else () for op in users}
    if len(cuts) != 1 or len(dims := cuts.pop()) != 1:
        return [_summed(ResultPart(Range(), x), constants)]
    return [
        _summed(ResultPart(*_part(x, dims[0], op.starts[dims[0]], op.result, pool)), constants)
        for op in users
        if isinstance(op, Slice)
    ]


def _cut_dims(op: Slice) -> Iterator[int]:
    if set(op.strides) == {1} and op.result.type.size:
        yield from (dim for dim, n in enumerate(op.result.shape) if n != op.operand.shape[dim])


def _summed(part: ResultPart, constants: ConstantValues) -> ResultPart:
    """With its `lookup`, if its rows are only added up into fewer, perhaps after a bias."""
    x, bias = part.tensor, None
    while (op := x.value.sole_user) and op.is_static and not isinstance(op, Scatter):
        layout = None
        if op.short_name == "add" and bias is None:
            [other] = (each for each in op.operands if each is not x.value)
            bias, layout = before_views(Labelled(other, x.layout)), x.layout
        elif _keeps_numbers(op):
            layout = x.layout if isinstance(op, Convert) else result_layout(op, x.layout, True)
        if layout is None:
            return part
        x = Labelled(op.result, layout)
    if not isinstance(op, Scatter) or op.operands[-1] is not x.value:
        return part
    lookup = lookup_of(op, constants, x.layout)
    if not lookup or size_of(lookup.rows) >= size_of(lookup.picks):
        return part
    is_the_same_for_all = bias is None or not common(bias.axes, lookup.picks)
    return part._replace(scatter=op, lookup=lookup, bias=bias) if is_the_same_for_all else part


def _keeps_numbers(op: Op) -> bool:
    if isinstance(op, Convert):
        return is_float(op.result.dtype) and op.result.dtype.itemsize > 1
    return op.is_marker or (is_view(op) and not repeats_data(op))
