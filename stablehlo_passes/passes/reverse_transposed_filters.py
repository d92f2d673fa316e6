"""Give a transposed convolution the form in which XLA runs it on cuDNN's backward kernel.

    conv(dilate(x), w)  ==  conv(dilate(x), reverse(reverse(w)))

XLA takes a convolution for a gradient only if its filter comes from a `reverse`. Otherwise it fills
the input with zeros and multiplies those too: with stride 2, four times the work. A barrier keeps
the two reverses from cancelling.
"""

import math
from dataclasses import dataclass

from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import OpPass, PassContext, Tuning
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.ops import Convolution, Dims, Reverse
from stablehlo_passes.ir.sharding import unconstrained


@dataclass(frozen=True)
class ReverseTransposedFilters(OpPass[Convolution]):
    """Give a transposed convolution the form in which XLA runs it on cuDNN's backward kernel."""

    name = "reverse-transposed-filters"
    exact = True
    root = Convolution
    tuned_by = Tuning()

    def rewrite(self, op: Convolution, context: PassContext) -> str | None:
        window, spatial = op.window, op.dims.kernel_spatial
        if math.prod(window.lhs_dilation) == 1 or not op.rhs.is_static:
            return None
        taps = [op.rhs.shape[dim] for dim in spatial]
        if math.prod(taps) <= 1 or isinstance(unconstrained(op.rhs).producer, Reverse):
            return None
        op.require_no_wall()
        if op.is_grouped or max(*window.strides, *window.rhs_dilation) > 1 or any(window.reversal):
            raise Declined("XLA uses the backward kernel only without groups, strides and dilation")
        if any(not 0 <= low < size for (low, _), size in zip(window.padding, taps, strict=True)):
            raise Declined("its padding is that of no convolution's gradient")
        b = context.rewriter
        b.set_operand(op, 1, _reversed(b, b.barrier(_reversed(b, op.rhs, spatial))[0], spatial))
        strides = "x".join(map(str, window.lhs_dilation))
        return f"a transposed convolution of stride {strides} skips the zeros between its inputs"


def _reversed(b: Builder, x: Value, dims: Dims) -> Value:
    return b.create("stablehlo.reverse", [x], [x.type], {"dimensions": dims}).result
