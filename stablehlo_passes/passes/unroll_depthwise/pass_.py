"""Write a small depthwise convolution as a sum of shifted products.

    y[i, c] = sum over taps t of  x[stride * i + t, c] * w[t, c]

XLA:CPU has no depthwise kernel, and runs a dense convolution for each channel. The products become
one vectorized loop, which is tens of times faster. On a GPU, a call of cuDNN forces the activations
before and after it, and any uneven padding, into kernels of their own. As elementwise ops, XLA
fuses all of those into one. The sum is in f32, or in f64 for operands of that type. A filter may
have up to 128 taps.

For a CPU it also takes both gradients, transposed convolutions, and several filters for a channel.
"""

import math
from dataclasses import dataclass

from stablehlo_passes.analysis.convolutions import is_depthwise
from stablehlo_passes.analysis.cost import Change
from stablehlo_passes.analysis.pricing.libraries import unvectorized_seconds
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends import cpu_borders
from stablehlo_passes.errors import Cause, Declined, Reason
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir.ops import Convolution
from stablehlo_passes.ir.sharding import final_uses
from stablehlo_passes.ir.types import F32, F64, HALF_TYPES
from stablehlo_passes.passes.unroll_depthwise.filter_gradient import filter_gradient
from stablehlo_passes.passes.unroll_depthwise.taps import unrolled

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
        return is_depthwise(op)

    def rewrite(self, op: Convolution, context: PassContext) -> Rewrite | None:
        b, is_gradient = context.rewriter, op.batch_groups > 1
        is_for_cuda = self.only_profitable and context.target.is_cuda
        if is_for_cuda and op.feature_groups != op.rhs.shape[op.dims.kernel_output]:
            return None
        op.require_static()
        taps = op.pixels if is_gradient else op.taps
        _require_support(op, math.prod(taps), context.shardings)
        if is_for_cuda and max(op.window.lhs_dilation) > 1:
            raise Declined(Reason("the convolution is transposed", Cause.INHERENT))
        if is_for_cuda and _has_filter_gradient(op):
            text = "the filter's gradient needs the input stored too, which would take more memory"
            raise Declined(Reason(text, Cause.NO_GAIN))
        needs_guard = cpu_borders.needs_guard(op, context)
        wide = F64 if F64 in (op.lhs.dtype, op.rhs.dtype, op.result.dtype) else F32
        if is_gradient:
            result = filter_gradient(b, op, wide)
        else:
            result = unrolled(b, op, wide, context.target.is_cpu)
        if needs_guard:
            result = cpu_borders.guarded(b, result, op.rhs, lambda: b.clone(op, op.operands).result)
        what = "filter's gradient" if is_gradient else "convolution"
        text = f"unrolled a {'x'.join(map(str, taps))} depthwise {what}"
        return Rewrite(text, result, unseen=Change(0, unvectorized_seconds(op)))


def _require_support(conv: Convolution, taps: int, shardings: Shardings) -> None:
    conv.require_no_wall()
    if any(x.dtype not in (*HALF_TYPES, F32, F64) for x in (*conv.operands, conv.result)):
        raise Declined("only f16, bf16, f32 and f64 are unrolled")
    if any(conv.window.reversal):
        raise Declined(Reason("the convolution's window is reversed", Cause.INHERENT))
    if not 0 < taps <= _MOST_TAPS or not conv.multiplications or not conv.lhs.type.size:
        raise Declined(Reason(f"the filter has {taps} taps", Cause.INHERENT))
    images = (conv.lhs, conv.dims.input_spatial), (conv.result, conv.dims.output_spatial)
    if any(shardings.splits(*image) for image in images):
        raise Declined("shifting a sharded image would add communication")
    if conv.batch_groups > 1 and shardings.splits(conv.lhs, [conv.dims.input_feature]):
        raise Declined("a loop over a sharded batch would add communication")


def _has_filter_gradient(conv: Convolution) -> bool:
    """It reads the input of the forward convolution, and that of the input's gradient too."""
    users = (use.op for use in final_uses(conv.lhs))
    return any(isinstance(op, Convolution) and op.batch_groups > 1 for op in users)
