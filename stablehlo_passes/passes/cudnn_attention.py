"""Lower the attention composites to cuDNN's fused kernels.

Head sizes are padded with zeros, which add nothing to a score. Lengths are padded only where there
is a bias, which then hides the new keys; a new query's cotangent is zero, so it adds no gradient.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.cudnn.attention import calls, support
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Builder, TensorType, Value, attention
from stablehlo_passes.ir.attention import Inputs, Options, Residuals, Sizes
from stablehlo_passes.ir.ops import Composite
from stablehlo_passes.passes.base import Pass, PassContext


@dataclass(frozen=True)
class CudnnAttention(Pass):
    """Lower raised attention, forward and backward, to cuDNN's fused kernels."""

    name = "cudnn-attention"
    exact = False
    lowers = "raise-attention"

    def run(self, context: PassContext) -> None:
        shardings = Shardings(context.module)
        for op in context.module.find(Composite):
            if op.composite_name in (attention.FORWARD, attention.BACKWARD):
                with context.attempt(op):
                    if shardings.automatic_axes(op):
                        raise Declined(
                            "XLA would gather the shards: the op is not manually sharded"
                        )
                    source = op.source
                    context.rewritten(_lower(op, context), source)
        context.rewriter.erase_unused_functions()


def _lower(op: Composite, context: PassContext) -> str:
    if op.version != attention.VERSION:
        raise Declined(f"version {op.version} of {op.composite_name} is from a later release")
    b, is_backward = context.rewriter, op.composite_name == attention.BACKWARD
    inputs, residuals = (
        attention.split_backward_operands(op.operands)
        if is_backward
        else (Inputs(*op.operands), None)
    )
    sizes = inputs.sizes
    support.check(sizes, context.target, training=len(op.results) > 1)
    inputs, options = _with_band_as_bias_if_needed(b, inputs, Options(**op.options))
    is_negative = options.scale < 0  # The kernel takes the maximum before it scales.
    if is_negative:
        inputs = inputs._replace(q=b.elementwise("negate", inputs.q))
        options = dataclasses.replace(options, scale=-options.scale)
    padded = support.padded(sizes, inputs.bias is not None, is_backward)
    inputs = _pad_inputs(b, inputs, padded)

    results: Sequence[Value]
    if residuals:
        residuals = _pad_residuals(b, residuals, padded)
        results = calls.backward(b, inputs, residuals, options, with_d_bias=len(op.results) == 4)
        if is_negative:
            results = [b.elementwise("negate", results[0]), *results[1:]]
    else:
        results = calls.forward(b, inputs, options, with_lse=len(op.results) == 2)
    pairs = zip(results, op.results, strict=True)
    b.replace(op, *(b.convert(b.slice_to(new, old.shape), old.dtype) for new, old in pairs))
    return f"cuDNN {'backward' if is_backward else 'forward'} call: {sizes}"


def _with_band_as_bias_if_needed(
    b: Builder, inputs: Inputs, options: Options
) -> tuple[Inputs, Options]:
    sizes = inputs.sizes
    if support.takes_band(sizes, options.causal, options.window, inputs.bias is not None):
        return inputs, options
    bias = inputs.bias or b.full(TensorType((1, 1, sizes.queries, sizes.keys), sizes.dtype), 0)
    bias = attention.hide_outside_band(b, bias, dataclasses.replace(options, causal=False))
    return inputs._replace(bias=bias), dataclasses.replace(options, window=0)


def _pad_inputs(b: Builder, inputs: Inputs, to: Sizes) -> Inputs:
    q = b.pad_to(inputs.q, (to.batch, to.queries, to.heads, to.depth))
    k, v = (b.pad_to(x, (to.batch, to.keys, to.key_heads, to.depth)) for x in (inputs.k, inputs.v))
    if inputs.bias is None:
        return Inputs(q, k, v)
    hidden = support.HIDDEN[to.dtype]
    bias = b.elementwise("maximum", b.convert(inputs.bias, to.dtype), hidden)
    bias = b.pad_to(bias, (*bias.shape[:3], to.keys), hidden)
    return Inputs(q, k, v, b.pad_to(bias, (*bias.shape[:2], to.queries, to.keys)))


def _pad_residuals(b: Builder, residuals: Residuals, to: Sizes) -> Residuals:
    per_query = (to.batch, to.queries, to.heads, to.depth)
    return Residuals(
        b.pad_to(residuals.out, per_query),
        b.pad_to(residuals.lse, (to.batch, to.heads, to.queries)),
        b.pad_to(residuals.d_out, per_query),
    )
