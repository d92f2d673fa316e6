"""Functions that are no polynomials. A polynomial holds the result of one as a symbol."""

from collections.abc import Callable
from dataclasses import dataclass

from stablehlo_passes.recognition.polynomials import Monomial, Polynomial, Symbol


@dataclass(frozen=True)
class Function:
    """An elementwise function of one tensor. Call it on a polynomial."""

    op_name: str
    """The StableHLO op that computes it."""
    slope: Callable[[Polynomial, Polynomial], Polynomial]
    """Its derivative, from its argument and its result."""

    def __call__(self, argument: Polynomial) -> Polynomial:
        meaning = Application(self, frozenset(argument.terms.items()))
        return Polynomial.of(Symbol(meaning, argument.axes))


@dataclass(frozen=True)
class Application:
    """The meaning of the symbol for a function's result."""

    function: Function
    monomials: frozenset[tuple[Monomial, float]]

    @property
    def argument(self) -> Polynomial:
        return Polynomial(self.monomials)


sqrt = Function("sqrt", lambda x, y: 0.5 / y)
exp = Function("exponential", lambda x, y: y)
tanh = Function("tanh", lambda x, y: 1 - y * y)
grouped = Function("", lambda x, y: Polynomial.number(1))
"""The identity. It makes one symbol of a sum of monomials, so that one can divide by that."""


def rsqrt(x: Polynomial) -> Polynomial:
    return 1 / sqrt(x)


def applications_in(term: Polynomial) -> dict[Symbol, Application]:
    """Those in the arguments of others too."""
    found: dict[Symbol, Application] = {}
    for symbol in term.symbols:
        if isinstance(symbol.meaning, Application):
            found |= {symbol: symbol.meaning} | applications_in(symbol.meaning.argument)
    return found
