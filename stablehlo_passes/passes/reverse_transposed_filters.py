"""Give a transposed convolution the form in which XLA runs it on cuDNN's backward kernel.

    conv(dilate(x), w)  ==  conv(dilate(x), reverse(reverse(w)))

XLA takes a convolution for a gradient only if its filter comes from a `reverse`. Otherwise it fills
the input with zeros and multiplies those too: with stride 2, four times the work. A barrier keeps
the two reverses from cancelling.
"""

import math
from dataclasses import dataclass

from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir.ops import Convolution, Reverse
from stablehlo_passes.ir.sharding import unconstrained


@dataclass(frozen=True)
class ReverseTransposedFilters(Rule[Convolution]):
    """Give a transposed convolution the form in which XLA runs it on cuDNN's backward kernel."""

    name = "reverse-transposed-filters"
    gain = Gain("{count} transposed convolution{s} without the zeros")
    exact = True
    root = Convolution

    def is_candidate(self, op: Convolution) -> bool:
        is_transposed = math.prod(op.window.lhs_dilation) > 1
        return is_transposed and op.rhs.is_static and math.prod(op.taps) > 1

    def rewrite(self, op: Convolution, context: PassContext) -> Rewrite | None:
        if isinstance(unconstrained(op.rhs).producer, Reverse):
            return None
        b, window, spatial = context.rewriter, op.window, op.dims.kernel_spatial
        op.require_no_wall()
        if op.is_grouped or max(*window.strides, *window.rhs_dilation) > 1 or any(window.reversal):
            raise Declined("XLA uses the backward kernel only without groups, strides and dilation")
        if any(not 0 <= low < size for (low, _), size in zip(window.padding, op.taps, strict=True)):
            raise Declined("the backward kernel needs a padding from 0 to the filter's size less 1")
        if context.shardings.splits(op.rhs, spatial):
            raise Declined("reversing a sharded filter would add communication")
        [hidden] = b.barrier(b.reverse(op.rhs, spatial))
        new = b.clone(op, [op.lhs, b.reverse(hidden, spatial)]).result
        strides = "x".join(map(str, window.lhs_dilation))
        return Rewrite(
            f"a transposed convolution of stride {strides} skips the inserted zeros", new
        )
