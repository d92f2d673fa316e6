"""Keep XLA from merging large matmuls that share an operand, such as those for q, k and v.

    x @ wq, x @ wk, x @ wv  ->  split(x @ concatenate(wq, wk, wv))          what XLA would do

That helps products that are too small to fill the GPU. For large ones it only adds copies: the
split, and a concatenation of the three cotangents in the gradient. And cuBLAS can no longer add
the biases. A barrier on each product's operands hides that they are shared, and moves no data.
This pays only with Triton's products switched off.
"""

from dataclasses import dataclass

from stablehlo_passes.analysis.cost import NO_CHANGE, Change
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Gain, PassContext, option
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Value, traits
from stablehlo_passes.ir.ops import Dot
from stablehlo_passes.ir.walks import reach, source_of


@dataclass(frozen=True)
class SeparateProducts(Rule[Dot]):
    """Keep XLA from merging large matmuls that share an operand, which would add copies."""

    name = "separate-products"
    gain = Gain("{count} large matmul{s} kept from merging")
    exact = True
    root = Dot

    min_operations: float = option(0.0, "leave smaller products to be merged", minimum=0)

    def is_candidate(self, op: Dot) -> bool:
        if not op.is_static or op.dims.lhs_batch:
            return False
        return 2 * op.multiplications >= self.min_operations * op.module.partitions

    def rewrite(self, op: Dot, context: PassContext) -> Rewrite | None:
        if not (shared := [n for n in (0, 1) if self._is_read_by_an_earlier_matmul(op, n)]):
            return None
        op.require_no_wall()
        if any(_is_gathered(op, position, context.shardings) for position in shared):
            raise Declined("the devices would gather the shared operand for each product")
        b, merging = context.rewriter, NO_CHANGE
        if self.only_profitable:  # Merged, it would need no launch, and its result would be copied.
            costs = context.costs
            copy = 2 * costs.bytes_of(op.result) / costs.rates.bytes_per_second
            merging = Change(removed=copy, added=costs.rates.launch_seconds)
        apart = b.clone(op, b.barrier(*op.operands)).result
        return Rewrite("kept a matmul apart from another with its operand", apart, unseen=merging)

    def _is_read_by_an_earlier_matmul(self, op: Dot, position: int) -> bool:
        def views_of(x: Value) -> list[Value]:
            return [user.result for user in x.users if user.short_name in traits.VIEWS]

        views = reach([source_of(op.operands[position], traits.VIEWS)], views_of)
        return any(
            isinstance(other, Dot)
            and other.block == op.block
            and other.precedes(op)
            and self.is_candidate(other)
            and other.depth == op.depth
            for view in views
            for other in view.users
        )


def _is_gathered(op: Dot, position: int, shardings: Shardings) -> bool:
    """Whether XLA may have to reshard that operand before it can multiply."""
    summed, kept = shardings.summed_and_kept_axes(op)
    return bool(summed[position] - summed[1 - position] or kept[0] & kept[1])
