"""Facts about a convolution: its part in a training step, and how XLA will run it."""

import math

from stablehlo_passes.ir.ops import ConvDims, Convolution
from stablehlo_passes.ir.traits import CONTROL_FLOW

_LARGEST_USUAL_FILTER = 7 * 7


def is_filter_gradient(conv: Convolution) -> bool:
    """Whether the kernel is an activation and the result a filter, as far as shapes tell.

    In a filter gradient the contracted "feature" is the model's batch, and the "batch" is the
    model's input channels. The answer is a guess: let it decide what pays, never what is correct.
    """
    if conv.is_grouped:
        return conv.batch_groups > 1
    dims, taps, outputs = conv.dims, math.prod(conv.taps), math.prod(conv.pixels)
    if dims.input_feature == dims.kernel_input == 0:
        # Models put their batch first, so this layout is a strong hint.
        return outputs <= max(taps, _LARGEST_USUAL_FILTER)
    is_strided = any(stride > 1 for stride in conv.window.strides)
    return taps > max(outputs, _LARGEST_USUAL_FILTER) and not is_strided


def is_depthwise(conv: Convolution) -> bool:
    """Whether each group has one of the model's input channels. Also for the filter's gradient."""
    if not conv.is_grouped or not conv.dims.input_spatial:
        return False
    if conv.batch_groups > 1:
        return conv.result.is_static and conv.result.shape[conv.dims.output_batch] == 1
    return conv.rhs.is_static and conv.rhs.shape[conv.dims.kernel_input] == 1


def channels_last(conv: Convolution) -> ConvDims:
    """NHWC, HWIO and NHWC, for as many spatial dimensions as `conv` has."""
    rank = len(conv.dims.input_spatial)
    image = (0, rank + 1, tuple(range(1, rank + 1)))
    return ConvDims(*image, rank, rank + 1, tuple(range(rank)), *image)


def runs_as_plain_loops_on_cpu(conv: Convolution) -> bool:
    """Whether XLA:CPU computes it one multiplication at a time, instead of calling a library.

    Its libraries take only channels-last convolutions. XLA brings others to that order itself, but
    not inside a loop or a branch.
    """
    is_nested = any(op.short_name in CONTROL_FLOW for op in conv.ancestors())
    return is_nested and conv.dims != channels_last(conv)
