"""Reductions with any body.

A short one goes from first to last, and a long one as a tree that keeps the elements' order. Each
step is elementwise, so broadcast axes stay views.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from stablehlo_passes.analysis.evaluation import numbers
from stablehlo_passes.analysis.evaluation.arrays import converted, padded, view, window_elements
from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.ir import Block
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Reduce, ReduceWindow, combiner_of
from stablehlo_passes.ir.types import Array, DType

Arrays = list[Array]
"""One array for each input of a reduction, all of one shape."""


class Combiner:
    """A reduction's body. A sum of floats is taken in a wider type, if it is long or narrow."""

    def __init__(self, evaluator: Evaluator, body: Block, terms: int) -> None:
        self.terms = terms
        self._evaluator = evaluator
        self._body = body
        self._dtypes = [value.dtype for value in body.returned]
        self._is_float_sum = combiner_of(body) == "add" and numbers.kind(self._dtypes[0]) in "fc"

    def enter(self, arrays: Sequence[Array]) -> Arrays:
        """To the types in which the body works."""
        if self._is_float_sum:
            return self._convert(arrays, [numbers.accumulator_type(self._dtypes[0], self.terms)])
        return self._convert(arrays, self._dtypes)

    def leave(self, arrays: Arrays) -> Arrays:
        return self._convert(arrays, self._dtypes)

    def _convert(self, arrays: Sequence[Array], dtypes: Sequence[DType]) -> Arrays:
        pairs = zip(arrays, dtypes, strict=True)
        return [converted(self._evaluator.budget, x, dtype) for x, dtype in pairs]

    def __call__(self, first: Arrays, second: Arrays | None) -> Arrays:
        if second is None:
            return first
        shape = second[0].shape
        if not self._is_float_sum:
            return self._evaluator.map(
                self._body, [np.broadcast_to(x, shape) for x in first] + second
            )
        x, y = compact(first[0]), compact(second[0])
        self._evaluator.budget.allocate(np.broadcast_shapes(x.shape, y.shape))
        return [np.broadcast_to(x + y, shape)]


def _take(arrays: Arrays, axis: int, index: int | slice) -> Arrays:
    return [view(x, [*[slice(None)] * axis, index]) for x in arrays]


def _reduce_axis(combine: Combiner, arrays: Arrays, axis: int) -> Arrays:
    tail = None
    while (length := arrays[0].shape[axis]) > 1:
        if length % 2:
            tail = combine(_take(arrays, axis, -1), tail)
        evens, odds = slice(0, length - 1, 2), slice(1, length, 2)
        arrays = combine(_take(arrays, axis, evens), _take(arrays, axis, odds))
    return combine(_take(arrays, axis, 0), tail)


@implements("reduce")
def _reduce(evaluator: Evaluator, op: Reduce, *operands: Array) -> Arrays:
    dims = sorted(op.dims)
    sizes = [op.operand.shape[axis] for axis in dims]
    combine = Combiner(evaluator, op.regions[0], math.prod(sizes))
    count = len(op.results)
    arrays, inits = combine.enter(operands[:count]), combine.enter(operands[count:])
    if arrays[0].size == 0:
        return combine.leave(inits)
    if combine.terms <= numbers.MAX_TERMS_IN_ORDER:
        arrays = [np.moveaxis(x, dims, range(len(dims))) for x in arrays]
        terms = ([view(x, index) for x in arrays] for index in np.ndindex(*sizes))
        return combine.leave(functools.reduce(combine, terms, inits))
    for axis in reversed(dims):
        arrays = _reduce_axis(combine, arrays, axis)
    return combine.leave(combine(inits, arrays))


def _slide(combine: Combiner, arrays: Arrays, axis: int, size: int, step: int, gap: int) -> Arrays:
    """Reduce each window along one axis, from runs of 1, 2, 4, ... elements `gap` apart."""
    last_start = arrays[0].shape[axis] - (size - 1) * gap - 1
    windows = None
    run = 1
    while True:
        if size & run:
            # The longer runs, which are still to come, cover what lies before this one.
            offset = (size - size % (2 * run)) * gap
            starts = slice(offset, offset + last_start + 1, step)
            windows = combine(_take(arrays, axis, starts), windows)
            if offset == 0:
                return windows
        shift = run * gap
        arrays = combine(
            _take(arrays, axis, slice(-shift)), _take(arrays, axis, slice(shift, None))
        )
        run *= 2


@implements("reduce_window")
def _reduce_window(evaluator: Evaluator, op: ReduceWindow, *operands: Array) -> Arrays:
    window = op.window
    combine = Combiner(evaluator, op.regions[0], math.prod(window.shape))
    count = len(op.results)
    arrays, inits = combine.enter(operands[:count]), combine.enter(operands[count:])
    if op.result.type.size == 0:
        return combine.leave(inits)
    holes = tuple(dilation - 1 for dilation in window.base_dilation)
    pairs = zip(arrays, inits, strict=True)
    arrays = [
        padded(evaluator.budget, x, init, window.low, window.high, holes) for x, init in pairs
    ]
    if combine.terms <= numbers.MAX_TERMS_IN_ORDER:
        slices = window_elements(window.shape, window.dilation, window.strides, op.result.shape)
        terms = ([view(x, index) for x in arrays] for index in slices)
        return combine.leave(functools.reduce(combine, terms, inits))
    for axis in reversed(range(op.result.rank)):
        size, step, gap = window.shape[axis], window.strides[axis], window.dilation[axis]
        arrays = _slide(combine, arrays, axis, size, step, gap)
    return combine.leave(combine(inits, arrays))
