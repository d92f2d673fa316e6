"""The terms of the values that are computed from a formula's x, and from its cotangent."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import numpy as np

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Labelled, Layout
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Broadcast, Compare, Reshape
from stablehlo_passes.ir.types import BOOL
from stablehlo_passes.recognition.formulas.clamps import Variance
from stablehlo_passes.recognition.formulas.formula import Formula, Guess
from stablehlo_passes.recognition.polynomials import Polynomial, Symbol
from stablehlo_passes.recognition.sources import TRACED_FLOATS, widens
from stablehlo_passes.recognition.terms import Rules, Terms, Traced, symbol_for

_NOT_FINITE = Polynomial.of(Symbol("an infinity or a NaN", frozenset()))


def tensors_in(term: Polynomial) -> set[Value]:
    """The tensors whose `symbol_for` occurs in the term."""
    return {s.meaning.value for s in term.symbols if isinstance(s.meaning, Labelled)}


class FormulaTerms(Terms):
    """An operand that is not traced must be a number, or have the axes of a parameter.

    Walls are traced like any other op, so that one can be named where it alone is in the way.
    """

    max_monomials = 40

    def __init__(
        self, guess: Guess, formula: Formula, rules: Rules, constants: ConstantValues
    ) -> None:
        super().__init__(rules, constants)
        self.variance = Variance(guess)
        self._guess, self._formula = guess, formula
        self._parameter_axes = {symbol.axes for symbol in formula.parameter_symbols}

    def evaluate(self, op: Op) -> Traced | None:
        if len(op.results) != 1 or not op.is_static:
            return None
        is_test = op.result.dtype == BOOL and isinstance(op, Compare | Broadcast | Reshape)
        if op.result.dtype not in TRACED_FLOATS and not is_test:
            return None
        if op.is_marker:
            return Traced(Labelled(op.result, self.layouts[op.operand]), self[op.operand])
        return super().evaluate(op)

    def result_of(self, op_name: str, argument: Polynomial) -> Polynomial | None:
        """The formula's symbol for a function of that argument, if it has one."""
        for symbol, application in self._formula.applications.items():
            if application.function.op_name == op_name and argument.equals(application.argument):
                return Polynomial.of(symbol)
        return None

    def reciprocal(self, x: Labelled, term: Polynomial) -> Polynomial | None:
        """Only of what the formula divides by too. Anything else might be zero, and cancel."""
        if root := self.result_of("sqrt", term):
            term = root * root
        cases = self.variance.cases(term)
        is_safe = all(case.factors <= self._divisors for case in cases)
        if_zero, otherwise = (case.reciprocal() for case in cases)
        return (
            self.variance.either(if_zero, otherwise) if is_safe and if_zero and otherwise else None
        )

    def normal_form(self, term: Polynomial) -> Polynomial:
        return self.variance.normal_form(term)

    def elementwise_layout(self, op: Op) -> Layout | None:
        layout = axes.merged([self.layouts[x] for x in op.operands if x in self])
        if layout is None or len(layout) != op.result.rank:
            return None
        # In `rsqrt(variance) * scale`, the scale may vary along a dimension that is only repeated
        # so far. Any name is right for such a dimension, and the one that it has in x is likely.
        guess = self._guess
        may_name_more = layout != guess.layout and op.result.shape == guess.input.shape
        if may_name_more and not all(self._operand(x, layout, op) for x in op.operands):
            return axes.merged([layout, guess.layout])
        return layout

    def elementwise(self, op: Op, layout: Layout) -> Polynomial | None:
        found = [self._operand(x, layout, op) for x in op.operands]
        is_like_x = layout == self._guess.layout and op.result.shape == self._guess.input.shape
        if op.short_name in ("add", "subtract") and is_like_x:
            found = self._with_other_cotangents(op, found)
        operands = [term for term in found if term is not None]
        if len(operands) < len(found):
            return None
        applied = self.result_of(op.short_name, operands[0]) if len(operands) == 1 else None
        return applied or self.apply(op, axes.elementwise_operands(op, layout), operands)

    def _with_other_cotangents(
        self, op: Op, terms: Sequence[Polynomial | None]
    ) -> list[Polynomial | None]:
        """Each other user of x adds a cotangent of its own, perhaps between the parts of dx."""
        dy = self._guess.dy.symbols
        own = [term if term and dy <= term.symbols else None for term in terms]
        if not any(term and self._formula.has_function_in(term) for term in own):
            return list(terms)
        return [
            term
            if is_own or (term and term.is_zero)
            else symbol_for(Labelled(x, self._guess.layout))
            for x, term, is_own in zip(op.operands, terms, own, strict=True)
        ]

    def _operand(self, value: Value, layout: Layout, user: Op) -> Polynomial | None:
        if value in self:
            return self[value]
        if (number := self.constants.splat(value)) is None:
            return self._parameter(value, layout if value.rank else ())
        if not math.isfinite(number):
            return _NOT_FINITE
        is_factor = user.short_name in ("multiply", "divide")
        return Polynomial.number(self._unrounded(number, value) if is_factor else number)

    def _parameter(self, value: Value, layout: Layout | None) -> Polynomial | None:
        """The symbol of the scalar or the small tensor that a value repeats."""

        def fits() -> bool:
            held = frozenset(axes.flatten(layout or ()))
            is_known = layout is not None and axes.size_of(held) == value.type.size
            return is_known and (not held or held in self._parameter_axes)

        while (op := value.producer) and op.is_static and layout is not None:
            is_copy = widens(op) or op.is_marker
            if not (is_copy or axes.moves_data_only(op)):
                break
            if op.wall and value.type.size > 1 and fits():
                break
            layout, value = layout if is_copy else axes.operand_layout(op, layout), op.operand
        return symbol_for(Labelled(value, layout)) if layout is not None and fits() else None

    def _unrounded(self, number: float, value: Value) -> float:
        """The count, or the fraction of one, that became `number` in the value's type."""
        if not number or number in self._counts:
            return number
        with np.errstate(over="ignore"):
            for count in self._counts:
                for exact in (count, 1 / count, 2 / count):
                    if float(np.asarray(exact, np.float64).astype(value.dtype)) == number:
                        return exact
        return number

    @cached_property
    def _counts(self) -> list[int]:
        """The numbers by which a mean, or one stage of it, divides."""
        sizes = [axis.size for axis in self._guess.over]
        stages = (some for n in range(len(sizes)) for some in combinations(sizes, n + 1))
        return sorted(set(map(math.prod, stages)), reverse=True)

    @cached_property
    def _divisors(self) -> set[object]:
        powers = (pair for monomial in self._formula.output.terms for pair in monomial)
        return {factor for factor, power in powers if power < 0}
