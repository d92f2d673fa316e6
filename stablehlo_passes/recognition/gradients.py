"""Reverse-mode differentiation of polynomials, so that no recognizer writes out a gradient."""

from collections.abc import Iterable

from stablehlo_passes.analysis.axes import Axis
from stablehlo_passes.recognition.functions import Application
from stablehlo_passes.recognition.polynomials import Factor, Polynomial, Sum, Symbol


def gradient(y: Polynomial, dy: Polynomial, x: Symbol, axes: Iterable[Axis]) -> Polynomial:
    """The cotangent of `x`, if that of `y` is `dy`.

    `axes` are those of y. One that no sum in y runs over may be left out: the result then keeps it,
    with a gradient for each of its indices, as under `vmap`.
    """
    axes, total = frozenset(axes), Polynomial()
    for factor in y.factors:
        if not _depends_on(factor, x):
            continue
        # The gradient of a broadcast is a sum.
        cotangent = (dy * y.derivative(factor)).sum(axes - factor.axes)
        own_axes = axes & factor.axes
        if factor == x:
            total += cotangent
        elif isinstance(factor, Sum):
            total += gradient(_inside(factor), cotangent, x, own_axes | factor.over)
        else:
            assert isinstance(factor.meaning, Application)
            slope = factor.meaning.function.slope(_inside(factor), Polynomial.of(factor))
            total += gradient(_inside(factor), cotangent * slope, x, own_axes)
    return total


def _depends_on(factor: Factor, x: Symbol) -> bool:
    return factor == x or any(_depends_on(inner, x) for inner in _inside(factor).factors)


def _inside(factor: Factor) -> Polynomial:
    """A sum's summand, or a function's argument. Zero for any other symbol."""
    if isinstance(factor, Sum):
        return Polynomial([(factor.summand, 1.0)])
    return factor.meaning.argument if isinstance(factor.meaning, Application) else Polynomial()
