"""Calls, branches, loops, and ops that map a region."""

from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Block, Op
from stablehlo_passes.ir.ops import While, called_function
from stablehlo_passes.ir.types import Array

_MAX_ITERATIONS = 1000


def taken_branch(op: Op, selector: Array) -> Block:
    """The region that an `if` or a `case` runs."""
    branches = op.regions
    index = int(not selector) if op.short_name == "if" else int(selector)
    return branches[index if 0 <= index < len(branches) else -1]


@implements("if", "case")
def _branch(evaluator: Evaluator, op: Op, selector: Array) -> list[Array]:
    return evaluator.run(taken_branch(op, selector), [])


@implements("while")
def _while(evaluator: Evaluator, op: While, *operands: Array) -> list[Array]:
    condition, body = op.regions
    carried = list(operands)
    for _ in range(_MAX_ITERATIONS + 1):
        if not evaluator.run(condition, carried)[0]:
            return carried
        carried = evaluator.run(body, carried)
    raise Declined(f"the loop runs over {_MAX_ITERATIONS:,} times")


@implements("func.call", "composite")
def _call(evaluator: Evaluator, op: Op, *operands: Array) -> list[Array]:
    return evaluator.call(op, called_function(op), operands)


@implements("map")
def _map(evaluator: Evaluator, op: Op, *operands: Array) -> list[Array]:
    return evaluator.map(op.regions[0], operands)
