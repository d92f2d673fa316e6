"""Inline calls, cancel and merge shape ops, and remove duplicates and dead code."""

from dataclasses import dataclass

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.framework.passes import Pass, PassContext
from stablehlo_passes.framework.reporting.gains import CLEAN_UP
from stablehlo_passes.framework.simplification.simplifier import Simplifier
from stablehlo_passes.framework.target import Target


@dataclass(frozen=True)
class Simplify(Pass):
    """Inline calls, cancel and merge shape ops, and remove duplicates and dead code."""

    name = "simplify"
    gain = CLEAN_UP
    exact = True

    def may_gain(self, survey: Dataflow, target: Target) -> bool:
        return False

    def run(self, context: PassContext) -> None:
        simplifier = Simplifier(context.rewriter, reorder=True)
        for description, count in simplifier.run().items():
            context.rewritten(description, count=count)
        for op, reason in simplifier.near_misses.items():
            if not op.is_erased:
                context.declined(reason, op.source)
