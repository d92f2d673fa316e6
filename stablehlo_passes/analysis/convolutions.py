"""Which part of a training step a convolution is."""

import math

from stablehlo_passes.ir.ops import Convolution

_LARGEST_USUAL_FILTER = 7 * 7


def is_filter_gradient(conv: Convolution) -> bool:
    """Whether the kernel is an activation and the result a filter, as far as shapes tell.

    In a filter gradient the contracted "feature" is the model's batch, and the "batch" is the
    model's input channels. The answer is a guess: let it decide what pays, never what is correct.
    """
    if conv.is_grouped:
        return conv.batch_groups > 1
    dims = conv.dims
    taps = math.prod(conv.taps)
    outputs = math.prod(conv.result.shape[dim] for dim in dims.output_spatial)
    if dims.input_feature == dims.kernel_input == 0:
        # Models put their batch first, so this layout is a strong hint.
        return outputs <= max(taps, _LARGEST_USUAL_FILTER)
    is_strided = any(stride > 1 for stride in conv.window.strides)
    return taps > max(outputs, _LARGEST_USUAL_FILTER) and not is_strided
