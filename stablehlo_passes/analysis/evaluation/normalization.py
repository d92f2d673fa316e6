"""Batch norm, computed in double precision."""

from collections.abc import Sequence

import numpy as np

from stablehlo_passes.analysis.evaluation.arrays import along
from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.analysis.evaluation.numbers import convert, precise
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.types import Array


class _BatchNorm:
    """Holds every per-feature array at the operand's rank."""

    def __init__(self, evaluator: Evaluator, op: Op, x: Array) -> None:
        evaluator.budget.allocate(x.shape, cost=16)
        self._op = op
        self._axis = op.attribute("feature_index")
        evaluator.budget.allocate([x.shape[self._axis]])
        self.x = precise(x)
        self.count = x.size // max(x.shape[self._axis], 1)

    def spread(self, *vectors: Array) -> list[Array]:
        return [along(precise(vector), self._axis, self.x.ndim) for vector in vectors]

    def sum(self, x: Array) -> Array:
        others = tuple(axis for axis in range(x.ndim) if axis != self._axis)
        return np.asarray(x.sum(others, keepdims=True))

    def deviation(self, variance: Array) -> Array:
        return np.asarray(np.sqrt(variance + self._op.attribute("epsilon")))

    def results(self, *arrays: Array) -> list[Array]:
        pairs = zip(arrays, self._op.results, strict=True)
        return [convert(x, result.dtype).reshape(result.shape) for x, result in pairs]


@implements("batch_norm_inference")
def _inference(evaluator: Evaluator, op: Op, x: Array, *vectors: Array) -> Sequence[Array]:
    norm = _BatchNorm(evaluator, op, x)
    scale, offset, mean, variance = norm.spread(*vectors)
    return norm.results((norm.x - mean) / norm.deviation(variance) * scale + offset)


@implements("batch_norm_training")
def _training(evaluator: Evaluator, op: Op, x: Array, *vectors: Array) -> Sequence[Array]:
    norm = _BatchNorm(evaluator, op, x)
    scale, offset = norm.spread(*vectors)
    mean = norm.sum(norm.x) / norm.count
    variance = norm.sum(np.square(norm.x - mean)) / norm.count
    return norm.results((norm.x - mean) / norm.deviation(variance) * scale + offset, mean, variance)


@implements("batch_norm_grad")
def _gradient(evaluator: Evaluator, op: Op, x: Array, *others: Array) -> Sequence[Array]:
    norm = _BatchNorm(evaluator, op, x)
    scale, mean, variance = norm.spread(*others[:3])
    dy, deviation = precise(others[3]), norm.deviation(variance)
    normalized = (norm.x - mean) / deviation
    d_scale, d_offset = norm.sum(dy * normalized), norm.sum(dy)
    dx = scale / deviation * (dy - (d_offset + normalized * d_scale) / norm.count)
    return norm.results(dx, d_scale, d_offset)
