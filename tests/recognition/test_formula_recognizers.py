"""Recognizers of other formulas than the built-in ones, written as a plugin's would be."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.extend import FormulaRecognizer, formulas
from stablehlo_passes.ir import TensorType
from tests.support import lower, normal, relative_error, run

pytestmark = pytest.mark.each_jax

X, DY = (normal((6, 16), "float32", seed) for seed in range(2))
CAP = 4.0


def training(function):
    def step(dy, *inputs):
        y, backward = jax.vjp(function, *inputs)
        return y, *backward(dy)

    return step


@dataclass(frozen=True)
class RaiseCap(FormulaRecognizer):
    name = "raise-cap"
    anchors = ("tanh",)

    def guesses(self, anchor, search):
        yield formulas.Guess(anchor, anchor.operand.producer.operand, ())

    def formula(self, guess):
        return formulas.Formula(CAP * formulas.tanh(guess.x / CAP))

    def forward(self, b, guess, x):
        return self.composite(
            b, "test.cap", [x], lambda x: [b.elementwise("multiply", bounded(b, x), CAP)]
        )

    def backward(self, b, guess, x, dy):
        def decomposition(x, dy):
            lost = b.elementwise("multiply", b.elementwise("power", bounded(b, x), 2), dy)
            return [b.elementwise("subtract", dy, lost)]

        return self.composite(b, "test.cap_grad", [x, dy], decomposition)


def bounded(b, x):
    return b.elementwise("tanh", b.elementwise("divide", x, CAP))


def test_a_formula_without_a_reduction(register):
    register(RaiseCap)
    raised = shp.rewrite(lower(training(lambda x: CAP * jnp.tanh(x / CAP)), DY, X), "raise-cap")
    assert len(raised.report.rewrites()) == 2
    t = np.tanh(X.astype(np.float64) / CAP)
    for actual, expected in zip(run(raised.text, DY, X), (CAP * t, DY * (1 - t * t)), strict=True):
        assert relative_error(actual, expected) < 1e-6


def test_a_recognizer_can_add_a_rule(register):
    class Extended(RaiseCap):
        name = "raise-cap-too"
        rules = FormulaRecognizer.rules.extended()

    @Extended.rules.rule("minimum")
    def minimum_with_itself(at, a, b):
        return a if a.equals(b) else None

    def capped(x):
        t = jnp.tanh(x / CAP)
        return CAP * jnp.minimum(t, t)

    register(RaiseCap)
    register(Extended)
    assert shp.rewrite(lower(capped, X), "raise-cap-too").report.rewrites()
    assert not shp.rewrite(lower(capped, X), "raise-cap").report.rewrites()


def test_results_of_a_wrong_type_are_the_recognizer_s_fault(register):
    class Faulty(RaiseCap):
        def forward(self, b, guess, x):
            return [b.convert(x, np.dtype("float16"))]

    register(Faulty)
    with pytest.raises(shp.Error, match=r"Faulty\.forward must give"):
        shp.rewrite(lower(lambda x: CAP * jnp.tanh(x / CAP), X), "raise-cap")


@dataclass(frozen=True)
class RaiseLayerNorm(FormulaRecognizer):
    """Emits calls that are never run."""

    name = "raise-layer-norm"
    anchors = ("rsqrt",)

    def guesses(self, anchor, search):
        for total in formulas.reductions_before(anchor.operand):
            yield formulas.Guess(anchor, total.operand, total.dims)

    def formula(self, guess):
        scale, offset = (formulas.parameter(name, guess.over) for name in ("scale", "offset"))
        mean = guess.x.mean(guess.over)
        inverse = formulas.rsqrt(((guess.x - mean) ** 2).mean(guess.over) + 0.25)
        y = (guess.x - mean) * inverse * scale + offset
        return formulas.Formula(y, [scale, offset], statistics={"mean": mean})

    def forward(self, b, guess, x, scale, offset):
        mean = TensorType(x.shape[:1], scale.dtype)
        return call(b, "forward", [x, scale, offset], [x.type, mean])

    def backward(self, b, guess, x, scale, offset, mean, dy):
        return call(b, "backward", [x, scale, mean, dy], [x.type, scale.type, offset.type])


def call(b, target, operands, types):
    return b.create("stablehlo.custom_call", operands, types, {"call_target_name": target}).results


def test_layer_norm_with_a_clamped_variance(register):
    layer = pytest.importorskip("flax.linen").LayerNorm(0.25)
    variables = {"params": {"scale": X[0], "bias": X[1]}}
    text = lower(training(layer.apply), DY, variables, X)
    assert "stablehlo.maximum" in text
    register(RaiseLayerNorm)
    body = shp.rewrite(text, "raise-layer-norm").text
    assert body.count("stablehlo.") == body.count("stablehlo.custom_call") == 2
