"""Finds what a formula's parameters must be, for a term to equal the formula."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from stablehlo_passes.analysis.axes import Labelled, Layout
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.ir.types import DType
from stablehlo_passes.recognition.formulas.formula import Formula, labelled_like
from stablehlo_passes.recognition.polynomials import Monomial, Polynomial, Symbol
from stablehlo_passes.recognition.terms import symbol_for


@dataclass(frozen=True)
class Multiple:
    """A number, or a number times a tensor of the module."""

    coefficient: float
    tensor: Labelled | None = None

    @property
    def term(self) -> Polynomial:
        return (symbol_for(self.tensor) if self.tensor else Polynomial.number(1)) * self.coefficient

    def build(self, b: LabelledBuilder, layout: Layout, dtype: DType) -> Labelled:
        if (x := self.tensor) is None:
            return Labelled(b.plain.full(b.tensor_type(layout, dtype), self.coefficient), layout)
        if x.value.dtype.itemsize < dtype.itemsize:
            x = b.convert(x, dtype)
        if not math.isclose(self.coefficient, 1):
            x = Labelled(b.plain.elementwise("multiply", x.value, self.coefficient), x.layout)
        return Labelled(b.arrange(b.convert(x, dtype), layout), layout)


Bindings = Mapping[Symbol, Multiple]


def bind(formula: Formula, term: Polynomial) -> Bindings | None:
    """Reads each parameter off one monomial, and then checks the whole. In the formula's order."""
    if not formula.has_function_in(term) and formula.applications:
        return None
    parameters, bound, wanted = formula.parameter_symbols, {}, formula.output
    for symbol, parameter in parameters.items():
        if parameter.value is not None:
            bound[symbol] = Multiple(1, labelled_like(parameter.value, parameter.axes))
            continue
        found = _read_off(symbol, wanted.derivative(symbol), term, parameters.keys() - bound.keys())
        if found is None and not parameter.is_optional:
            return None
        bound[symbol] = found or Multiple(0)
        wanted = wanted.replaced({symbol: bound[symbol].term})
    return bound if term.equals(wanted) else None


def with_bindings(term: Polynomial, bindings: Bindings) -> Polynomial:
    return term.replaced({symbol: multiple.term for symbol, multiple in bindings.items()})


def lone_symbol(monomial: Monomial) -> Symbol | None:
    match list(monomial):
        case [(Symbol() as symbol, 1)]:
            return symbol
    return None


def _read_off(
    parameter: Symbol, multiplied: Polynomial, term: Polynomial, unbound: set[Symbol]
) -> Multiple | None:
    """Reads the parameter off `term`, at a monomial that it multiplies in the formula."""
    usable = (
        (monomial, coefficient)
        for monomial, coefficient in multiplied.terms.items()
        if unbound.isdisjoint(Polynomial([(monomial, 1.0)]).symbols)
    )
    if (first := next(usable, None)) is None:
        return None
    wanted, divisor = first
    for monomial, coefficient in term.terms.items():
        if monomial == wanted:
            return Multiple(coefficient / divisor)
        symbol = lone_symbol(monomial - wanted) if wanted <= monomial else None
        if symbol and isinstance(symbol.meaning, Labelled) and symbol.axes <= parameter.axes:
            return Multiple(coefficient / divisor, symbol.meaning)
    return None
