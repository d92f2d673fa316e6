"""Ops that read and write at computed indices."""

import math
from collections.abc import Sequence

import numpy as np

from stablehlo_passes.analysis.evaluation.arrays import (
    along,
    compact_together,
    converted,
    dense,
    padded,
    view,
    window_elements,
)
from stablehlo_passes.analysis.evaluation.budget import STEP_COST, Budget
from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.analysis.evaluation.numbers import convert, precise
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Block, Op
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Gather, IndexingDims, Scatter, SelectAndScatter, combiner_of
from stablehlo_passes.ir.types import Array

# Beyond any array, and far enough from the end of int64 that adding an offset can't wrap.
_FAR = 1 << 60


def _clamped_window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> list[slice]:
    bounds = zip(starts, sizes, x.shape, strict=True)
    firsts = [min(max(int(start), 0), limit - size) for start, size, limit in bounds]
    return [slice(first, first + size) for first, size in zip(firsts, sizes, strict=True)]


@implements("dynamic_slice")
def _dynamic_slice(evaluator: Evaluator, op: Op, x: Array, *starts: Array) -> Array:
    return view(x, _clamped_window(x, starts, op.result.shape))


@implements("dynamic_update_slice")
def _dynamic_update_slice(
    evaluator: Evaluator, op: Op, x: Array, update: Array, *starts: Array
) -> Array:
    window = _clamped_window(x, starts, update.shape)
    partial = [axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]]
    x, update = compact_together([x, update], keep=partial)
    result = dense(evaluator.budget, x)
    view(result, window)[...] = update
    return result


def _starts_and_offsets(
    budget: Budget, dims: IndexingDims, rank: int, indices: Array, shape: Sequence[int]
) -> list[tuple[Array, Array]]:
    """For each axis of the operand: where each window starts, and each element's place in it.

    Both broadcast to `shape`, which is that of a gather's result or of a scatter's updates.
    """
    if dims.index_vector == indices.ndim:
        indices = indices[..., np.newaxis]
    indices = np.moveaxis(indices, dims.index_vector, 0)
    batch_axes = [axis for axis in range(len(shape)) if axis not in dims.window]
    zero = np.zeros([1] * len(shape), np.int64)

    starts = [zero] * rank
    for position, axis in enumerate(dims.indexed):
        component = compact(indices[position, ...])
        budget.allocate(component.shape)
        bounded = np.asarray(np.minimum(precise(component), _FAR)).astype(np.int64)
        starts[axis] = np.expand_dims(bounded, dims.window)

    windowed = [axis for axis in range(rank) if axis not in dims.collapsed + dims.operand_batch]
    walks_along = dict(zip(windowed, dims.window, strict=True))
    for axis, index_axis in zip(dims.operand_batch, dims.index_batch, strict=True):
        walks_along[axis] = batch_axes[index_axis - (index_axis > dims.index_vector)]
    offsets = [zero] * rank
    for axis, other in walks_along.items():
        budget.allocate([shape[other]])
        offsets[axis] = along(np.arange(shape[other]), other, len(shape))
    return list(zip(starts, offsets, strict=True))


@implements("gather")
def _gather(evaluator: Evaluator, op: Gather, x: Array, indices: Array) -> Array:
    budget, shape = evaluator.budget, op.result.shape
    if x.size == 0 or op.result.type.size == 0:
        return np.zeros((), x.dtype)
    places = _starts_and_offsets(budget, op.dims, x.ndim, indices, shape)
    source = compact(x)
    varying = [axis for axis in range(x.ndim) if source.shape[axis] > 1]
    budget.allocate(np.broadcast_shapes(*(p.shape for a in varying for p in places[a])), 2 * x.ndim)
    index: list[Array | int] = [0] * x.ndim
    for axis in varying:
        start, offset = places[axis]
        index[axis] = np.clip(start, 0, x.shape[axis] - max(op.slice_sizes[axis], 1)) + offset
    return np.asarray(source[tuple(index)])


@implements("scatter")
def _scatter(evaluator: Evaluator, op: Scatter, *operands: Array) -> list[Array]:
    budget, dims, count = evaluator.budget, op.dims, len(op.results)
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    shape = updates[0].shape
    budget.allocate(shape, cost=4 * inputs[0].ndim + 4)
    targets, inside = np.zeros(shape, np.int64), np.ones(shape, bool)
    places = _starts_and_offsets(budget, dims, inputs[0].ndim, indices, shape)
    for (start, offset), size in zip(places, inputs[0].shape, strict=True):
        index = start + offset
        inside &= (index >= 0) & (index < size)
        targets = np.asarray(targets * size + index)
    if np.any(inside.any(dims.window) & ~inside.all(dims.window)):
        raise Declined("XLA and the specification disagree on a window that is partly outside")
    window_by_window = [axis for axis in range(len(shape)) if axis not in dims.window]
    window_by_window += dims.window
    inside = inside.transpose(window_by_window)
    targets, *kept = (x.transpose(window_by_window)[inside] for x in (targets, *updates))
    return _update(evaluator, op.regions[0], inputs, targets, kept)


def _update(
    evaluator: Evaluator,
    body: Block,
    inputs: Sequence[Array],
    targets: Array,
    updates: Sequence[Array],
) -> list[Array]:
    """Combine each update, in order, with the element at its target, which is a flat index."""
    budget, dtypes = evaluator.budget, [value.dtype for value in body.returned]
    results = [dense(budget, converted(budget, *x)) for x in zip(inputs, dtypes, strict=True)]
    updates = [converted(budget, *x) for x in zip(updates, dtypes, strict=True)]
    flat = [result.reshape(-1) for result in results]
    if combiner_of(body) == "add":
        budget.allocate(targets.shape, cost=8)
        np.add.at(flat[0], targets, updates[0])
        return results
    # Each round takes the first of the updates that are left for each target.
    budget.allocate(targets.shape, cost=32)
    order = np.argsort(targets, kind="stable")
    ordered = np.append(targets[order], -1)
    heads = np.flatnonzero(np.diff(ordered[:-1], prepend=-1))
    while heads.size:
        where, which = ordered[heads], order[heads]
        combined = evaluator.map(body, [x[where] for x in flat] + [x[which] for x in updates])
        for result, elements in zip(flat, combined, strict=True):
            result[where] = elements
        heads = heads[ordered[heads + 1] == where] + 1
    return results


@implements("select_and_scatter")
def _select_and_scatter(
    evaluator: Evaluator, op: SelectAndScatter, x: Array, source: Array, init: Array
) -> list[Array]:
    budget, window = evaluator.budget, op.window
    select, scatter = op.regions
    if not (x.size and source.size):
        return [convert(init, op.result.dtype)]
    budget.spend(math.prod(window.shape) * (STEP_COST + 8 * source.size))
    elements = dense(budget, x).reshape(-1)
    # Padding has the index -1, and is never selected.
    indices = np.arange(x.size).reshape(x.shape)
    indices = padded(budget, indices, np.asarray(-1), window.low, window.high, (0,) * x.ndim)
    chosen = np.full(source.shape, -1)
    for place in window_elements(window.shape, window.dilation, window.strides, source.shape):
        rival = view(indices, place)
        [stays] = evaluator.map(select, [np.asarray(elements[i]) for i in (chosen, rival)])
        chosen = np.where((rival < 0) | (stays & (chosen >= 0)), chosen, rival)
    start = np.broadcast_to(init, x.shape)
    return _update(evaluator, scatter, [start], chosen[chosen >= 0], [source[chosen >= 0]])
