"""Make a bias of several dimensions, such as heads and depth, one vector that cuBLAS can add.

    dot(x, w) + bias[heads, depth]  ==  reshape(reshape(dot(x, w)) + bias[heads * depth])

cuBLAS adds a vector while it writes its result. XLA takes any other bias for a matrix, and first
fills a tensor as large as the result with it. This pays only with Triton's products switched off.
"""

from dataclasses import dataclass

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.framework.passes import Pass, PassContext, Tuning
from stablehlo_passes.framework.reporting.gains import Gain
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Op, Value, traits, walls
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.ops import Broadcast, Dot
from stablehlo_passes.ir.types import long_axes


@dataclass(frozen=True)
class FlattenBiases(Pass):
    """Make a bias of several dimensions, such as heads and depth, one vector that cuBLAS adds."""

    name = "flatten-biases"
    gain = Gain("the bias of {count} product{s} left to cuBLAS", inevitable="communication")
    exact = True
    tuned_by = Tuning()

    def may_gain(self, survey: Dataflow, target: Target) -> bool:
        dots = [op for op in survey.products if isinstance(op, Dot) and not op.dims.lhs_batch]
        wide = [op for op in dots if not op.is_static or len(op.dims.rhs_free(op.rhs.rank)) > 1]
        sums = survey.downstream(wide, lambda op: op.short_name in traits.VIEWS)
        return any(not sums.isdisjoint(op.operands) for op in survey.named("add"))

    def run(self, context: PassContext) -> None:
        # Shardings are known only for the original values, so every decision comes first.
        shardings, chosen = Shardings(context.module), []
        for op in ops_outside_own_decompositions(context.module):
            if isinstance(op, Dot) and op.is_static and (found := _bias_of(op)):
                add, bias = found
                with context.attempt(add):
                    inner = long_axes(op.result.shape)[1 - len(long_axes(bias.shape)) :]
                    if shardings.splits(op.result, inner):
                        raise Declined("joining sharded dimensions would add communication")
                    decline_if_any(walls.between({op.result, bias}, add.results))
                    chosen.append((op, add, bias))
        for op, add, bias in chosen:
            with context.attempt(add):
                context.rewritten(f"made a vector of a bias of {bias.type}", add.source)
                context.rewriter.replace(add, _with_vector(context.rewriter, op, bias))


def _bias_of(product: Dot) -> tuple[Op, Value] | None:
    """The sum, and the tensor that it repeats, if that has just the right operand's columns."""
    add, shape = walls.sole_reader(product.result), product.result.shape
    if add is None or add.short_name != "add" or product.dims.lhs_batch:
        return None
    [other] = (
        x.producer for x in map(walls.before_annotations, add.operands) if x is not product.result
    )
    if not isinstance(other, Broadcast) or not other.is_static:
        return None
    count = len(product.dims.rhs_free(product.rhs.rank))
    columns = [dim for dim in long_axes(shape) if dim >= len(shape) - count]
    held = [other.dims[dim] for dim in long_axes(other.operand.shape)]
    return (add, other.operand) if held == columns and len(held) > 1 else None


def _with_vector(b: Builder, product: Dot, bias: Value) -> Value:
    result, rows = product.result, len(product.dims.lhs_free(product.lhs.rank))
    shape = (*result.shape[:rows], bias.type.size)
    vector = b.broadcast(b.reshape(bias, shape[rows:]), shape, [rows])
    return b.reshape(b.elementwise("add", b.reshape(result, shape), vector), result.shape)
