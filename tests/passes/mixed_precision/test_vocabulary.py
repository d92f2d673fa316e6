"""Logits that share a large offset, as a trained language model's do."""

import jax
import numpy as np
import pytest

from tests.passes.mixed_precision.support import Mixed, batch, matrix
from tests.support import relative_error

pytestmark = pytest.mark.each_jax


def arguments(words):
    """One channel is huge in every token, and nearly the same in every word."""
    x, w = batch(), matrix(1, columns=words)
    x[:, 0] += 200
    w[0] = -0.5 + w[0] / 100
    return x, w


def logits(x, w, transposed=False):
    hidden = x[np.arange(64)]
    return (w.T @ hidden.T).T if transposed else hidden @ w


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("words", [4096, 4099])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_the_differences_between_returned_logits_survive(words, transposed, dtype):
    x, w = arguments(words)
    mixed = Mixed(lambda x, w: logits(x, w, transposed), x, w, options=f"dtype={dtype}")
    assert mixed.products == [f"{dtype}>{dtype if words % 8 else 'f32'}"]
    actual, expected = np.asarray(mixed.run(), np.float64), x.astype(np.float64) @ w
    assert relative_error(actual, expected) < 3e-3
    # Rounding the weights as they are would give 0.15.
    assert relative_error(actual - actual[:, :1], expected - expected[:, :1]) < 1e-2
    mixed.fast.check(x, w)


def test_a_loss_and_its_gradient():
    def loss(w, x):
        return -jax.nn.log_softmax(logits(x, w))[:, :64].diagonal().mean()

    x, w = arguments(4096)
    mixed = Mixed(jax.value_and_grad(loss), w, x)
    assert mixed.products == ["bf16>bf16", "bf16>f32"]
    mixed.assert_close()


@pytest.mark.parametrize("words", [4096, 4099])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -1e9])
def test_an_odd_word_spoils_no_other(odd, words):
    x, w = batch(), matrix(1, columns=words)
    w[:, 0] = odd
    assert relative_error(Mixed(logits, x, w).run()[:, 1:], x @ w[:, 1:]) < 1e-2


def test_a_sparse_product_of_positive_numbers_keeps_its_zeros():
    x, w = abs(batch()) * (batch(1) > 1.5), abs(matrix(1, columns=4099))
    w *= np.random.default_rng(0).random(w.shape) < 0.7
    assert np.allclose(Mixed(logits, x, w).run(), x @ w, rtol=2e-2, atol=0)


def test_a_loop_does_not_centre_the_weights_again_and_again():
    def decode(x, w):
        return jax.lax.map(lambda scale: logits(scale * x, w.T), np.float32([1, 2]))

    x, w = arguments(4096)
    mixed = Mixed(decode, x, w.T)
    [loop] = mixed.ops("while")
    assert "subtract" not in [op.short_name for op in loop.nested_ops()]
    mixed.assert_close()
