"""`chlo.scan`, which is how JAX spells `cumsum` and its relatives for a GPU."""

import numpy as np

from stablehlo_passes.analysis.evaluation import numbers
from stablehlo_passes.analysis.evaluation.arrays import compact_together, converted, view
from stablehlo_passes.analysis.evaluation.budget import Budget
from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.types import BOOL, Array


@implements("chlo.scan")
def _scan(evaluator: Evaluator, op: Op, *operands: Array) -> list[Array]:
    """The operands are the inputs and then the carries; the results, the outputs and carries."""
    axis, [body] = op.attribute("dimension"), op.regions
    input_count, carry_count = op.attribute("operandSegmentSizes")
    step = -1 if op.attribute("is_reverse", False) else 1
    inputs = [np.moveaxis(x, axis, 0)[::step] for x in operands[:input_count]]
    carries = list(operands[input_count:])
    if not inputs or not len(inputs[0]):
        raise Declined("a scan over no elements is not evaluated")

    if _is_running_sum(op):
        outputs = [_running_sum(evaluator.budget, inputs[0], carries[0])]
        carries = [view(outputs[0], [-1])]
    else:
        output_count = len(op.results) - carry_count
        for result in op.results[:output_count]:
            evaluator.budget.allocate(result.shape)
        rows = []
        for index in range(len(inputs[0])):
            returned = evaluator.run(body, [view(x, [index]) for x in inputs] + carries)
            rows.append(returned[:output_count])
            carries = returned[output_count:]
        outputs = list(map(np.stack, zip(*rows, strict=True)))
    return [np.moveaxis(x[::step], 0, axis) for x in outputs] + carries


def _is_running_sum(op: Op) -> bool:
    [body] = op.regions
    total = body.ops[0]
    return (
        bool(op.attribute("is_associative", False))
        and op.attribute("operandSegmentSizes") == (1, 1)
        and total.short_name == "add"
        and total.result.dtype != BOOL
        and set(total.operands) == set(body.arguments)
        and body.returned == [total.result] * 2
    )


def _running_sum(budget: Budget, x: Array, start: Array) -> Array:
    """In a wide type: from first to last, a narrow sum would stall where a GPU's tree does not."""
    wide = numbers.precise_type(x.dtype)
    terms, start = compact_together([x, np.broadcast_to(start, x.shape)], keep=[0])
    budget.allocate(terms.shape, cost=4)
    sums = np.cumsum(converted(budget, terms, wide), axis=0) + converted(budget, start, wide)
    return numbers.convert(sums, x.dtype)
