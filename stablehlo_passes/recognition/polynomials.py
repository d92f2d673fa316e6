"""A normal form for tensor arithmetic, in which equal formulas are equal however they are spelled.

A polynomial is a sum of monomials: a number times factors with integer, possibly negative, powers.
A factor is an opaque `Symbol`, or a `Sum` over some axes. Sums are distributed over monomials,
shed the factors that don't depend on their axes, and merge when nested. Every step is an identity
of the real numbers, so two equal polynomials prove two computations equal up to rounding.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from stablehlo_passes.analysis.axes import Axis, size_of

_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Symbol:
    """A tensor that varies along `axes`. Two with equal meanings are the same tensor."""

    meaning: Hashable
    axes: frozenset[Axis]
    is_indicator: bool = False
    """Its elements are 0 or 1, so it equals its square."""


@dataclass(frozen=True)
class Sum:
    """Σ of the summand over some axes. It varies along the others, `axes`."""

    over: frozenset[Axis]
    summand: "Monomial"
    axes: frozenset[Axis]


Factor = Symbol | Sum
Monomial = frozenset[tuple[Factor, int]]


class Polynomial:
    """Has the arithmetic operators, with another polynomial or a number."""

    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        self.terms: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            earlier = self.terms.pop(monomial, 0.0)
            if not math.isclose(earlier, -coefficient, rel_tol=_TOLERANCE):
                self.terms[monomial] = earlier + coefficient

    @staticmethod
    def number(value: float) -> "Polynomial":
        return Polynomial([(frozenset(), value)])

    @staticmethod
    def of(*factors: Factor) -> "Polynomial":
        return Polynomial([(_product((factor, 1) for factor in factors), 1.0)])

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial([*self.terms.items(), *_polynomial(other).terms.items()])

    def __neg__(self) -> "Polynomial":
        return Polynomial((monomial, -c) for monomial, c in self.terms.items())

    def __sub__(self, other: "Polynomial | float") -> "Polynomial":
        return self + -other

    def __rsub__(self, other: float) -> "Polynomial":
        return -self + other

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        others = _polynomial(other).terms.items()
        return Polynomial(
            (_product([*left, *right]), a * b)
            for left, a in self.terms.items()
            for right, b in others
        )

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: "Polynomial | float") -> "Polynomial":
        return self * _polynomial(other) ** -1

    def __rtruediv__(self, other: float) -> "Polynomial":
        return self**-1 * other

    def __pow__(self, exponent: int) -> "Polynomial":
        base = self if exponent >= 0 else self.reciprocal()
        if base is None:
            raise ValueError("a polynomial can be divided only by a single product")
        return math.prod([base] * abs(exponent), start=Polynomial.number(1))

    def reciprocal(self) -> "Polynomial | None":
        """None unless this is one monomial without an indicator."""
        if len(self.terms) != 1:
            return None
        [(monomial, coefficient)] = self.terms.items()
        if any(isinstance(factor, Symbol) and factor.is_indicator for factor, _ in monomial):
            return None
        return Polynomial([(frozenset((f, -power) for f, power in monomial), 1 / coefficient)])

    def sum(self, axes: Iterable[Axis]) -> "Polynomial":
        over = frozenset(axes)
        return Polynomial(_sum(monomial, c, over) for monomial, c in self.terms.items())

    def mean(self, axes: Iterable[Axis]) -> "Polynomial":
        over = frozenset(axes)
        return self.sum(over) * (1 / size_of(over))

    def replaced(self, symbols: Mapping[Symbol, "Polynomial"]) -> "Polynomial":
        """With other polynomials in the place of these symbols, also inside sums."""

        def of_factor(factor: Factor) -> Polynomial:
            if isinstance(factor, Symbol):
                return symbols.get(factor) or Polynomial.of(factor)
            if symbols.keys().isdisjoint(_symbols(factor.summand)):
                return Polynomial.of(factor)
            return Polynomial([(factor.summand, 1.0)]).replaced(symbols).sum(factor.over)

        total = Polynomial()
        for monomial, coefficient in self.terms.items():
            powers = (of_factor(factor) ** power for factor, power in monomial)
            total += math.prod(powers, start=Polynomial.number(coefficient))
        return total

    def derivative(self, factor: Factor) -> "Polynomial":
        """With respect to one factor outside the sums, as if the others did not depend on it."""
        return Polynomial(
            (_product([*(monomial - {(f, power)}), *[(f, power - 1)] * (power != 1)]), c * power)
            for monomial, c in self.terms.items()
            for f, power in monomial
            if f == factor
        )

    def substituted(self, factor: Factor, replacement: "Polynomial") -> "Polynomial":
        """With `replacement` wherever `factor` multiplies a monomial once, outside any sum."""
        pair = (factor, 1)
        having = Polynomial((m - {pair}, c) for m, c in self.terms.items() if pair in m)
        others = Polynomial((m, c) for m, c in self.terms.items() if pair not in m)
        return others + having * replacement

    def ratio_to(self, other: "Polynomial") -> float | None:
        """The number `c` for which `self == other * c`, unless either is zero."""
        if not self.terms or self.terms.keys() != other.terms.keys():
            return None
        first, *rest = (c / other.terms[monomial] for monomial, c in self.terms.items())
        return first if all(math.isclose(first, r, rel_tol=_TOLERANCE) for r in rest) else None

    def equals(self, other: "Polynomial") -> bool:
        return (self - other).is_zero

    def has_factor(self, factor: Factor) -> bool:
        """Whether `factor` multiplies every monomial."""
        return bool(self.terms) and all((factor, 1) in monomial for monomial in self.terms)

    @property
    def is_zero(self) -> bool:
        return not self.terms

    @property
    def axes(self) -> frozenset[Axis]:
        return _axes_of(pair for monomial in self.terms for pair in monomial)

    @property
    def factors(self) -> set[Factor]:
        """The factors of the monomials, without looking inside sums."""
        return {factor for monomial in self.terms for factor, _ in monomial}

    @property
    def symbols(self) -> set[Symbol]:
        """Every symbol in the polynomial, also inside sums."""
        return {symbol for monomial in self.terms for symbol in _symbols(monomial)}


def _polynomial(x: Polynomial | float) -> Polynomial:
    return x if isinstance(x, Polynomial) else Polynomial.number(x)


def _product(powers: Iterable[tuple[Factor, int]]) -> Monomial:
    total: dict[Factor, int] = {}
    for factor, power in powers:
        is_indicator = isinstance(factor, Symbol) and factor.is_indicator
        total[factor] = 1 if is_indicator else total.get(factor, 0) + power
    return frozenset((factor, power) for factor, power in total.items() if power)


def _axes_of(powers: Iterable[tuple[Factor, int]]) -> frozenset[Axis]:
    return frozenset(axis for factor, _ in powers for axis in factor.axes)


def _sum(monomial: Monomial, coefficient: float, over: frozenset[Axis]) -> tuple[Monomial, float]:
    inside = {factor: power for factor, power in monomial if factor.axes & over}
    outside = [(factor, power) for factor, power in monomial if factor not in inside]
    axes = _axes_of(inside.items())
    coefficient *= size_of(over - axes)
    if inside:
        bound, summand = _merge_nested(inside, over & axes)
        outside.append((Sum(bound, summand, axes - over), 1))
    return _product(outside), coefficient


def _merge_nested(
    powers: Mapping[Factor, int], over: frozenset[Axis]
) -> tuple[frozenset[Axis], Monomial]:
    """Σ_a x·(Σ_b y) is Σ_ab x·y, if x does not depend on an axis that is also called b."""
    nested = [factor for factor, power in powers.items() if isinstance(factor, Sum) and power == 1]
    if len(nested) == 1 and not nested[0].over & (over | _axes_of(powers.items())):
        others = [(factor, power) for factor, power in powers.items() if factor is not nested[0]]
        return over | nested[0].over, _product([*others, *nested[0].summand])
    return over, frozenset(powers.items())


def _symbols(monomial: Monomial) -> Iterator[Symbol]:
    for factor, _ in monomial:
        if isinstance(factor, Symbol):
            yield factor
        else:
            yield from _symbols(factor.summand)
