"""Give a transposed convolution the form in which XLA runs it on cuDNN's backward kernel.

    conv(dilate(x), w)  ==  conv(dilate(x), reverse(reverse(w)))

XLA takes a convolution for a gradient only if its filter comes from a `reverse`. Otherwise it fills
the input with zeros and multiplies those too: with stride 2, four times the work. A barrier keeps
the two reverses from cancelling.
"""

import math
from dataclasses import dataclass
from typing import TypeGuard

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Pass, PassContext, Tuning
from stablehlo_passes.framework.reporting.gains import Gain
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Op, Value
from stablehlo_passes.ir.ops import Convolution, Dims, Reverse
from stablehlo_passes.ir.sharding import unconstrained


@dataclass(frozen=True)
class ReverseTransposedFilters(Pass):
    """Give a transposed convolution the form in which XLA runs it on cuDNN's backward kernel."""

    name = "reverse-transposed-filters"
    gain = Gain("{count} transposed convolution{s} without the zeros")
    exact = True
    tuned_by = Tuning()

    def may_gain(self, survey: Dataflow, target: Target) -> bool:
        convolutions = (op for op in survey.products if isinstance(op, Convolution))
        return any(math.prod(op.window.lhs_dilation) > 1 for op in convolutions)

    def run(self, context: PassContext) -> None:
        b, shardings = context.rewriter, Shardings(context.module)
        for op in context.each_supported(_is_unmatched, lambda op: _require_support(op, shardings)):
            with context.attempt(op):
                spatial = op.dims.kernel_spatial
                [hidden] = b.barrier(_reversed(b, op.rhs, spatial))
                b.set_operand(op, 1, _reversed(b, hidden, spatial))
                strides = "x".join(map(str, op.window.lhs_dilation))
                message = f"a transposed convolution of stride {strides} skips the inserted zeros"
                context.rewritten(message, op.source)


def _is_unmatched(op: Op) -> TypeGuard[Convolution]:
    if not isinstance(op, Convolution) or not op.rhs.is_static:
        return False
    is_reversed = isinstance(unconstrained(op.rhs).producer, Reverse)
    return math.prod(op.window.lhs_dilation) > 1 and math.prod(op.taps) > 1 and not is_reversed


def _require_support(op: Convolution, shardings: Shardings) -> None:
    window = op.window
    op.require_no_wall()
    if op.is_grouped or max(*window.strides, *window.rhs_dilation) > 1 or any(window.reversal):
        raise Declined("XLA uses the backward kernel only without groups, strides and dilation")
    if any(not 0 <= low < size for (low, _), size in zip(window.padding, op.taps, strict=True)):
        raise Declined("its padding is that of no convolution's gradient")
    if shardings.splits(op.rhs, op.dims.kernel_spatial):
        raise Declined("reversing a sharded filter would add communication")


def _reversed(b: Builder, x: Value, dims: Dims) -> Value:
    return b.create("stablehlo.reverse", [x], [x.type], {"dimensions": dims}).result
