"""Local identities. Each rule gives the value that replaces its op's result, or None."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from stablehlo_passes.framework.simplification.permutations import (
    absorbs_earlier_transpose,
    absorbs_later_transpose,
    inverse,
    only_changes_unit_axes,
    permuted,
)
from stablehlo_passes.ir import Builder, Op, Value, sharding
from stablehlo_passes.ir.ops import (
    Broadcast,
    Constant,
    Convert,
    Dot,
    Pad,
    Reshape,
    ShardingConstraint,
    Slice,
    Transpose,
)
from stablehlo_passes.ir.types import holds, is_float

OpT = TypeVar("OpT", bound=Op)
Rule = Callable[[Any, Builder], Value | None]
RuleT = TypeVar("RuleT", bound=Rule)


class Entry(NamedTuple):
    description: str
    apply: Rule
    merges: bool
    """Whether the rule takes in the op behind the first operand."""


RULES: dict[type[Op], list[Entry]] = {}


def rule(description: str, *roots: type[Op], merges: bool = True) -> Callable[[RuleT], RuleT]:
    def register(function: RuleT) -> RuleT:
        for root in roots:
            RULES.setdefault(root, []).append(Entry(description, function, merges))
        return function

    return register


def _producer(op: Op, view: type[OpT]) -> OpT | None:
    """The op behind the first operand, if it has that view. Whoever applies a rule minds walls."""
    inner = op.operand.producer
    if isinstance(inner, view) and inner.is_static:
        return inner if inner.block == op.block else None
    return None


@rule(
    "removed an op that does nothing",
    Broadcast,
    Convert,
    Pad,
    Reshape,
    Slice,
    Transpose,
    merges=False,
)
def identity(op: Op, builder: Builder) -> Value | None:
    match op:
        case Transpose(permutation=dims) | Broadcast(dims=dims) if list(dims) != sorted(dims):
            return None
        case Pad() if any(op.low + op.high + op.interior):
            return None
    return op.operand if op.operand.type == op.result.type else None


@rule("removed an op that does nothing", ShardingConstraint, merges=False)
def constraint_to_one_device(op: ShardingConstraint, builder: Builder) -> Value | None:
    return op.operand if sharding.has_one_device(op) else None


@rule("merged transposes", Transpose)
def transpose_of_transpose(op: Transpose, builder: Builder) -> Value | None:
    if inner := _producer(op, Transpose):
        return builder.transpose(inner.operand, (inner.permutation[d] for d in op.permutation))
    return None


@rule("merged reshapes", Reshape)
def reshape_of_reshape(op: Reshape, builder: Builder) -> Value | None:
    if inner := _producer(op, Reshape):
        return builder.reshape(inner.operand, op.result.shape)
    return None


@rule("merged a transpose into a shape op", Transpose)
def transpose_of_shape_op(op: Transpose, builder: Builder) -> Value | None:
    shape = op.result.shape
    inner = _producer(op, Broadcast) or _producer(op, Reshape) or _producer(op, Constant)
    if inner is None or not absorbs_later_transpose(inner, op.permutation):
        return None
    if isinstance(inner, Broadcast):
        return builder.broadcast(inner.operand, shape, map(op.permutation.index, inner.dims))
    if isinstance(inner, Constant):
        return (
            None
            if (splat := inner.array) is None
            else builder.constant(splat.transpose(op.permutation))
        )
    return builder.reshape(inner.operand, shape)


@rule("merged a transpose into a shape op", Broadcast, Reshape)
def shape_op_of_transpose(op: Op, builder: Builder) -> Value | None:
    inner = _producer(op, Transpose)
    if inner is None or not absorbs_earlier_transpose(op, inverse(inner.permutation)):
        return None
    if isinstance(op, Broadcast):
        dims = permuted(op.dims, inverse(inner.permutation))
        return builder.broadcast(inner.operand, op.result.shape, dims)
    return builder.reshape(inner.operand, op.result.shape)


@rule("merged reshapes", Reshape)
def reshape_of_unit_broadcast(op: Reshape, builder: Builder) -> Value | None:
    """`vmap` adds axes with a broadcast, and takes them away with a reshape."""
    inner = _producer(op, Broadcast)
    if inner and only_changes_unit_axes(inner):
        return builder.reshape(inner.operand, op.result.shape)
    return None


@rule("merged broadcasts", Broadcast)
def broadcast_of_broadcast(op: Broadcast, builder: Builder) -> Value | None:
    if inner := _producer(op, Broadcast):
        return builder.broadcast(inner.operand, op.result.shape, (op.dims[d] for d in inner.dims))
    return None


@rule("turned a product that only scales into a multiply", Dot, merges=False)
def product_that_only_scales(op: Dot, builder: Builder) -> Value | None:
    """`einsum("bhqk,h->bhqk")` sums nothing, and one operand has only batch dimensions."""
    dims, result = op.dims, op.result
    if dims.lhs_contracting or op.algorithm_types or not is_float(result.dtype):
        return None
    ranks = [x.rank for x in op.operands]
    if result.rank not in ranks or not all(holds(result.dtype, x.dtype) for x in op.operands):
        return None
    orders = dims.lhs_batch + dims.lhs_free(ranks[0]), dims.rhs_batch + dims.rhs_free(ranks[1])
    lhs, rhs = (builder.convert(x, result.dtype) for x in op.operands)
    lhs, rhs = (
        builder.transpose(x, order)
        if x.rank == result.rank
        else builder.broadcast(x, result.shape, inverse(order))
        for x, order in zip((lhs, rhs), orders, strict=True)
    )
    return builder.elementwise("multiply", lhs, rhs)


@rule("merged slices", Slice)
def slice_of_slice(op: Slice, builder: Builder) -> Value | None:
    inner = _producer(op, Slice)
    if inner is None or op.result.type.size == 0:
        return None
    outer_slices = map(slice, op.starts, op.limits, op.strides)
    inner_ranges = map(range, inner.starts, inner.limits, inner.strides)
    kept = [indices[part] for indices, part in zip(inner_ranges, outer_slices, strict=True)]
    return builder.slice(
        inner.operand, [r[0] for r in kept], [r[-1] + 1 for r in kept], [r.step for r in kept]
    )


@rule("merged pads", Pad)
def pad_of_pad(op: Pad, builder: Builder) -> Value | None:
    inner = _producer(op, Pad)
    # What a negative inner pad cut off, the outer one must not bring back.
    if inner is None or any(amount < 0 for amount in inner.low + inner.high + op.low + op.high):
        return None
    if inner.fill is not op.fill or any(op.interior):
        return None
    low = [a + b for a, b in zip(inner.low, op.low, strict=True)]
    high = [a + b for a, b in zip(inner.high, op.high, strict=True)]
    return builder.pad(inner.operand, low, high, inner.interior, op.fill)


@rule("cancelled a pad against a slice", Slice)
def slice_of_pad(op: Slice, builder: Builder) -> Value | None:
    inner = _producer(op, Pad)
    if inner is None or any(inner.interior):
        return None
    starts = [start - low for start, low in zip(op.starts, inner.low, strict=True)]
    limits = [limit - low for limit, low in zip(op.limits, inner.low, strict=True)]
    bounds = zip(starts, limits, inner.operand.shape, strict=True)
    if all(start >= 0 and limit <= size for start, limit, size in bounds):
        return builder.slice(inner.operand, starts, limits, op.strides)
    return None
