"""Fold a gate for each image and channel, as in squeeze-and-excitation, into a 1x1 convolution.

    conv(x * gate[image, c], w[c, o])  ==  x[image] @ (gate[image, c] * w[c, o])

The gate is computed from all of x, so applying it takes one more pass over x. Each image gets its
own small matrix instead, and a batched product reads x as it is.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.framework.passes import Pass, PassContext, Tuning
from stablehlo_passes.framework.reporting.gains import Gain
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Op, Value, traits, walls
from stablehlo_passes.ir.ops import Broadcast, Convert, Convolution, DotDims
from stablehlo_passes.ir.precision import has_type
from stablehlo_passes.ir.types import BF16, F32, long_axes

_PIXELS_PER_OUTPUT = 4
"""With fewer, the images' matrices are not much smaller than the images."""


@dataclass(frozen=True)
class FoldGates(Pass):
    """Fold a gate for each image and channel into the weights of a 1x1 convolution."""

    name = "fold-gates"
    gain = Gain("{count} gate{s} folded into weights", inevitable="to pay|underflow")
    exact = False
    tuned_by = Tuning()

    def may_gain(self, survey: Dataflow, target: Target) -> bool:
        gated = survey.downstream(
            survey.named("multiply"), lambda op: op.short_name in (*traits.VIEWS, "convert")
        )
        convolutions = (op for op in survey.products if isinstance(op, Convolution))
        return any(
            op.lhs in gated and op.is_static and math.prod(op.taps) == 1 for op in convolutions
        )

    def run(self, context: PassContext) -> None:
        require = partial(_require_support, shardings=Shardings(context.module))
        for op in context.each_supported(_is_gated, require):
            if gated := _gated_input(op):
                with context.attempt(op):
                    context.rewritten(f"folded a gate on {op.lhs.type} into weights", op.source)
                    context.rewriter.replace(op, _batched_product(context.rewriter, op, *gated))


def _is_gated(op: Op) -> TypeGuard[Convolution]:
    return isinstance(op, Convolution) and op.is_static and _gated_input(op) is not None


def _gated_input(conv: Convolution) -> tuple[Value, Value] | None:
    """The input and its gate, if the convolution is a plain product that alone reads them."""
    dims = conv.dims
    if not conv.is_pointwise:
        return None
    multiply = _read_only_by(conv)
    # Under mixed precision the gate is applied in f32, and its result is rounded.
    if isinstance(multiply, Convert) and has_type(multiply.operand, F32):
        multiply = _read_only_by(multiply)
    if multiply is None or multiply.short_name != "multiply":
        return None
    for x, other in (multiply.operands, multiply.operands[::-1]):
        if (
            isinstance(spread := walls.before_annotations(other).producer, Broadcast)
            and spread.is_static
        ):
            held = [spread.dims[dim] for dim in long_axes(spread.operand.shape)]
            if held == [dims.input_batch, dims.input_feature]:
                return x, spread.operand
    return None


def _read_only_by(reader: Op) -> Op | None:
    """What makes the first operand, unless another op reads that too."""
    source = walls.before_annotations(reader.operand)
    return source.producer if walls.sole_reader(source) is reader else None


def _require_support(conv: Convolution, shardings: Shardings) -> None:
    dims = conv.dims
    decline_if_any(walls.between({*(_gated_input(conv) or ()), conv.rhs}, conv.results))
    if {x.dtype for x in (*conv.operands, conv.result)} not in ({BF16}, {F32}):
        raise Declined("a small gate could make the weights underflow in their type")
    pixels = math.prod(conv.lhs.shape[dim] for dim in dims.input_spatial)
    if pixels < _PIXELS_PER_OUTPUT * conv.rhs.shape[dims.kernel_output]:
        raise Declined("the image is too small for weights of its own to pay")
    if shardings.splits(conv.rhs, range(conv.rhs.rank)) or shardings.splits(
        conv.lhs, [dims.input_feature]
    ):
        raise Declined("the weights or the channels are sharded")


def _batched_product(b: Builder, conv: Convolution, x: Value, gate: Value) -> Value:
    dims, x = conv.dims, b.convert(x, conv.lhs.dtype)
    w = b.transpose(conv.rhs, (dims.kernel_input, dims.kernel_output, *dims.kernel_spatial))
    shape = (x.shape[dims.input_batch], *w.shape[:2])
    w = b.broadcast(b.convert(b.reshape(w, shape[1:]), F32), shape, (1, 2))
    gate = b.broadcast(b.convert(b.reshape(gate, shape[:2]), F32), shape, (0, 1))
    weights = b.convert(b.elementwise("multiply", gate, w), x.dtype)

    x = b.transpose(x, (dims.input_batch, *dims.input_spatial, dims.input_feature))
    summed = DotDims((0,), (0,), (x.rank - 1,), (1,))
    y = b.dot(x, weights, summed, x.dtype, precision_of=conv)
    places = (dims.output_batch, *dims.output_spatial, dims.output_feature)
    return b.transpose(y, map(places.index, range(y.rank)))
