"""Write a small depthwise convolution as a sum of shifted products.

    y[i, c] = sum over taps t of  x[stride * i + t, c] * w[t, c]

XLA:CPU has no depthwise kernel, and runs a dense convolution for each channel. The products become
one vectorized loop, which is tens of times faster. On a GPU, a call of cuDNN forces the activations
before and after it, and any uneven padding, into kernels of their own. As elementwise ops, XLA
fuses all of those into one. The sum is in f32, or in f64 for operands of that type.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends import cpu_borders
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Pass, PassContext, Tuning, option
from stablehlo_passes.framework.reporting.gains import Gain
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Op, Value
from stablehlo_passes.ir.ops import Convolution
from stablehlo_passes.ir.types import F32, F64, HALF_TYPES
from stablehlo_passes.passes.unroll_depthwise import profit

_MOST_TAPS = 128
"""Each adds ops to compile, and from 13x13 on even a CPU gains little."""


@dataclass(frozen=True)
class UnrollDepthwise(Pass):
    """Write a small depthwise convolution as elementwise ops, which fuse with its neighbours."""

    name = "unroll-depthwise"
    gain = Gain(
        "{count} depthwise convolution{s} unrolled",
        inevitable="is faster|as fast|would fuse|transposed|taps",
    )
    exact = False
    tuned_by = Tuning([{"only_profitable": False}])

    only_profitable: bool = option(False, "only where that is faster than the target's convolution")

    def may_gain(self, survey: Dataflow, target: Target) -> bool:
        return any(map(_is_depthwise, survey.products))

    def run(self, context: PassContext) -> None:
        b, target, shardings = context.rewriter, context.target, Shardings(context.module)
        values = ConstantValues(given=context.module.frozen_arguments)
        needs_guard: dict[Convolution, bool] = {}

        def require(conv: Convolution) -> None:
            self._require_support(shardings, target, conv)
            needs_guard[conv] = cpu_borders.needs_guard(conv, target, shardings, values)

        for op in context.each_supported(_is_depthwise, require):
            with context.attempt(op):
                taps = "x".join(map(str, op.taps))
                context.rewritten(f"unrolled a {taps} depthwise convolution", op.source)
                fast = _unrolled(op, b, target)
                b.replace(op, _guarded(b, op, fast) if needs_guard[op] else fast)

    def _require_support(self, shardings: Shardings, target: Target, conv: Convolution) -> None:
        conv.require_static()
        conv.require_no_wall()
        window, taps = conv.window, math.prod(conv.taps)
        if any(x.dtype not in (*HALF_TYPES, F32, F64) for x in (*conv.operands, conv.result)):
            raise Declined("only f16, bf16, f32 and f64 are unrolled")
        if max(window.lhs_dilation, default=1) > 1 or any(window.reversal):
            raise Declined("the convolution is transposed")
        if not 0 < taps <= _MOST_TAPS or not conv.result.type.size:
            raise Declined(f"the filter has {taps} taps")
        images = (conv.lhs, conv.dims.input_spatial), (conv.result, conv.dims.output_spatial)
        if any(shardings.splits(*image) for image in images):
            raise Declined("shifting a sharded image would add communication")
        if self.only_profitable and target.is_cpu:
            profit.require_gain_on_cpu(conv)
        elif self.only_profitable:
            profit.require_gain_on_cuda(conv)


def _is_depthwise(op: Op) -> TypeGuard[Convolution]:
    if not isinstance(op, Convolution) or not op.rhs.is_static:
        return False
    dims, shape = op.dims, op.rhs.shape
    return shape[dims.kernel_input] == 1 < op.feature_groups == shape[dims.kernel_output]


def _guarded(b: Builder, conv: Convolution, fast: Value) -> Value:
    return cpu_borders.guarded(b, fast, conv.rhs, lambda: b.clone(conv, conv.operands).result)


def _unrolled(conv: Convolution, b: Builder, target: Target) -> Value:
    dims, window, result = conv.dims, conv.window, conv.result.type
    # Both operands get the result's order of dimensions.
    places = (dims.output_batch, dims.output_feature, *dims.output_spatial)

    def in_order(batch: int, feature: int, spatial: Sequence[int]) -> list[int]:
        return [each for _, each in sorted(zip(places, (batch, feature, *spatial), strict=True))]

    wide = F64 if F64 in (conv.lhs.dtype, conv.rhs.dtype, result.dtype) else F32
    # In half precision the barrier below would round the input, which its other readers may not.
    x = b.convert(conv.lhs, wide) if target.is_cpu and conv.lhs.producer else conv.lhs
    x = b.transpose(x, in_order(dims.input_batch, dims.input_feature, dims.input_spatial))
    w = b.transpose(conv.rhs, in_order(dims.kernel_input, dims.kernel_output, dims.kernel_spatial))
    low, high = (in_order(0, 0, [pair[side] for pair in window.padding]) for side in (0, 1))
    x, w = b.pad(x, low, high), b.convert(w, wide)
    if target.is_cpu and x.producer:
        # Otherwise XLA reads the middle tap from before the padding, and computes that input twice.
        [x] = b.barrier(x)
    strides, channels = in_order(1, 1, window.strides), result.shape[dims.output_feature]

    total = None
    for tap in itertools.product(*map(range, conv.taps)):
        starts = in_order(0, 0, [t * d for t, d in zip(tap, window.rhs_dilation, strict=True)])
        limits = [
            s + (n - 1) * step + 1 for s, n, step in zip(starts, result.shape, strides, strict=True)
        ]
        shifted = b.convert(b.slice(x, starts, limits, strides), wide)
        weight = b.slice(w, in_order(0, 0, tap), in_order(1, channels, [t + 1 for t in tap]))
        weight = b.broadcast(b.reshape(weight, [channels]), result.shape, [dims.output_feature])
        term = b.elementwise("multiply", shifted, weight)
        total = b.elementwise("add", total, term) if total else term
    assert total is not None
    return b.convert(total, result.dtype)
