"""Inline calls, cancel and merge shape ops, and remove duplicates and dead code."""

from collections import Counter
from dataclasses import dataclass

from stablehlo_passes.ir import Block, Op, Rewriter
from stablehlo_passes.ir.chlo_composites import restore_chlo_ops
from stablehlo_passes.ir.ops import Function, Transpose
from stablehlo_passes.passes.base import Pass, PassContext
from stablehlo_passes.passes.simplify.duplicates import Duplicates
from stablehlo_passes.passes.simplify.inlining import inline_calls
from stablehlo_passes.passes.simplify.rules import RULES
from stablehlo_passes.passes.simplify.transposes import cancel_transposes

# Of two regions on either side of one transpose, a round moves only one.
_MAX_ROUNDS = 8


@dataclass(frozen=True)
class Simplify(Pass):
    """Inline calls, cancel and merge shape ops, and remove duplicates and dead code."""

    name = "simplify"
    exact = True

    def run(self, context: PassContext) -> None:
        for description, count in simplify(context.rewriter, reorder=True).items():
            context.rewritten(description, count=count)


def simplify(rewriter: Rewriter, reorder: bool = False) -> Counter[str]:
    """Gives the count of each kind of change. Recognizers call this before they match.

    With `reorder`, other ops change their order of axes where that cancels transposes.
    """
    if rewriter.module.is_simplified and not reorder:
        return Counter()
    counts = Counter({"inlined a call": inline_calls(rewriter)})
    counts["restored a CHLO op"] += restore_chlo_ops(rewriter)
    counts["removed an unused function"] += rewriter.erase_unused_functions()
    for function in rewriter.module.body.ops:
        if isinstance(function, Function):
            for body in function.regions:
                counts["removed dead code"] += rewriter.erase_if_dead(body.walk())
                transposes = _simplify_block(body, rewriter, counts)
                if reorder:
                    _reorder(body, transposes, rewriter, counts)
    rewriter.module.is_simplified = True
    return +counts


def _reorder(
    body: Block, transposes: list[Transpose], rewriter: Rewriter, counts: Counter[str]
) -> None:
    for _ in range(_MAX_ROUNDS):
        if not (moved := cancel_transposes(transposes, rewriter)):
            break
        counts["cancelled transposes across other ops"] += moved
        transposes = _simplify_block(body, rewriter, counts)


def _simplify_block(block: Block, rewriter: Rewriter, counts: Counter[str]) -> list[Transpose]:
    """Gives the transposes that are left, at any depth.

    One sweep is enough: a rule looks only at an op's producers, which are already simple.
    """
    transposes = []
    duplicates = Duplicates()
    pending = block.ops[::-1]
    while pending:
        op = pending.pop()
        if op.is_erased:
            continue
        for region in op.regions:
            transposes += _simplify_block(region, rewriter, counts)
        if description := _apply_a_rule(op, rewriter):
            counts[description] += 1
            pending += reversed(rewriter.created)
            rewriter.commit()
        elif earlier := duplicates.earlier_equal(op):
            counts["removed a duplicate"] += 1
            rewriter.replace(op, *earlier.results)
        elif isinstance(op, Transpose):
            transposes.append(op)
    return transposes


def _apply_a_rule(op: Op, rewriter: Rewriter) -> str | None:
    rules = RULES.get(type(op))
    if not rules or not op.is_static or op.is_annotated:
        return None
    rewriter.insert_before(op)
    for description, rule in rules:
        if (replacement := rule(op, rewriter)) is not None:
            rewriter.replace(op, replacement)
            return description
    return None
