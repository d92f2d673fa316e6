"""Tensors that multiply the scores or the probabilities, and that are computed from neither."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stablehlo_passes.analysis.axes import Axis, Labelled
from stablehlo_passes.recognition.polynomials import Monomial, Polynomial, Sum, Symbol


@dataclass(frozen=True)
class Given:
    """The meaning of a symbol for such a tensor."""

    tensor: Labelled
    keeps: bool | None
    """For booleans: the symbol is one where the tensor has this value, and zero elsewhere."""
    number: int = field(compare=False)
    """Orders the factors of a product, so that the output is the same in every run."""


UNLESS_EMPTY = Symbol("the row has a logit above -inf", frozenset(), is_indicator=True)
"""The factor by which a safe softmax zeroes the rows that would be NaN."""


@dataclass(frozen=True)
class Factors:
    """A product of powers of given tensors."""

    powers: tuple[tuple[Symbol, int], ...] = ()

    @staticmethod
    def inside(term: Polynomial) -> "Factors":
        """The factors of the term's first monomial, also under sums: a guess at its scale."""
        return Factors._of(_powers(next(iter(term.terms), frozenset())))

    @staticmethod
    def making_up(term: Polynomial) -> "tuple[float, Factors] | None":
        """The number and the factors whose product is the term, if there are such."""
        factors = Factors.inside(term)
        ratio = term.ratio_to(factors.term)
        return None if ratio is None else (ratio, factors)

    @staticmethod
    def _of(powers: Iterable[tuple[Symbol, int]]) -> "Factors":
        total: Counter[Symbol] = Counter()
        for symbol, power in powers:
            total[symbol] += power
        ordered = sorted(total, key=lambda symbol: getattr(symbol.meaning, "number", -1))
        pairs = ((s, min(total[s], 1) if s.is_indicator else total[s]) for s in ordered)
        return Factors(tuple(pair for pair in pairs if pair[1]))

    def __bool__(self) -> bool:
        return bool(self.powers)

    def __mul__(self, other: "Factors") -> "Factors":
        return Factors._of(self.powers + other.powers)

    def __truediv__(self, other: "Factors") -> "Factors":
        return Factors._of([*self.powers, *((s, -power) for s, power in other.powers)])

    def where(self, test: Callable[[Symbol], object]) -> "Factors":
        return Factors(tuple(pair for pair in self.powers if test(pair[0])))

    def along(self, axes: Iterable[Axis]) -> "Factors":
        """The factors that vary along one of the axes."""
        wanted = set(axes)
        return self.where(lambda symbol: symbol.axes & wanted)

    @property
    def indicators(self) -> "Factors":
        return self.where(lambda symbol: symbol.is_indicator)

    @property
    def term(self) -> Polynomial:
        return Polynomial([(frozenset(self.powers), 1.0)])

    @property
    def axes(self) -> frozenset[Axis]:
        return self.term.axes

    @property
    def tensors(self) -> list[tuple[Given, int]]:
        """Each given tensor among the factors, with its power."""
        return [(s.meaning, power) for s, power in self.powers if isinstance(s.meaning, Given)]


def _powers(monomial: Monomial, outer: int = 1) -> Iterable[tuple[Symbol, int]]:
    for factor, power in monomial:
        if isinstance(factor, Sum):
            # A sum in the denominator is the softmax's, and the masks in it are no factors.
            yield from _powers(factor.summand, outer * power) if power > 0 else ()
        elif isinstance(factor.meaning, Given) or factor is UNLESS_EMPTY:
            yield factor, outer * power
