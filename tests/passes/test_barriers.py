"""The passes that change no arithmetic, and only steer XLA with a barrier."""

import jax
import jax.numpy as jnp
import pytest

import stablehlo_passes as shp
from benchmarks import offline_gpu
from tests.support import in_float64, lower, normal, relative_error, run

SEPARATE, REVERSE = "separate-products", "reverse-transposed-filters"


def upsample(x, w, padding="SAME"):
    return jax.lax.conv_transpose(x, w, (2, 2), padding)


def projections(x, *weights):
    return jax.grad(lambda x, ws: sum(jnp.tanh(x @ w).sum() for w in ws), (0, 1))(x, weights)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("taps", [(2, 2), (3, 4)])
def test_a_transposed_convolution(taps, padding):
    x, w = normal((2, 5, 6, 3), "float32"), normal((*taps, 3, 4), "float32")
    once = shp.rewrite(lower(lambda x, w: upsample(x, w, padding), x, w), REVERSE)
    assert len(once.report.rewrites()) == 1
    expected = in_float64(lambda x, w: upsample(x, w, padding), x, w)
    assert relative_error(run(once.text, x, w)[0], expected) < 1e-6
    assert not shp.rewrite(once.text, REVERSE).report.entries


def test_a_gradient_has_the_form_already():
    gradient = jax.grad(lambda x, w: jax.lax.conv(x, w, (2, 2), "SAME").sum())
    x = normal((4, 4, 4, 4), "float32")
    assert not shp.rewrite(lower(gradient, x, x), REVERSE).report.entries


@pytest.mark.xla_gpu
def test_xla_takes_the_backward_kernel():
    text = lower(upsample, normal((64, 32, 32, 256)), normal((4, 4, 256, 128)))
    before, after = map(offline_gpu.compile_for_h100, (text, shp.rewrite(text, target="cuda").text))
    assert (set(before.calls), set(after.calls)) == (
        {"__cudnn$convForward"},
        {"__cudnn$convBackwardInput"},
    )


def test_products_of_one_operand():
    given = normal((12, 8), "float32"), *(normal((8, 6), "float32", seed) / 4 for seed in range(3))
    text, pipeline = lower(projections, *given), SEPARATE
    assert not shp.rewrite(text, target="cuda").report.rewrites(SEPARATE)
    once = shp.rewrite(text, pipeline)
    assert len(once.report.rewrites()) == 4
    expected = jax.tree.leaves(in_float64(projections, *given))
    assert max(map(relative_error, run(once.text, *given), expected)) < 1e-6
    assert not shp.rewrite(once.text, pipeline).report.entries


@pytest.mark.xla_gpu
def test_xla_concatenates_nothing():
    x, w = (jax.ShapeDtypeStruct((rows, 768), jnp.bfloat16) for rows in (8192, 768))
    text = lower(projections, x, w, w, w)
    before, after = map(offline_gpu.compile_for_h100, (text, shp.rewrite(text, SEPARATE).text))
    assert ("concatenate" in before.hlo, "concatenate" in after.hlo) == (True, False)
