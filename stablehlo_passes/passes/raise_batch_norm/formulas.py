"""Batch norm's formulas as polynomials.

Libraries clamp the variance at zero, and the clamp's gradient tests for a tie. So each formula is
kept for two cases, in both of which such a test has a known answer: a channel whose values vary,
and one whose values are all the same.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import combinations

from stablehlo_passes.analysis.axes import Axis, Layout, flatten, size_of
from stablehlo_passes.ir import Value
from stablehlo_passes.recognition.polynomials import Polynomial, Symbol


@dataclass(frozen=True)
class Formula:
    varying: Polynomial
    flat: Polynomial

    @staticmethod
    def number(value: float) -> "Formula":
        return Formula(Polynomial.number(value), Polynomial.number(value))

    @staticmethod
    def symbol(meaning: Hashable, axes: Iterable[Axis]) -> "Formula":
        polynomial = Polynomial.of(Symbol(meaning, frozenset(axes)))
        return Formula(polynomial, polynomial)

    @staticmethod
    def by_case(function: Callable[..., Polynomial | None], *of: "Formula") -> "Formula | None":
        varying, flat = function(*(f.varying for f in of)), function(*(f.flat for f in of))
        return None if varying is None or flat is None else Formula(varying, flat)

    def __add__(self, other: "Formula") -> "Formula":
        return Formula(self.varying + other.varying, self.flat + other.flat)

    def __sub__(self, other: "Formula") -> "Formula":
        return Formula(self.varying - other.varying, self.flat - other.flat)

    def __mul__(self, other: "Formula | float") -> "Formula":
        other = other if isinstance(other, Formula) else Formula.number(other)
        return Formula(self.varying * other.varying, self.flat * other.flat)

    def sum(self, axes: Iterable[Axis]) -> "Formula":
        axes = tuple(axes)
        return Formula(self.varying.sum(axes), self.flat.sum(axes))

    def equals(self, other: "Formula") -> bool:
        return self.varying.equals(other.varying) and self.flat.equals(other.flat)

    def ratio_to(self, other: "Formula") -> float | None:
        ratio = self.varying.ratio_to(other.varying)
        return ratio if ratio is not None and self.equals(other * ratio) else None

    @property
    def operands(self) -> set[Value]:
        """The values that appear in it as opaque symbols."""
        return {s.meaning for s in self.varying.symbols if isinstance(s.meaning, Value)}

    def mentions(self, meaning: Hashable) -> bool:
        return any(symbol.meaning == meaning for symbol in self.varying.symbols)


class Formulas:
    """Those of one input and one choice of its feature axis."""

    def __init__(self, x: Value, feature_index: int) -> None:
        self.layout: Layout = tuple(
            (Axis(size, dim),) if size > 1 else () for dim, size in enumerate(x.shape)
        )
        self.axes = flatten(self.layout)
        [self.features] = self.layout[feature_index]
        self.batch = tuple(axis for axis in self.axes if axis is not self.features)
        self.samples = size_of(self.batch)

        flat_x = Formula.symbol("x", [self.features])
        self.x = Formula(Formula.symbol("x", self.axes).varying, flat_x.flat)
        self.mean = self._average(self.x)
        self.variance = self._average((self.x - self.mean) * (self.x - self.mean))
        self.dy = Formula.symbol("dy", self.axes)
        self.normalized = (self.x - self.mean) * self.stddev(-1)
        self.doffset = self.dy.sum(self.batch)
        self.dscale = (self.dy * self.normalized).sum(self.batch)
        correction = (self.doffset + self.normalized * self.dscale) * (1 / self.samples)
        self._unscaled_dx = (self.dy - correction) * self.stddev(-1)

    def stddev(self, power: int) -> Formula:
        factor = Symbol("stddev", frozenset([self.features]))
        polynomial = Polynomial([(frozenset([(factor, power)] if power else []), 1.0)])
        return Formula(polynomial, polynomial)

    def dx(self, scale: Formula) -> Formula:
        return self._unscaled_dx * scale

    def counts(self) -> set[int]:
        """The numbers by which a mean, or one stage of it, divides."""
        sizes = [axis.size for axis in self.batch]
        return {math.prod(some) for n in range(len(sizes)) for some in combinations(sizes, n + 1)}

    def _average(self, formula: Formula) -> Formula:
        return formula.sum(self.batch) * (1 / self.samples)
