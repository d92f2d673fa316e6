"""Reasons about `maximum(variance, 0)`, with which libraries guard against rounding.

The clamp does nothing to a real number, but its gradient asks whether the variance is zero, and
halves itself if so. The answer is a symbol: 1 for a group whose values are all the same, and 0 for
any other. Where it is 1, x equals its mean, and so the halved part of the gradient vanishes.
"""

from collections.abc import Callable
from functools import cached_property

from stablehlo_passes.recognition.formulas.formula import Guess, only_symbol
from stablehlo_passes.recognition.polynomials import Monomial, Polynomial, Sum, Symbol


class Variance:
    """That of a guess's x, over its reduced axes."""

    def __init__(self, guess: Guess) -> None:
        self._guess = guess
        self.is_zero = Symbol("the variance is zero", frozenset(guess.kept), is_indicator=True)

    @cached_property
    def term(self) -> Polynomial:
        x, over = self._guess.x, self._guess.over
        return ((x - x.mean(over)) ** 2).mean(over)

    def compared(
        self, test: Callable[[int, int], bool], lhs: Polynomial, rhs: Polynomial
    ) -> Polynomial | None:
        """The outcome of a comparison, if each of its operands is zero or the variance."""
        if not all(each.is_zero or each.equals(self.term) for each in (lhs, rhs)):
            return None
        if_positive = test(int(not lhs.is_zero), int(not rhs.is_zero))
        return self.either(Polynomial.number(test(0, 0)), Polynomial.number(if_positive))

    def either(self, if_zero: Polynomial, otherwise: Polynomial) -> Polynomial:
        return otherwise + Polynomial.of(self.is_zero) * (if_zero - otherwise)

    def cases(self, term: Polynomial) -> tuple[Polynomial, Polynomial]:
        """The reverse of `either`."""
        if_zero, otherwise = (term.substituted(self.is_zero, Polynomial.number(n)) for n in (1, 0))
        return if_zero, otherwise

    def normal_form(self, term: Polynomial) -> Polynomial:
        """In the monomials that count only where the variance is zero, x is one number a group."""
        guess, pair = self._guess, (self.is_zero, 1)
        level = Polynomial((m, c) for m, c in term.terms.items() if pair in m and self._is_local(m))
        if level.is_zero:
            return term
        common_value = Polynomial.of(Symbol("the value of a group", frozenset(guess.kept)))
        return term - level + level.replaced({only_symbol(guess.x): common_value})

    def _is_local(self, monomial: Monomial) -> bool:
        """Whether it neither sums over other groups nor divides by what may then cancel."""
        x = only_symbol(self._guess.x)
        return all(
            (power > 0 or x not in Polynomial.of(factor).symbols)
            and (
                not isinstance(factor, Sum)
                or (factor.over.isdisjoint(self._guess.kept) and self._is_local(factor.summand))
            )
            for factor, power in monomial
        )
