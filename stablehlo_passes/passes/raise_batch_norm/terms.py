"""Reads a batch norm's operands out of a formula."""

from dataclasses import dataclass

from stablehlo_passes.ir import Value
from stablehlo_passes.passes.raise_batch_norm.formulas import Formula, Formulas
from stablehlo_passes.recognition.polynomials import Monomial, Symbol


@dataclass(frozen=True)
class Term:
    """A number, or a multiple of a value."""

    coefficient: float
    value: Value | None = None

    def formula(self, formulas: Formulas) -> Formula:
        """For a value that is a scalar, or has one element for each channel."""
        if self.value is None:
            return Formula.number(self.coefficient)
        axes = [formulas.features] if self.value.type.size > 1 else []
        return Formula.symbol(self.value, axes) * self.coefficient


@dataclass(frozen=True)
class Affine:
    scale: Term
    offset: Term
    mean: Term | None
    """None in training."""

    @property
    def has_weights(self) -> bool:
        return any(term.value and term.value.type.size > 1 for term in (self.scale, self.offset))


def affine_of(y: Formula, formulas: Formulas, is_training: bool) -> Affine | None:
    """The terms for which y is `(x - mean) / stddev * scale + offset`."""
    inv_stddev = formulas.stddev(-1)
    scale = _cofactor(y, formulas.x * inv_stddev)
    if scale is None:
        return None
    gain = inv_stddev * scale.formula(formulas)
    rest = y - (formulas.normalized * scale.formula(formulas) if is_training else formulas.x * gain)
    offset = _cofactor(rest, Formula.number(1)) or Term(0)
    rest -= offset.formula(formulas)
    mean = None if is_training else _cofactor(rest, gain * -1)
    if mean is not None:
        rest += mean.formula(formulas) * gain
    elif not is_training:
        return None
    return Affine(scale, offset, mean) if rest.equals(Formula.number(0)) else None


def addends(formula: Formula, formulas: Formulas, dy: Value) -> list[Term] | None:
    """The terms of a formula that is a plain sum of whole tensors."""
    terms, rest = [], formula
    for monomial, coefficient in formula.varying.terms.items():
        symbol = _lone_symbol(monomial)
        value = symbol and (dy if symbol.meaning == "dy" else symbol.meaning)
        if symbol is None or not isinstance(value, Value) or symbol.axes != set(formulas.axes):
            return None
        terms.append(Term(coefficient, value))
        rest -= Formula.symbol(symbol.meaning, symbol.axes) * coefficient
    return terms if rest.flat.is_zero else None


def _cofactor(formula: Formula, factor: Formula) -> Term | None:
    """A term whose product with `factor`, which is one monomial, is among those of `formula`."""
    [(wanted, divisor)] = factor.varying.terms.items()
    for monomial, coefficient in formula.varying.terms.items():
        if monomial == wanted:
            return Term(coefficient / divisor)
        symbol = _lone_symbol(monomial - wanted) if wanted <= monomial else None
        if symbol and isinstance(symbol.meaning, Value):
            return Term(coefficient / divisor, symbol.meaning)
    return None


def _lone_symbol(monomial: Monomial) -> Symbol | None:
    match list(monomial):
        case [(Symbol() as symbol, 1)]:
            return symbol
    return None
