"""Stable sorts with any comparator.

Nearly every comparator orders by its operands' values, which NumPy does far faster than a merge
sort that runs the region. So NumPy's order is tried first, and the region only has to confirm it.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stablehlo_passes.analysis.evaluation.arrays import compact_together
from stablehlo_passes.analysis.evaluation.budget import Budget
from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.analysis.evaluation.numbers import native, total_order
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.types import Array, is_float

Precedes = Callable[[Array, Array], Array]
"""The comparator, on indices along the last axis."""

_SORT_COST = 32


@implements("sort")
def _sort(evaluator: Evaluator, op: Op, *operands: Array) -> list[Array]:
    if operands[0].size == 0:
        return list(operands)
    axis = op.attribute("dimension", -1) % operands[0].ndim
    rows = [np.moveaxis(x, axis, -1) for x in compact_together(operands, keep=[axis])]
    comparator = op.regions[0]

    def precedes(first: Array, second: Array) -> Array:
        evaluator.budget.allocate(first.shape, cost=4 * len(rows))
        pairs = [np.take_along_axis(x, index, -1) for x in rows for index in (first, second)]
        return evaluator.map(comparator, pairs)[0]

    keys = [x for x, seen in zip(rows, comparator.arguments[::2], strict=True) if seen.is_used]
    for order in _candidates(evaluator.budget, keys or rows, precedes):
        if _is_sorted(order, precedes):
            return [np.moveaxis(np.take_along_axis(x, order, -1), -1, axis) for x in rows]
    raise Declined("the comparator is not a strict order")


def _candidates(budget: Budget, keys: Sequence[Array], precedes: Precedes) -> Iterator[Array]:
    for direction in (native, _descending):
        budget.allocate(keys[0].shape, _SORT_COST * len(keys))
        yield np.lexsort([direction(key) for key in reversed(keys)])
    yield _merge_sort(keys[0].shape, precedes)


def _descending(x: Array) -> Array:
    x = native(x)
    return -x if x.dtype.kind in "fc" else ~x


def _is_sorted(order: Array, precedes: Precedes) -> bool:
    first, second = order[..., :-1], order[..., 1:]
    if first.size == 0:
        return True
    is_stable = (first < second) | precedes(first, second)
    return bool((order >= 0).all() and is_stable.all() and not precedes(second, first).any())


def _merge_sort(shape: Sequence[int], precedes: Precedes) -> Array:
    """Each element finds its place in the neighbouring run by bisection. A hole is left as -1."""
    length = shape[-1]
    position = np.arange(length)
    order = np.broadcast_to(position, shape)
    for level in range((length - 1).bit_length()):
        run, width = position >> level, 1 << level
        in_second = (run & 1).astype(bool)
        start = np.minimum((run ^ 1) * width, length)
        end = np.minimum(start + width, length)
        passed = np.zeros(shape, np.int64)
        for bit in reversed(range(level + 1)):
            probe = start + passed + (1 << bit) - 1
            other = np.take_along_axis(order, np.minimum(probe, length - 1), -1)
            ahead = precedes(np.where(in_second, order, other), np.where(in_second, other, order))
            passed += ((ahead != in_second) & (probe < end)) << bit
        merged = np.full(shape, -1)
        np.put_along_axis(merged, (run & ~1) * width + position % width + passed, order, -1)
        order = merged
    return order


@implements("chlo.top_k")
def _top_k(evaluator: Evaluator, op: Op, x: Array) -> list[Array]:
    [x] = compact_together([x], keep=[x.ndim - 1])
    evaluator.budget.allocate(x.shape, _SORT_COST)
    keys = _descending(total_order(x) if is_float(x.dtype) else x)
    order = np.argsort(keys, kind="stable")[..., : op.attribute("k")]
    return [np.take_along_axis(x, order, -1), order.astype(op.results[1].dtype)]
