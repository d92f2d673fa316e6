"""Relates the exponentials of a trace to each other, since libraries compute the softmax twice.

`exp(x - logsumexp(x))`, for one, has a second exponential that is the first divided by its sum.
"""

from stablehlo_passes.recognition.polynomials import Polynomial, Symbol


class Exponentials:
    """The symbols that stand for an exponential or a logarithm, with their arguments."""

    def __init__(self) -> None:
        self._exponentials: dict[Symbol, Polynomial] = {}
        self._logarithms: dict[Symbol, Polynomial] = {}

    def note(self, op_name: str, argument: Polynomial, result: Symbol) -> None:
        if op_name == "exponential":
            self._exponentials[result] = argument
        elif op_name == "log":
            self._logarithms[result] = argument

    def exponent_of(self, term: Polynomial) -> Polynomial | None:
        pairs = self._exponentials.items()
        return next((x for result, x in pairs if term.equals(Polynomial.of(result))), None)

    def is_sum_of_one(self, term: Polynomial) -> bool:
        """Whether the term sums an exponential, and so is never negative."""
        sums = (Polynomial.of(e).sum(e.axes - term.axes) for e in self._exponentials)
        return any(map(term.equals, sums))

    def as_quotient(self, exponent: Polynomial) -> tuple[Polynomial, Polynomial] | None:
        """exp(x - log(y)) is exp(x) / y. Gives that, and x."""
        for logarithm, y in self._logarithms.items():
            for exponential, x in self._exponentials.items():
                if (reciprocal := y.reciprocal()) and exponent.equals(x - Polynomial.of(logarithm)):
                    return Polynomial.of(exponential) * reciprocal, x
        return None

    def as_shifted(self, exponent: Polynomial) -> Polynomial | None:
        """exp(x + y) is exp(x) * exp(y). That helps where y has fewer axes, and so leaves a sum."""
        for exponential, x in self._exponentials.items():
            if (y := exponent - x).axes < x.axes:
                factor = Symbol(("exp", frozenset(y.terms.items())), y.axes)
                return Polynomial.of(exponential, factor)
        return None
