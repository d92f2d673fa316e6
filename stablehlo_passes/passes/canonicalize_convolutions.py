"""Bring convolutions to channels-last order.

    conv(x, w)  ==  transpose(conv_nhwc_hwio(transpose(x), transpose(w)))

`simplify` then cancels the transposes between layers.
"""

from dataclasses import dataclass

from stablehlo_passes.framework.passes import OpPass, PassContext
from stablehlo_passes.framework.reporting.gains import CLEAN_UP
from stablehlo_passes.ir.ops import ConvDims, Convolution


@dataclass(frozen=True)
class CanonicalizeConvolutions(OpPass[Convolution]):
    """Bring the input, kernel and output of convolutions to NHWC, HWIO and NHWC."""

    name = "canonicalize-convolutions"
    gain = CLEAN_UP
    exact = True
    root = Convolution

    def rewrite(self, op: Convolution, context: PassContext) -> str | None:
        old = op.dims
        new = _channels_last(len(old.input_spatial))
        if old == new:
            return None
        op.require_no_wall()
        rewriter = context.rewriter
        x = rewriter.transpose(op.lhs, (old.input_batch, *old.input_spatial, old.input_feature))
        w = rewriter.transpose(op.rhs, (*old.kernel_spatial, old.kernel_input, old.kernel_output))
        axes = (old.output_batch, *old.output_spatial, old.output_feature)
        result = op.result.type.with_shape(op.result.shape[axis] for axis in axes)
        y = rewriter.convolution_like(op, x, w, result, dims=new)
        rewriter.replace(op, rewriter.transpose(y, map(axes.index, range(len(axes)))))
        return "brought a convolution to channels-last order"


def _channels_last(spatial_rank: int) -> ConvDims:
    image = (0, spatial_rank + 1, tuple(range(1, spatial_rank + 1)))
    kernel = (spatial_rank, spatial_rank + 1, tuple(range(spatial_rank)))
    return ConvDims(*image, *kernel, *image)
