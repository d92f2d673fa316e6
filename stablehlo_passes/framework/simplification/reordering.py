"""The ops that work in any order of axes, and how to rebuild one in another order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from stablehlo_passes.framework.simplification.permutations import (
    identity_order,
    inverse,
    only_changes_unit_axes,
    permuted,
)
from stablehlo_passes.ir import Builder, Op, Value, sharding
from stablehlo_passes.ir.ops import (
    Broadcast,
    Dims,
    Elementwise,
    Pad,
    Pooling,
    Reduce,
    Reshape,
    ShardingConstraint,
    Slice,
)
from stablehlo_passes.ir.types import long_axes

# A `reverse` is left alone: XLA recognizes a backward convolution by the one before its kernel.
_VIEWS = (Broadcast, Elementwise, Pad, Pooling, Reduce, Reshape, ShardingConstraint, Slice)
_PER_AXIS_ATTRIBUTES = {
    Pad: "edge_padding_low edge_padding_high interior_padding",
    Slice: "start_indices limit_indices strides",
    Pooling: "window_dimensions window_strides base_dilations window_dilations",
}


class OpOrders(NamedTuple):
    """The permutations by which a rebuilt op's operands and results are transposed."""

    operands: Dims
    results: Dims


def works_in_any_order(op: Op) -> bool:
    """But for any wall, which `Region` minds."""
    is_known = isinstance(op, _VIEWS) or op.short_name == "concatenate" or op.is_marker
    if not is_known or not op.is_static:
        return False
    if isinstance(op, Broadcast | Reshape):
        return only_changes_unit_axes(op) and len(long_axes(op.operand.shape)) > 1
    return (op.operand if isinstance(op, Reduce) else op.result).rank > 1


def allows(op: Op, order: Dims) -> bool:
    """The elements that an op combines must stay in their order: it decides ties and rounding."""
    if isinstance(op, Reduce):
        combined = [axis for axis in order if axis in op.dims and op.operand.shape[axis] > 1]
    elif isinstance(op, Pooling):
        combined = [axis for axis in order if op.window.shape[axis] > 1]
    else:
        return True
    return combined == sorted(combined)


def present_orders(op: Op) -> OpOrders:
    rank = max(operand.rank for operand in op.operands)
    return OpOrders(identity_order(rank), identity_order(op.result.rank))


def orders_around(op: Op, value: Value, order: Dims) -> OpOrders:
    """Given the order of one of the op's operands, or of its result."""
    if isinstance(op, Reduce):
        kept = [axis for axis in order if axis not in op.dims]
        return OpOrders(order, tuple(map(sorted(kept).index, kept)))
    if only_changes_unit_axes(op):
        return OpOrders(_carry_over(order, value, op.operand), _carry_over(order, value, op.result))
    return OpOrders(order, order)


def _carry_over(order: Dims, value: Value, other: Value) -> Dims:
    """The permutation of `other` that orders its long axes as `order` does those of `value`."""
    if value.shape == other.shape:
        return order
    partner = dict(zip(long_axes(value.shape), long_axes(other.shape), strict=True))
    moved = (partner[axis] for axis in order if axis in partner)
    return tuple(axis if size == 1 else next(moved) for axis, size in enumerate(other.shape))


def rebuild(
    builder: Builder, op: Op, operands: Sequence[Value], orders: OpOrders
) -> Sequence[Value]:
    order, result_order = orders
    results = [x.type.with_shape(permuted(x.shape, result_order)) for x in op.results]
    if only_changes_unit_axes(op):
        return [builder.reshape(operands[0], results[0].shape)]
    places = inverse(order)
    attrs: dict[str, Any] = {}
    for view, names in _PER_AXIS_ATTRIBUTES.items():
        if isinstance(op, view):
            attrs = {n: permuted(old, order) for n in names.split() if (old := op.attribute(n))}
    if isinstance(op, Pooling) and (padding := op.attribute("padding")) is not None:
        attrs["padding"] = padding[list(order)]
    if isinstance(op, Reduce):
        attrs["dimensions"] = tuple(sorted(permuted(places, op.dims)))
    if isinstance(op, ShardingConstraint):
        attrs["sharding"] = sharding.transposed_sharding(op, order)
    if op.short_name == "concatenate":
        attrs["dimension"] = places[op.attribute("dimension")]
    return builder.clone(op, operands, results, attrs).results
