"""The table that says what polynomial each op makes of its operands' polynomials.

It is open: a recognizer that understands more ops, or more cases of one, extends it.

    MY_RULES = RULES.extended()

    @MY_RULES.rule("fma")
    def _fma(at, a, b, c):
        return a * b + c
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from stablehlo_passes.analysis.axes import Axes, Labelled, flatten
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.ops import Reduce
from stablehlo_passes.recognition.polynomials import Polynomial
from stablehlo_passes.recognition.sources import is_rounding

if TYPE_CHECKING:
    from stablehlo_passes.recognition.terms import Terms

TermsT = TypeVar("TermsT", bound="Terms")

Rule = Callable[..., Polynomial | None]
"""Takes a `Site` and the term of each operand. Gives None for a case that it does not know."""


@dataclass(frozen=True)
class Site(Generic[TermsT]):
    """The op to which a rule is applied."""

    op: Op
    inputs: Sequence[Labelled]
    """Its operands, without the initial value of a reduction."""
    terms: TermsT
    """All that the trace knows so far."""

    def reduced_by(self, combiner: str, neutral: float) -> Axes | None:
        """The axes that the op reduces, if it does so with that combiner from that number."""
        op = self.op
        assert isinstance(op, Reduce)
        if op.combiner != combiner or self.terms.number(op.init) != neutral:
            return None
        return flatten(self.inputs[0].layout[dim] for dim in op.dims)


class Rules:
    """The rules for each op, by its `short_name`. The newest that knows a case decides it."""

    def __init__(self) -> None:
        self._rules: dict[str, tuple[Rule, ...]] = {}

    def extended(self) -> "Rules":
        """A copy, to add rules to."""
        copy = Rules()
        copy._rules = dict(self._rules)
        return copy

    def rule(self, *op_names: str) -> Callable[[Rule], Rule]:
        """A decorator that adds a rule."""

        def add(rule: Rule) -> Rule:
            for name in op_names:
                self._rules[name] = (rule, *self._rules.get(name, ()))
            return rule

        return add

    def apply(self, at: Site[Any], operands: Sequence[Polynomial]) -> Polynomial | None:
        terms = (rule(at, *operands) for rule in self._rules.get(at.op.short_name, ()))
        return next((term for term in terms if term is not None), None)


RULES = Rules()
"""Those that every recognizer has."""


@RULES.rule("add")
def _add(at: Site["Terms"], a: Polynomial, b: Polynomial) -> Polynomial:
    return a + b


@RULES.rule("subtract")
def _subtract(at: Site["Terms"], a: Polynomial, b: Polynomial) -> Polynomial:
    return a - b


@RULES.rule("multiply")
def _multiply(at: Site["Terms"], a: Polynomial, b: Polynomial) -> Polynomial:
    return a * b


@RULES.rule("divide")
def _divide(at: Site["Terms"], a: Polynomial, b: Polynomial) -> Polynomial | None:
    reciprocal = at.terms.reciprocal(at.inputs[1], b)
    return reciprocal and a * reciprocal


@RULES.rule("negate")
def _negate(at: Site["Terms"], a: Polynomial) -> Polynomial:
    return -a


@RULES.rule("chlo.square")
def _square(at: Site["Terms"], a: Polynomial) -> Polynomial:
    return a * a


@RULES.rule("convert")
def _rounding(at: Site["Terms"], a: Polynomial) -> Polynomial | None:
    return a if is_rounding(at.op) else None


@RULES.rule("reduce")
def _sum(at: Site["Terms"], a: Polynomial) -> Polynomial | None:
    over, op, layout = at.reduced_by("add", 0), at.op, at.inputs[0].layout
    if over is None or not isinstance(op, Reduce):
        return None
    repeats = math.prod(op.operand.shape[dim] for dim in op.dims if not layout[dim])
    return a.sum(over) * repeats
