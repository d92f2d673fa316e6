"""Fold a gate for each image and channel, as in squeeze-and-excitation, into a 1x1 convolution.

    conv(x * gate[image, c], w[c, o])  ==  x[image] @ (gate[image, c] * w[c, o])

The gate is computed from all of x, so applying it takes one more pass over x. Each image gets its
own small matrix instead, and a batched product reads x as it is.
"""

from dataclasses import dataclass

from stablehlo_passes.errors import Cause, Declined, Reason, decline_if_any
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Builder, Op, Value, walls
from stablehlo_passes.ir.ops import Broadcast, Convert, Convolution, DotDims
from stablehlo_passes.ir.precision import has_type
from stablehlo_passes.ir.types import BF16, F32, long_axes


@dataclass(frozen=True)
class FoldGates(Rule[Convolution]):
    """Fold a gate for each image and channel into the weights of a 1x1 convolution."""

    name = "fold-gates"
    gain = Gain("{count} gate{s} folded into weights")
    exact = False
    root = Convolution

    def is_candidate(self, op: Convolution) -> bool:
        return op.is_static and op.is_pointwise

    def rewrite(self, op: Convolution, context: PassContext) -> Rewrite | None:
        if not (gated := _gated_input(op)):
            return None
        decline_if_any(walls.between({*gated, op.rhs}, op.results))
        if {x.dtype for x in (*op.operands, op.result)} not in ({BF16}, {F32}):
            text = "a small gate could make the weights underflow in their type"
            raise Declined(Reason(text, Cause.INHERENT))
        splits = context.shardings.splits
        if splits(op.rhs, range(op.rhs.rank)) or splits(op.lhs, [op.dims.input_feature]):
            raise Declined("the weights or the channels are sharded")
        folded = _batched_product(context.rewriter, op, *gated)
        return Rewrite(f"folded a gate on {op.lhs.type} into weights", folded)


def _gated_input(conv: Convolution) -> tuple[Value, Value] | None:
    """The input and its gate, if nothing but the convolution reads their product."""
    dims, multiply = conv.dims, _read_only_by(conv)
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


def _batched_product(b: Builder, conv: Convolution, x: Value, gate: Value) -> Value:
    x_axes, w_axes, y_axes = conv.dims.orders
    x, w = b.transpose(b.convert(x, conv.lhs.dtype), x_axes), b.transpose(conv.rhs, w_axes)
    shape = (x.shape[0], *w.shape[-2:])
    w = b.broadcast(b.convert(b.reshape(w, shape[1:]), F32), shape, (1, 2))
    gate = b.broadcast(b.convert(b.reshape(gate, shape[:2]), F32), shape, (0, 1))
    weights = b.convert(b.elementwise("multiply", gate, w), x.dtype)
    summed = DotDims((0,), (0,), (x.rank - 1,), (1,))
    return b.untranspose(b.dot(x, weights, summed, x.dtype, precision_of=conv), y_axes)
