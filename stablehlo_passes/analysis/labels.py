"""Which dimensions of an op's operands and results are one axis, as in the text of an einsum.

An op treats each index of such an axis by itself, so it can be built again for a part of the axis.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stablehlo_passes.analysis.axes import AxisPool, Labelled
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.ir import Builder, Op, TensorType, Value
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import (
    Broadcast,
    Dot,
    Elementwise,
    Gather,
    Iota,
    Pad,
    Reduce,
    Reverse,
    Scatter,
    ShardingConstraint,
    Slice,
    Transpose,
)
from stablehlo_passes.ir.types import Array
from stablehlo_passes.ir.walls import before_annotations

Labels = list[Hashable]
"""One for each dimension of a tensor. Equal labels in one op are one axis."""
OpLabels = tuple[list[Labels], list[Labels]]
"""Those of each operand, and those of each result."""


def labels_of(op: Op) -> OpLabels | None:
    """None for an op that is not known."""

    def same(x: Value, but: Iterable[int] = ()) -> Labels:
        return [object() if dim in but else dim for dim in range(x.rank)]

    operands, results = op.operands, op.results
    match op:
        case Transpose():
            return [same(op.operand)], [list(op.permutation)]
        case Broadcast():
            sizes = zip(op.dims, op.operand.shape, strict=True)
            own: Labels = [dim if op.result.shape[dim] == n else object() for dim, n in sizes]
            return [own], [same(op.result)]
        case Reduce():
            kept: Labels = [dim for dim in range(op.operand.rank) if dim not in op.dims]
            return [same(x) for x in operands], [kept] * len(results)
        case Dot():
            return labels_of_dot(op)
        case Gather() | Scatter() if len(results) == 1:
            return labels_of_indexing(op)
    if (mixed := mixed_dims(op)) is None:
        return None
    return [same(x, mixed) for x in operands], [same(x, mixed) for x in results]


def mixed_dims(op: Op) -> Sequence[int] | None:
    """For an op that keeps its dimensions in place, those along which it moves elements."""
    match op:
        case Elementwise() | ShardingConstraint() | Iota():
            return ()
        case Reverse():
            return op.dims
        case Pad():
            amounts = zip(op.low, op.high, op.interior, strict=True)
            return [dim for dim, each in enumerate(amounts) if any(each)]
    if op.is_marker:
        return ()
    if op.short_name in ("slice", "dynamic_slice"):
        return [dim for dim, size in enumerate(op.result.shape) if size != op.operand.shape[dim]]
    if op.short_name in ("concatenate", "sort", "chlo.top_k"):
        return [op.attribute("dimension", -1) % op.operand.rank]
    return None


def resized_clone(
    b: Builder,
    op: Op,
    operands: Sequence[Value],
    results: Sequence[TensorType],
    attrs: Mapping[str, Any] | None = None,
) -> Op:
    """The op on operands that have only a part of some axis."""
    sizes = {}
    if isinstance(op, Slice | Gather) or op.short_name == "dynamic_slice":
        name = "limit_indices" if isinstance(op, Slice) else "slice_sizes"
        each = zip(op.attribute(name), op.operand.shape, operands[0].shape, strict=True)
        sizes[name] = tuple(new if size == old else size for size, old, new in each)
    return b.clone(op, operands, results, {**sizes, **(attrs or {})})


def labels_of_dot(op: Dot) -> OpLabels:
    dims = op.dims
    lhs: Labels = [("lhs", dim) for dim in range(op.lhs.rank)]
    rhs: Labels = [("rhs", dim) for dim in range(op.rhs.rank)]
    shared = dims.lhs_batch + dims.lhs_contracting, dims.rhs_batch + dims.rhs_contracting
    for left, right in zip(*shared, strict=True):
        rhs[right] = lhs[left]
    result = [lhs[dim] for dim in dims.lhs_batch + dims.lhs_free(op.lhs.rank)]
    return [lhs, rhs], [result + [rhs[dim] for dim in dims.rhs_free(op.rhs.rank)]]


def labelled_dot(op: Dot, pool: AxisPool) -> list[Labelled]:
    """Its two operands, and its result."""
    operands, results = labels_of_dot(op)
    return list(map(pool.labelled, (*op.operands, op.result), operands + results))


def labels_of_indexing(op: Gather | Scatter) -> OpLabels:
    dims = op.dims
    target: Labels = [("target", dim) for dim in range(op.operand.rank)]
    index: Labels = [("index", dim) for dim in range(op.operands[1].rank)]
    for dim, along in zip(dims.operand_batch, dims.index_batch, strict=True):
        target[dim] = index[along]
    picks = (label for dim, label in enumerate(index) if dim != dims.index_vector)
    picked = op.result if isinstance(op, Gather) else op.operands[2]
    windowed = (d for d in range(len(target)) if d not in dims.collapsed + dims.operand_batch)
    spans = iter(
        target[dim]
        if dim not in dims.indexed and picked.shape[along] == op.operand.shape[dim]
        else object()
        for dim, along in zip(windowed, dims.window, strict=True)
    )
    labels = [next(spans if dim in dims.window else picks) for dim in range(picked.rank)]
    if isinstance(op, Gather):
        return [target, index], [labels]
    return [target, index, labels], [target]


def label_counted_dims(
    op: Op, operands: list[Labels], results: list[Labels], constants: ConstantValues
) -> dict[int, int]:
    """In `x[arange(n), labels]`, the first dimension of x is a batch dimension in all but name.

    Labels it so, and gives the component of the index for each such dimension.
    """
    counted: dict[int, int] = {}
    if not isinstance(op, Gather | Scatter) or len(op.dims.indexed) == 1:
        return counted
    pairs = zip(op.dims.indexed, index_components(op), strict=False)
    for component, (dim, index) in enumerate(pairs):
        array = constants.array(index) if dim in op.dims.collapsed else None
        for along, size in enumerate(index.shape):
            is_free = operands[1][along] not in operands[0] and 1 < size == op.operand.shape[dim]
            if array is not None and is_free and counts(array, along):
                operands[0][dim] = operands[1][along]
                counted[dim] = component
    if isinstance(op, Scatter):
        results[0] = operands[0]
    return counted


def index_components(op: Gather | Scatter, indices: Value | None = None) -> list[Value]:
    """One value for each indexed dimension, or none if they can't be told apart."""
    indices, dims = indices or op.operands[1], op.dims
    if len(dims.indexed) == 1:
        return [indices]
    joined = before_annotations(indices).producer
    if joined is None or joined.short_name != "concatenate" or not joined.is_static:
        return []
    is_split = joined.attribute("dimension") == dims.index_vector and all(
        part.shape[dims.index_vector] == 1 for part in joined.operands
    )
    return joined.operands if is_split else []


def counts(array: Array, dim: int) -> bool:
    """Whether it is 0, 1, 2 and so on along that dimension."""
    return bool((np.moveaxis(compact(array), dim, -1) == np.arange(array.shape[dim])).all())
