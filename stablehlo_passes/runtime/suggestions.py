"""Finds the setting that a report should recommend."""

from collections.abc import Callable, Sequence

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.framework.passes import Pass
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Module, Rewriter
from stablehlo_passes.ir.types import BF16
from stablehlo_passes.passes.mixed_precision import products
from stablehlo_passes.passes.mixed_precision.flow import Flow
from stablehlo_passes.passes.mixed_precision.hazards import CHOICES, Hazards
from stablehlo_passes.passes.mixed_precision.pass_ import MixedPrecision
from stablehlo_passes.passes.mixed_precision.roles import Roles

_FIRST_WITH_BF16 = 80


def suggestion(
    survey: Dataflow, steps: Sequence[Pass], target: Target, copy_original: Callable[[], Module]
) -> str | None:
    """`mixed`, if it would safely take over most of the multiplications that the passes left."""
    if target.capability < _FIRST_WITH_BF16 or any(step.lowers_precision for step in steps):
        return None
    least = MixedPrecision.min_multiplications
    static = [op for op in survey.products if op.is_static]
    in_f32 = [op for op in static if products.is_plainly_worthwhile(op, least)]
    if 2 * sum(map(products.multiplications, in_f32)) <= sum(map(products.multiplications, static)):
        return None
    if not _suits_bf16(copy_original()):
        return None
    return 'pipeline="mixed", which runs the f32 products in bf16, at bf16\'s accuracy'


def _suits_bf16(module: Module) -> bool:
    """Whether the pass would lower most of the work, in a program that magnifies no error.

    The pass spares the products next to such a hazard, but those before them would still round.
    """
    simplify(Rewriter(module))
    flow = Flow(module)
    roles = Roles(flow)
    hazards = Hazards(flow, roles, BF16)
    judge = products.Judge(module, flow, roles, hazards, MixedPrecision.min_multiplications)
    lowered = spared = 0
    for node in products.f32_products(flow):
        if (sink := hazards.sensitive.get(node)) and sink not in CHOICES:
            return False
        if node.kind != "dot" and node.product.is_static:
            work = products.multiplications(node.product)
            if judge.verdict(node).needs_precision:
                spared += work
            else:
                lowered += work
    return lowered > spared
