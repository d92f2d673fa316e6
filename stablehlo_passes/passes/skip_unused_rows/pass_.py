"""Compute only the rows of a matmul, and of what feeds it, that something reads.

    f(x @ w)[rows]        ==  f(x[rows] @ w)
    pad(g, rows) @ w      ==  pad(g @ w, rows)
    x.T @ pad(g, rows)    ==  x[rows].T @ g

The rows are those of a slice, static or dynamic, or of a gather. They move back through every op
that treats each row by itself and has no other reader. A gradient's zero padding moves forward
through the ops that are linear in it. That goes first, since it frees the forward pass of its other
readers. At least a fifth of the rows must be unused.
"""

from dataclasses import dataclass

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.framework.passes import Gain, PassContext, option
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.ops import Dot
from stablehlo_passes.passes.skip_unused_rows.accesses import PUTTING, TAKING
from stablehlo_passes.passes.skip_unused_rows.narrowing import Narrowing
from stablehlo_passes.passes.skip_unused_rows.search import Search
from stablehlo_passes.passes.skip_unused_rows.survey import MOST_USED, may_skip_rows


@dataclass(frozen=True)
class SkipUnusedRows(Rule[Op]):
    """Compute only the rows of a matmul, and of what feeds it, that something reads."""

    name = "skip-unused-rows"
    gain = Gain("unused rows skipped in {count} place{s}")
    exact = False
    root = Op
    simplifies = True
    revisits = True

    max_rows: int = option(0, "only where at most this many rows are used; 0 is any", minimum=0)

    def is_candidate(self, op: Op) -> bool:
        return op.short_name in TAKING or op.short_name in PUTTING

    def may_gain(self, flow: Dataflow) -> bool:
        return may_skip_rows(flow)

    def roots(self, context: PassContext) -> list[Op]:
        ops = filter(self.is_candidate, super().roots(context))
        return sorted(ops, key=lambda op: op.short_name in TAKING)

    def rewrite(self, op: Op, context: PassContext) -> Rewrite | None:
        search = context.shared(Search, context)
        for access, selection in search.untried(op):
            size = selection.axis.size
            is_few = selection.count <= min(MOST_USED * size, self.max_rows or size)
            if is_few and (plan := search.plan(access, selection)):
                narrowing = Narrowing(context, selection)
                build = narrowing.before_takes if access.is_taking else narrowing.after_puts
                count = sum(isinstance(x, Dot) for x in plan)
                text = f"{count} matmul{'s' * (count > 1)} on {selection.count:,} of {size:,} rows"
                return Rewrite(text, dict(build(plan)))
        return None
