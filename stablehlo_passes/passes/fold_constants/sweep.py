"""Evaluates ops in order, holding each array only until its last use."""

from stablehlo_passes.analysis.evaluation import Evaluator, can_evaluate, inputs_of
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Source, Value
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Broadcast, Constant, Iota
from stablehlo_passes.ir.types import Array
from stablehlo_passes.passes.base import PassContext
from stablehlo_passes.passes.fold_constants import literals
from stablehlo_passes.passes.fold_constants.literals import Known


class Sweep:
    def __init__(self, context: PassContext, evaluator: Evaluator, max_growth: int) -> None:
        self._context = context
        self._evaluator = evaluator
        self._max_growth = max_growth
        self._known: dict[Value, Known] = {}
        self._uses_left: dict[Value, int] = {}
        self._evaluated: list[Op] = []
        self._literals: dict[Value, Array] = {}
        self._near_misses: dict[Op, tuple[str, Source | None]] = {}

    def run(self, ops: list[Op]) -> None:
        """`ops` are in the order of a walk. Any op that is left out stays as it is."""
        absorbed: set[Op] = set()
        for op in ops:
            if op not in absorbed and self._visit(op):
                absorbed.update(op.nested_ops())
            for operand in op.operands:
                self._release(operand)
        for value in self._known:
            self._want(value, self._max_growth)
        for op in reversed(self._evaluated):
            if not op.is_erased:
                self._replace(op)

    def report_near_misses(self) -> None:
        for op, (reason, source) in self._near_misses.items():
            if not op.is_erased:
                self._context.declined(reason, source)

    def _visit(self, op: Op) -> bool:
        """Whether literals can take the op's place. If not, it wants them for its operands."""
        results = self._evaluate(op)
        if results is not None and all(
            x.literal(op, self._max_growth) is not None for x in results
        ):
            return True
        for operand in op.operands:
            # Only a value that meets real data is worth growing for.
            if operand in self._known:
                self._want(operand, self._max_growth if results is None else 0)
        return False

    def _evaluate(self, op: Op) -> list[Known] | None:
        """The results that are used."""
        if not op.results or not all(x in self._known for x in op.operands):
            return None
        if not can_evaluate(op) or op.is_annotated:
            return None
        values = inputs_of(op)
        if not all(value in self._known for value in values):
            return None
        inputs = {value: self._known[value] for value in values}
        try:
            arrays = self._evaluator.evaluate(op, {value: x.array for value, x in inputs.items()})
        except Declined as declined:
            self._near_misses[op] = (str(declined), op.source)
            return None
        self._evaluated.append(op)
        read = sum(self._evaluator.literals_read.values())
        for result, array in zip(op.results, arrays, strict=True):
            if uses := len(result.uses):
                self._known[result] = Known.result_of(op, array, list(inputs.values()), read)
                self._uses_left[result] = uses
        return [self._known[result] for result in op.results if result in self._known]

    def _release(self, value: Value) -> None:
        if value in self._known:
            self._uses_left[value] -= 1
            if not self._uses_left[value]:
                del self._known[value]

    def _want(self, value: Value, growth: int) -> None:
        op = value.producer
        if op is None or isinstance(op, Constant) or value in self._literals:
            return
        try:
            literal = self._known[value].literal(op, growth)
            if literal is not None:
                self._evaluator.budget.allocate(literal.shape if compact(literal).size > 1 else ())
                self._literals[value] = literal
            elif growth and not isinstance(op, Broadcast | Iota):
                raise Declined(
                    f"as a literal, {value.type} is far larger than what it is made from"
                )
        except Declined as declined:
            self._near_misses[op] = (str(declined), op.source)

    def _replace(self, op: Op) -> None:
        rewriter = self._context.rewriter
        wanted = [value for value in op.results if value in self._literals and value.is_used]
        if wanted:
            with self._context.attempt(op):
                self._context.rewritten(f"folded {op.short_name}", op.source)
                rewriter.replace_values(
                    {x: literals.write(rewriter, self._literals[x], x) for x in wanted}
                )
        # The rewriter keeps an unused call, but evaluating one has shown that it has no effects.
        if not op.is_erased and not any(result.is_used for result in op.results):
            rewriter.erase(op)
