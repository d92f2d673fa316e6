"""Keep XLA from merging large products that share an operand, such as those for q, k and v.

    x @ wq, x @ wk, x @ wv  ->  split(x @ concatenate(wq, wk, wv))          what XLA would do

That helps products that are too small to fill the GPU. For large ones it only adds copies: the
split, and a concatenation of the three cotangents in the gradient. And cuBLAS can no longer add
the biases. A barrier on each product's operands hides that they are shared, and moves no data.
This pays only with Triton's products switched off.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Pass, PassContext, Tuning, option
from stablehlo_passes.framework.reporting.gains import Gain
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Block, Module, Value, traits
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.ops import Dims, Dot
from stablehlo_passes.ir.walks import source_of


@dataclass(frozen=True)
class SeparateProducts(Pass):
    """Keep XLA from merging large products that share an operand, which would add copies."""

    name = "separate-products"
    gain = Gain("{count} large product{s} kept from merging")
    exact = True
    tuned_by = Tuning()

    min_operations: float = option(0.0, "leave smaller products to be merged", minimum=0)

    def may_gain(self, survey: Dataflow, target: Target) -> bool:
        """It takes two products, or one in a function, which may be called twice."""
        dots = (op for op in survey.products if isinstance(op, Dot) and op.is_static)
        large = sum(self._is_large(op, survey.module) for op in dots)
        return large > 1 or (large == 1 and len(survey.named("func.call")) > 1)

    def run(self, context: PassContext) -> None:
        sharing: dict[tuple[Block, Value, int], dict[Dot, int]] = defaultdict(dict)
        for op in ops_outside_own_decompositions(context.module):
            if isinstance(op, Dot) and op.is_static and self._is_large(op, context.module):
                for position, operand in enumerate(op.operands):
                    depth = _size(operand, op.contracted_dims[position])
                    sharing[op.block, source_of(operand, traits.VIEWS), depth][op] = position

        # Shardings are known only for the original values, so every decision comes first.
        shardings, chosen = Shardings(context.module), dict[Dot, None]()
        for op, position in (each for group in sharing.values() for each in [*group.items()][1:]):
            with context.attempt(op):
                op.require_no_wall()
                if _is_gathered(op, position, shardings):
                    raise Declined("the devices would gather the shared operand for each product")
                chosen[op] = None
        for op in chosen:
            with context.attempt(op):
                for position, hidden in enumerate(context.rewriter.barrier(*op.operands)):
                    context.rewriter.set_operand(op, position, hidden)
                context.rewritten("kept a product apart from another of its operand", op.source)

    def _is_large(self, op: Dot, module: Module) -> bool:
        operations = 2 * op.result.type.size * _size(op.lhs, op.dims.lhs_contracting)
        return not op.dims.lhs_batch and operations >= self.min_operations * module.partitions


def _is_gathered(op: Dot, position: int, shardings: Shardings) -> bool:
    """Whether XLA may have to reshard that operand before it can multiply."""
    summed, kept = shardings.summed_and_kept_axes(op)
    return bool(summed[position] - summed[1 - position] or kept[0] & kept[1])


def _size(value: Value, dims: Dims) -> int:
    return math.prod(value.shape[dim] for dim in dims)
