"""Derived gradients, evaluated on numbers, against JAX's."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stablehlo_passes.analysis.axes import Axis
from stablehlo_passes.recognition.functions import Application, exp, grouped, rsqrt, sqrt, tanh
from stablehlo_passes.recognition.gradients import gradient
from stablehlo_passes.recognition.polynomials import Polynomial, Sum, Symbol

pytestmark = pytest.mark.each_jax

ROWS, COLUMNS = AXES = Axis(3, "rows"), Axis(4, "columns")
X, DY = (Symbol(name, frozenset(AXES)) for name in ("x", "dy"))
W = Symbol("w", frozenset([COLUMNS]))
FUNCTIONS = {sqrt: jnp.sqrt, exp: jnp.exp, tanh: jnp.tanh, grouped: jnp.asarray}


def evaluate(term, arrays):
    """Every array has two dimensions, of size one where it does not vary."""

    def of(factor):
        if isinstance(factor, Sum):
            summand = evaluate(Polynomial([(factor.summand, 1.0)]), arrays)
            return summand.sum(tuple(map(AXES.index, factor.over)), keepdims=True)
        if isinstance(factor.meaning, Application):
            return FUNCTIONS[factor.meaning.function](evaluate(factor.meaning.argument, arrays))
        return arrays[factor]

    return sum(c * math.prod(of(f) ** n for f, n in m) for m, c in term.terms.items())


def norm(x, over):
    centered = x - x.mean(over)
    return centered * rsqrt((centered**2).mean(over) + 0.1)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w: norm(x, [ROWS]) * w + w,
        lambda x, w: norm(x, [COLUMNS]) * w,
        lambda x, w: norm(x * w, AXES),
        lambda x, w: exp(x * w) / exp(x * w).sum([COLUMNS]),
        lambda x, w: x / grouped(1 + exp(-x)) + w,
        lambda x, w: x * tanh(sqrt(x**2 + w**2)).sum([ROWS]) ** 2,
        lambda x, w: (x * x.sum([ROWS])).sum([COLUMNS]) * w,
    ],
    ids=["batch norm", "layer norm", "both axes", "softmax", "silu", "nested", "sum of sums"],
)
def test_against_automatic_differentiation(formula):
    y = formula(Polynomial.of(X), Polynomial.of(W))
    random = np.random.default_rng(0)
    x, w, dy = (random.standard_normal(shape) for shape in [(3, 4), (1, 4), (3, 4)])

    def both(x, w, dy):
        expected = jax.vjp(lambda x, w: evaluate(y, {X: x, W: w}), x, w)[1](dy)
        derived = (gradient(y, Polynomial.of(DY), symbol, AXES) for symbol in (X, W))
        return [evaluate(each, {X: x, W: w, DY: dy}) for each in derived], expected

    with jax.enable_x64():
        for actual, expected in zip(*jax.jit(both)(x, w, dy), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def test_an_axis_that_is_left_out_is_kept():
    x, w, dy = map(Polynomial.of, (X, W, DY))
    assert gradient(x * w, dy, W, [COLUMNS]).equals(x * dy)
    assert gradient(x * w, dy, W, AXES).equals((x * dy).sum([ROWS]))


def test_a_division_by_a_sum_of_monomials_is_refused():
    with pytest.raises(ValueError, match="only by a single product"):
        1 / (Polynomial.of(X) + 1)
