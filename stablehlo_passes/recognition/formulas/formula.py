"""How a recognizer states what it looks for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, Layout, flatten, without
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.recognition.functions import Application, applications_in
from stablehlo_passes.recognition.polynomials import Polynomial, Symbol
from stablehlo_passes.recognition.sources import narrowest


@dataclass(frozen=True)
class Guess:
    """That `input` is the formula's x, and is reduced over `dims`. A subclass may add fields."""

    anchor: Op
    input: Value
    dims: tuple[int, ...]

    @cached_property
    def layout(self) -> Layout:
        """That of x: an axis for each dimension that is longer than one."""
        sizes = enumerate(self.input.shape)
        return tuple((Axis(size, dim),) if size != 1 else () for dim, size in sizes)

    @cached_property
    def tensor(self) -> Labelled:
        """x as it is before any convert that widens it."""
        return Labelled(narrowest(self.input), self.layout)

    @cached_property
    def axes(self) -> Axes:
        return flatten(self.layout)

    @cached_property
    def over(self) -> Axes:
        """The axes that are reduced."""
        return flatten(self.layout[dim] for dim in sorted(self.dims))

    @cached_property
    def kept(self) -> Axes:
        """The others."""
        return without(self.axes, self.over)

    @cached_property
    def x(self) -> Polynomial:
        return Polynomial.of(Symbol("x", frozenset(self.axes)))

    @cached_property
    def dy(self) -> Polynomial:
        """The cotangent of the formula's output."""
        return Polynomial.of(Symbol("dy", frozenset(self.axes)))


@dataclass(frozen=True)
class Parameter:
    """The meaning of a symbol that `parameter` made."""

    name: str
    axes: Axes
    is_optional: bool
    value: Value | None


def parameter(
    name: str, axes: Iterable[Axis], *, optional: bool = False, value: Value | None = None
) -> Polynomial:
    """An operand besides x, such as a scale. The module may have a number or a tensor there.

    An `optional` one is zero where the module lacks it. Unless its `value` is given, a parameter
    must multiply a part of the output, outside any sum or function.
    """
    axes = tuple(axes)
    return Polynomial.of(Symbol(Parameter(name, axes, optional, value), frozenset(axes)))


@dataclass(frozen=True)
class Formula:
    """An output with the shape of x. Its gradients are derived from it."""

    output: Polynomial
    parameters: Sequence[Polynomial] = ()
    """In the order in which the recognizer's `forward` takes them."""
    statistics: Mapping[str, Polynomial] = field(default_factory=dict)
    """Further results of `forward`, with the kept axes. `backward` takes them."""
    has_gradient: bool = True
    """If not, the formula is matched only where nothing differentiates it."""
    known: Mapping[Value, Polynomial] = field(default_factory=dict)
    """Values with the kept axes that are not computed from x, and the term to assume for each."""
    is_intermediate: Callable[[Polynomial], bool] = lambda term: False
    """Tells the terms besides the results of functions that a fused kernel would not store."""

    @cached_property
    def parameter_symbols(self) -> dict[Symbol, Parameter]:
        symbols = [only_symbol(each) for each in self.parameters]
        if not all(isinstance(symbol.meaning, Parameter) for symbol in symbols):
            raise TypeError("a formula's parameters must be made by `parameter`")
        return {s: s.meaning for s in symbols if isinstance(s.meaning, Parameter)}

    @cached_property
    def applications(self) -> dict[Symbol, Application]:
        return applications_in(self.output)

    def has_function_in(self, term: Polynomial) -> bool:
        """Whether the result of one of the formula's functions, such as its root, is in a term."""
        return not term.symbols.isdisjoint(self.applications)


def only_symbol(term: Polynomial) -> Symbol:
    [symbol] = term.symbols
    return symbol


def labelled_like(value: Value, axes: Axes) -> Labelled:
    """For a value that has just these axes, in order, and perhaps dimensions of size one."""
    remaining = iter(axes)
    return Labelled(value, tuple((next(remaining),) if n > 1 else () for n in value.shape))
