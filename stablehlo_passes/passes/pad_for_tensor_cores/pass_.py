"""Pad the channels of convolutions and the sides of matrix products to what tensor cores load.

    product(x, w)  ==  slice(product(pad(x), pad(w)))

On a contracted side both operands are padded, so each new term is 0 * 0. What a padded free side
adds to the result is sliced off.
"""

from dataclasses import dataclass

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.framework.passes import Pass, PassContext, Tuning, option
from stablehlo_passes.framework.reporting.gains import Gain
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Module, Op, Rewriter
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.ops import Product
from stablehlo_passes.passes.pad_for_tensor_cores import returned
from stablehlo_passes.passes.pad_for_tensor_cores.operands import PaddedOperands
from stablehlo_passes.passes.pad_for_tensor_cores.planning import Plan, Planner, describe
from stablehlo_passes.passes.pad_for_tensor_cores.sides import LHS, RESULT, RHS, padded_shapes


@dataclass(frozen=True)
class PadForTensorCores(Pass):
    """Pad the channels of convolutions and the sides of matrix products with zeros."""

    name = "pad-for-tensor-cores"
    gain = Gain(
        "{count} product{s} padded for tensor cores",
        inevitable="pay|max-growth|XLA|grouped|tensor cores",
    )
    exact = True
    tuned_by = Tuning([{"only_profitable": False}, *({"multiple": n} for n in (8, 32, 128))])

    multiple: int = option(0, "pad to this; 0 is 8 for f16 and bf16, 16 for 8-bit types", minimum=0)
    max_growth: float = option(1.2, "the factor by which any one tensor may grow", minimum=1)
    only_profitable: bool = option(
        False, "pad only where it pays on the target, and a long side of a matrix product to 64"
    )

    def may_gain(self, survey: Dataflow, target: Target) -> bool:
        return any(map(self._planner(survey.module, target).may_plan, survey.products))

    def run(self, context: PassContext) -> None:
        planner = self._planner(context.module, context.target)
        # Shardings are known only for the original values, so every decision comes first.
        plans: dict[Product, tuple[Plan, list[int]]] = {}
        for op in ops_outside_own_decompositions(context.module):
            if isinstance(op, Product):
                with context.attempt(op):
                    if plan := planner.plan(op):
                        plans[op] = plan, returned.dims_to_split(op, plan, planner)

        operands = PaddedOperands(context.rewriter, planner.may_pad)
        for op, (plan, dims) in plans.items():
            if not op.is_erased:
                with context.attempt(op):
                    _align(op, plan, dims, operands, context)

    def _planner(self, module: Module, target: Target) -> Planner:
        shardings = Shardings(module)
        return Planner(self.multiple, self.max_growth, self.only_profitable, target, shardings)


def _align(
    op: Product, plan: Plan, dims: list[int], operands: PaddedOperands, context: PassContext
) -> None:
    """If the result is returned, it may be computed in pieces along one of `dims`."""
    if pieces := returned.pieces_of_columns(op, plan, dims):
        message = f"computed {pieces.plan.total} columns {pieces.size} at a time"
        context.rewritten(message, op.source)
    else:
        context.rewritten(f"padded {describe(plan)}", op.source)
        pieces = returned.pieces_of_rows(_pad(op, plan, operands, context.rewriter), plan, dims)
    if pieces:
        pieces.build(context.rewriter)


def _pad(op: Product, plan: Plan, operands: PaddedOperands, rewriter: Rewriter) -> Op:
    shapes = padded_shapes(op, plan)
    is_summed = any(side.is_contracted for side in plan)
    padded = [operands.get(op, n, shapes[n], needs_zeros=is_summed) for n in (LHS, RHS)]
    product = rewriter.clone(op, padded, [op.result.type.with_shape(shapes[RESULT])])
    rewriter.replace(op, rewriter.slice_to(product.result, op.result.shape))
    return product
