"""The few values that a mask or a bias can take, and the parts of it that alone can hide a key.

Libraries join a causal mask with padding in many ways: `and`, a product, a `minimum`, a sum of
fills. All of them hide a key wherever the causal part is false, whatever the rest is. That is found
by assuming the part false, and evaluating the expression on every value that the rest can have.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stablehlo_passes.analysis.axes import Axes, Labelled, common
from stablehlo_passes.analysis.evaluation import Budget, Evaluator
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Compare
from stablehlo_passes.ir.types import BOOL, F64, Array
from stablehlo_passes.recognition.expressions import Expressions

_MAX_VALUES = 4
_MAX_WORK = 1 << 30


class Outcome(NamedTuple):
    """The distinct values that a tensor's elements can have."""

    values: Array
    is_certain: bool
    """False if they rest on a guess: that a number from outside is 0 or 1, as a mask's is."""
    is_assumed: bool = False
    """Whether they follow from an assumption about a node."""


@dataclass(frozen=True)
class Condition:
    """A key is hidden unless `tensor`, a node with two possible values, equals `value`."""

    tensor: Labelled
    value: Array
    is_certain: bool


class Outcomes:
    """Evaluates expressions on sets of values."""

    def __init__(
        self, expressions: Expressions, assumed: Mapping[Labelled, Array] | None = None
    ) -> None:
        self._expressions = expressions
        self._evaluator = Evaluator(Budget(_MAX_VALUES**3, _MAX_WORK))
        self._known = {
            node: Outcome(value.reshape(1), True, True) for node, value in (assumed or {}).items()
        }

    def of(self, x: Labelled) -> Outcome:
        node = self._expressions.node(x)
        if node not in self._known:
            self._known[node] = self._evaluate(node)
        return self._known[node]

    def conditions(
        self, x: Labelled, hides: Callable[[Array], bool], keys: Axes
    ) -> Iterator[Condition]:
        """The parts of `x` that alone hide a key. Only constant or per-query parts are tried."""
        expressions = self._expressions
        pending = [expressions.node(x)]
        seen = set(pending)
        while pending:
            node = pending.pop()
            operands = expressions.operands(node)
            is_constant = expressions.constants.is_from_constants(node.value)
            is_part = is_constant or not common(expressions.varying(node), keys)
            if is_part and (node.value.dtype == BOOL or not operands):
                yield from self._as_condition(node, x, hides)
            else:
                pending += [y for y in dict.fromkeys(operands) if y not in seen]
                seen.update(operands)

    def _as_condition(
        self, node: Labelled, whole: Labelled, hides: Callable[[Array], bool]
    ) -> Iterator[Condition]:
        own = self.of(node)
        if own.is_certain and len(own.values) == 2:
            for failing, passing in itertools.permutations(map(np.asarray, own.values)):
                outcome = Outcomes(self._expressions, {node: failing}).of(whole)
                if hides(outcome.values):
                    yield Condition(node, passing, outcome.is_certain)
                    return

    def _evaluate(self, node: Labelled) -> Outcome:
        op, dtype = node.value.producer, node.value.dtype
        anything = Outcome(np.array([0, 1]).astype(dtype), dtype == BOOL)
        operands = self._expressions.operands(node)
        if op is None or not operands:
            array = self._expressions.constants.array(node.value)
            return anything if array is None else _distinct(compact(array), True) or anything
        inputs = list(map(self.of, operands))
        is_certain, is_assumed = (
            all(x.is_certain for x in inputs),
            any(x.is_assumed for x in inputs),
        )
        if not is_certain and not is_assumed and dtype == BOOL:
            return anything
        values = self._apply(op, inputs)
        is_certain = is_certain or self._is_decided_by_one(op, operands, inputs)
        outcome = None if values is None else _distinct(values, is_certain)
        if outcome is None or (dtype == BOOL and len(outcome.values) == 2):
            return anything
        return outcome._replace(is_assumed=is_assumed)

    def _apply(self, op: Op, inputs: list[Outcome]) -> Array | None:
        """Applies the op to every combination of its inputs' values."""
        grid = np.meshgrid(*(x.values for x in inputs))
        try:
            return self._evaluator.apply(op, [x.ravel() for x in grid])
        except Declined:
            return None

    def _is_decided_by_one(self, op: Op, operands: list[Labelled], inputs: list[Outcome]) -> bool:
        """Whether a certain input settles the result, whatever the guessed ones really are."""
        if op.short_name in ("multiply", "and"):
            return any(x.is_certain and not x.values.astype(F64).any() for x in inputs)
        if op.short_name == "select" and inputs[0].is_certain and len(inputs[0].values) == 1:
            return inputs[1 if inputs[0].values[0] else 2].is_certain
        inner = operands[0].value.producer
        if isinstance(op, Compare) and op.direction in ("GT", "GE") and inputs[1].is_certain:
            # minimum(x, 0) > 0 is false for every x.
            is_minimum = inner is not None and inner.short_name == "minimum"
            bounds = map(self.of, self._expressions.operands(operands[0])) if is_minimum else ()
            tests = (self._apply(op, [bound, inputs[1]]) for bound in bounds if bound.is_certain)
            return any(test is not None and not test.any() for test in tests)
        return False


def _distinct(array: Array, is_certain: bool) -> Outcome | None:
    """None if there are too many. A literal mask may be large, so nothing is sorted."""
    rest, values = array.ravel(), list[Array]()
    while rest.size and len(values) < _MAX_VALUES:
        values.append(rest[0])
        rest = rest[1:][rest[1:] != rest[0]]
    return None if rest.size or not values else Outcome(np.array(values, array.dtype), is_certain)
