"""The guard for a convolution in which XLA:CPU would have skipped the padding.

Its plain loops do, while its library, patches and an unrolled sum multiply the padding's zeros.
With an infinite weight, that gives NaN along a border where the original's results are finite.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from stablehlo_passes.analysis.convolutions import channels_last, runs_as_plain_loops_on_cpu
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.effects import OWN_REGION
from stablehlo_passes.ir.ops import Convolution
from stablehlo_passes.ir.types import F32, is_float


def needs_guard(conv: Convolution, context: PassContext) -> bool:
    """Declines if it does, and the guard's test or its copy of `conv` would need a collective."""
    if not (context.target.is_cpu and _reads_zeros(conv) and _skips_zeros(conv)):
        return False
    if not conv.rhs.is_static:
        conv.require_static()
    if (known := context.constants.array(conv.rhs)) is not None and np.isfinite(known).all():
        return False
    shardings, image = context.shardings, (conv.dims.input_feature, *conv.dims.input_spatial)
    if shardings.splits(conv.rhs, range(conv.rhs.rank)) or shardings.splits(conv.lhs, image):
        raise Declined("a guard against infinite weights at the border would add communication")
    return True


def guarded(b: Builder, fast: Value, weights: Value, original: Callable[[], Value]) -> Value:
    """Not `ir.guard.guarded`: a CPU needs no flat tensors, and a sharded batch can't be flat."""
    # A sum is the fastest test. If it overflows by itself, that costs only time.
    total = b.reduce("add", b.convert(weights, F32), range(weights.rank))
    is_right = b.compare("LT", b.elementwise("abs", total), math.inf)
    branches = (lambda: [fast]), (lambda: [original()])
    return b.if_else(is_right, [fast.type], *branches, {OWN_REGION: True})[0]


def in_a_branch(b: Builder, conv: Convolution) -> Value:
    """The convolution as XLA would have run it, which in a branch it does only channels-last.

    Plain loops are slower than the library, and less accurate, since they add term by term.
    """
    if _skips_zeros(conv):
        return b.clone(conv, conv.operands).result
    x_axes, w_axes, y_axes = conv.dims.orders
    x, w = b.transpose(conv.lhs, x_axes), b.transpose(conv.rhs, w_axes)
    result = conv.result.type.with_shape(conv.result.shape[axis] for axis in y_axes)
    return b.untranspose(b.convolution_like(conv, x, w, result, channels_last(conv)), y_axes)


def _skips_zeros(conv: Convolution) -> bool:
    """Apart from plain loops: XLA recasts a filter of one tap, and one that outsizes the image."""
    if runs_as_plain_loops_on_cpu(conv):
        return True
    if not conv.is_static:
        return False
    sizes = (conv.lhs.shape[dim] for dim in conv.dims.input_spatial)
    steps = zip(conv.taps, conv.window.rhs_dilation, strict=True)
    spans = ((taps - 1) * step + 1 for taps, step in steps)
    is_recast = math.prod(conv.taps) == 1 or any(map(operator.gt, spans, sizes))
    return is_recast or (conv.batch_groups > 1 and max(conv.window.lhs_dilation) > 1)


def _reads_zeros(conv: Convolution) -> bool:
    window = conv.window
    has_padding = any(max(sides) > 0 for sides in window.padding)
    return is_float(conv.rhs.dtype) and (has_padding or max(window.lhs_dilation, default=1) > 1)
