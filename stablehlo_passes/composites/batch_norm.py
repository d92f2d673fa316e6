"""Batch norm as one op: StableHLO's own, or a composite with the same operands and results.

    inference(x, scale, offset, mean, variance) -> y
    training(x, scale, offset)                  -> y, mean, variance
    grad(x, scale, mean, variance, dy)          -> dx, dscale, doffset

A composite may have half-precision data beside f32 vectors, and its variance takes two passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from stablehlo_passes.ir.attributes import float32
from stablehlo_passes.ir.builder import Builder
from stablehlo_passes.ir.effects import OWN_PREFIX
from stablehlo_passes.ir.graph import Op, Value
from stablehlo_passes.ir.ops import Composite
from stablehlo_passes.ir.types import F32

Phase = Literal["inference", "training", "grad"]

_VERSION = 1
_OPS: dict[str, Phase] = {f"stablehlo.batch_norm_{phase}": phase for phase in get_args(Phase)}
_COMPOSITES: dict[str, Phase] = {f"{OWN_PREFIX}batch_norm_{p}": p for p in get_args(Phase)}


@dataclass(frozen=True)
class BatchNorm:
    """One view of StableHLO's batch-norm ops and of our composites."""

    op: Op
    phase: Phase
    epsilon: float
    feature_index: int

    @staticmethod
    def of(op: Op) -> "BatchNorm | None":
        if op.name in _OPS:
            epsilon, feature_index = op.attribute("epsilon"), op.attribute("feature_index")
            return BatchNorm(op, _OPS[op.name], epsilon, feature_index)
        if isinstance(op, Composite) and op.composite_name in _COMPOSITES:
            options = op.options
            if op.version == _VERSION and options.keys() == {"epsilon", "feature_index"}:
                return BatchNorm(op, _COMPOSITES[op.composite_name], **options)
        return None


def emit_batch_norm(
    builder: Builder, phase: Phase, operands: Sequence[Value], epsilon: float, feature_index: int
) -> Sequence[Value]:
    """The vectors among the operands must be f32 or f64."""
    x, scale = operands[:2]
    # XLA expands its training op with an unclamped one-pass variance, which can be noise or NaN.
    if phase != "training" and x.dtype == scale.dtype == F32:
        results = [x.type] if phase == "inference" else [x.type, scale.type, scale.type]
        attrs = {"epsilon": float32(epsilon), "feature_index": feature_index}
        return builder.create(f"stablehlo.batch_norm_{phase}", operands, results, attrs).results

    def decomposition(x: Value, scale: Value, *rest: Value) -> Sequence[Value]:
        math = BatchNormMath(builder, x, scale, feature_index)
        if phase == "grad":
            mean, variance, dy = rest
            return math.grad(mean, inverse_stddev(builder, variance, epsilon), dy)
        offset, mean, variance = rest if phase == "inference" else (*rest, *math.moments())
        y = math.normalize(offset, mean, inverse_stddev(builder, variance, epsilon))
        return [y] if phase == "inference" else [y, mean, variance]

    name = f"{OWN_PREFIX}batch_norm_{phase}"
    options = {"epsilon": epsilon, "feature_index": feature_index}
    return builder.composite(name, _VERSION, operands, options, decomposition)


def inverse_stddev(builder: Builder, variance: Value, epsilon: float) -> Value:
    return builder.elementwise("rsqrt", builder.elementwise("add", variance, epsilon))


class BatchNormMath:
    """Batch norm in plain ops, computed in the type of the scale."""

    def __init__(self, builder: Builder, x: Value, scale: Value, feature_index: int) -> None:
        self._builder = builder
        self._apply = builder.elementwise
        self._dtype = x.dtype
        self._x = builder.convert(x, scale.dtype)
        self._scale = scale
        self._feature_index = feature_index
        self._batch_dims = [dim for dim in range(x.rank) if dim != feature_index]
        self._samples = float(np.prod([x.shape[dim] for dim in self._batch_dims]))

    def moments(self) -> tuple[Value, Value]:
        """The mean and the biased variance."""
        mean = self._average(self._sum(self._x))
        centered = self._by_channel("subtract", self._x, mean)
        return mean, self._average(self._sum(self._apply("multiply", centered, centered)))

    def normalize(self, offset: Value, mean: Value, inv_stddev: Value) -> Value:
        centered = self._by_channel("subtract", self._x, mean)
        y = self._by_channel("multiply", centered, self._apply("multiply", inv_stddev, self._scale))
        return self._builder.convert(self._by_channel("add", y, offset), self._dtype)

    def grad(self, mean: Value, inv_stddev: Value, dy: Value) -> tuple[Value, Value, Value]:
        """The gradients of x, the scale and the offset."""
        dy = self._builder.convert(dy, self._x.dtype)
        centered = self._by_channel("subtract", self._x, mean)
        doffset = self._sum(dy)
        dscale = self._apply(
            "multiply", self._sum(self._apply("multiply", dy, centered)), inv_stddev
        )
        slope = self._apply("multiply", self._average(dscale), inv_stddev)
        dx = self._by_channel("subtract", dy, self._average(doffset))
        dx = self._apply("subtract", dx, self._by_channel("multiply", centered, slope))
        dx = self._by_channel("multiply", dx, self._apply("multiply", inv_stddev, self._scale))
        return self._builder.convert(dx, self._dtype), dscale, doffset

    def _by_channel(self, name: str, data: Value, vector: Value) -> Value:
        spread = self._builder.broadcast(vector, data.shape, [self._feature_index])
        return self._apply(name, data, spread)

    def _sum(self, data: Value) -> Value:
        return self._builder.reduce("add", data, self._batch_dims)

    def _average(self, total: Value) -> Value:
        return self._apply("divide", total, self._samples)
