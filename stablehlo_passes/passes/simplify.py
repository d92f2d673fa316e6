"""Inline calls, cancel and merge shape ops, and remove duplicates and dead code."""

from dataclasses import dataclass

from stablehlo_passes.framework.passes import Pass, PassContext
from stablehlo_passes.framework.simplification.simplifier import Simplifier


@dataclass(frozen=True)
class Simplify(Pass):
    """Inline calls, cancel and merge shape ops, and remove duplicates and dead code."""

    name = "simplify"
    is_clean_up = True
    exact = True

    def run(self, context: PassContext) -> None:
        simplifier = Simplifier(context.rewriter, reorder=True)
        for description, count in simplifier.run().items():
            context.rewritten(description, count=count)
        for op, reason in simplifier.near_misses.items():
            if not op.is_erased:
                context.declined(reason, op.source)
