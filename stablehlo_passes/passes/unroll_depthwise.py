"""Write a small depthwise convolution as a sum of shifted products.

    y[i, c] = sum over taps t of  x[stride * i + t, c] * w[t, c]

XLA:CPU has no depthwise kernel, and runs a dense convolution for each channel. The products become
one vectorized loop, which is tens of times faster. On a GPU, a call of cuDNN forces the activations
before and after it, and any uneven padding, into kernels of their own. As elementwise ops, XLA
fuses all of those into one. The sum is in f32, or in f64 for operands of that type. A filter may
have up to 128 taps.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends import cpu_borders
from stablehlo_passes.errors import Cause, Declined, Reason
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.ops import Convolution
from stablehlo_passes.ir.sharding import final_uses
from stablehlo_passes.ir.types import F32, F64, HALF_TYPES

_MOST_TAPS = 128
"""Each adds ops to compile, and from 13x13 on even a CPU gains little."""


@dataclass(frozen=True)
class UnrollDepthwise(Rule[Convolution]):
    """Write a small depthwise convolution as elementwise ops, which fuse with its neighbours."""

    name = "unroll-depthwise"
    gain = Gain("{count} depthwise convolution{s} unrolled")
    exact = False
    root = Convolution

    def is_candidate(self, op: Convolution) -> bool:
        if not op.rhs.is_static:
            return False
        dims, shape = op.dims, op.rhs.shape
        return shape[dims.kernel_input] == 1 < op.feature_groups == shape[dims.kernel_output]

    def rewrite(self, op: Convolution, context: PassContext) -> Rewrite:
        b = context.rewriter
        _require_support(op, context.shardings)
        if self.only_profitable and context.target.is_cuda and _has_filter_gradient(op):
            text = "the filter's gradient needs the input stored too, which would take more memory"
            raise Declined(Reason(text, Cause.NO_GAIN))
        needs_guard = cpu_borders.needs_guard(op, context)
        result = _unrolled(op, b, context.target)
        if needs_guard:
            result = cpu_borders.guarded(b, result, op.rhs, lambda: b.clone(op, op.operands).result)
        return Rewrite(f"unrolled a {'x'.join(map(str, op.taps))} depthwise convolution", result)


def _require_support(conv: Convolution, shardings: Shardings) -> None:
    conv.require_static()
    conv.require_no_wall()
    window, taps = conv.window, math.prod(conv.taps)
    if any(x.dtype not in (*HALF_TYPES, F32, F64) for x in (*conv.operands, conv.result)):
        raise Declined("only f16, bf16, f32 and f64 are unrolled")
    if max(window.lhs_dilation, default=1) > 1 or any(window.reversal):
        raise Declined(Reason("the convolution is transposed", Cause.INHERENT))
    if not 0 < taps <= _MOST_TAPS or not conv.result.type.size:
        raise Declined(Reason(f"the filter has {taps} taps", Cause.INHERENT))
    images = (conv.lhs, conv.dims.input_spatial), (conv.result, conv.dims.output_spatial)
    if any(shardings.splits(*image) for image in images):
        raise Declined("shifting a sharded image would add communication")


def _has_filter_gradient(conv: Convolution) -> bool:
    """It reads the input of the forward convolution, and that of the input's gradient too."""
    users = (use.op for use in final_uses(conv.lhs))
    return any(isinstance(op, Convolution) and op.batch_groups > 1 for op in users)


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
