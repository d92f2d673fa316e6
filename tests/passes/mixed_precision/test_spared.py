"""The products that stay in f32, each with its reason."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from tests.passes.mixed_precision.support import PASS, Mixed, batch, matrix
from tests.support import in_float64, relative_error

pytestmark = pytest.mark.each_jax

LOWEST = np.finfo(np.float32).min
ORDER = np.random.default_rng(0).permutation(128)


def converges(x, w):
    def is_far(state):
        return jnp.abs(state[1] - state[0]).max() > 1e-5

    return jax.lax.while_loop(is_far, lambda s: (s[1], x + 0.1 * s[1] @ w), (0 * x, x))[1]


def conjugate_gradients(x, w):
    return jax.scipy.sparse.linalg.cg(lambda y: 10 * y + y @ (w + w.T), x)[0]


def distances(x, w):
    squares = jnp.sum(x * x, -1)
    return jnp.sqrt(squares + squares[:, None] - 2 * x @ x.T + 1e-3)


def gram(x, w):
    return (x @ w) @ x.T + 200 * jnp.eye(len(x))


SPARED = {
    "highest": (lambda x, w: jnp.dot(x, w, precision="highest"), "the precision highest"),
    "high": (lambda x, w: jnp.dot(x, w, precision="high"), "the precision high"),
    "algorithm": (lambda x, w: jnp.dot(x, w, precision="F32_F32_F32"), "asks for an algorithm"),
    "small": (lambda x, w: x[:16, :16] @ w[:16, :16], "too small"),
    "outer": (lambda x, w: x.reshape(-1, 1) @ w[:1], "an outer product"),
    "coordinates": (lambda x, w: x.reshape(-1, 4) @ w[:4], "sums only 4 terms"),
    "one-hot": (lambda x, w: jax.nn.one_hot(ORDER, 128, dtype=w.dtype) @ w, "one-hot"),
    "positions": (lambda x, w: x @ (jnp.arange(128 * 128).reshape(128, 128) + 1.0), "integers"),
    "argmax": (lambda x, w: jnp.argmax(x @ w, -1), "an index"),
    "top_k": (lambda x, w: jax.lax.top_k(jax.nn.softmax(x @ w), 2)[1], "an index"),
    "argsort": (lambda x, w: jnp.argsort(x @ w), "an index"),
    "bins": (lambda x, w: (100 * (x @ w)).astype(int), "an index"),
    "threshold": (lambda x, w: w[(x @ w > 0).sum(-1)], "an index"),
    "threshold from top_k": (lambda x, w: x @ w >= jax.lax.top_k(x @ w, 2)[0][:, 1:], "a ranking"),
    "the largest": (lambda x, w: x @ w == (x @ w).max(-1, keepdims=True), "for equality"),
    "Fourier features": (lambda x, w: jnp.cos(60 * (x @ w)), "an angle"),
    "equality": (lambda x, w: x @ w == x, "a comparison for equality"),
    "cholesky": (lambda x, w: jnp.linalg.cholesky(gram(x, w)), "a factorization"),
    "solve": (lambda x, w: jnp.linalg.solve(gram(x, w), x), "a solve"),
    "a solution": (lambda x, w: x @ jnp.linalg.solve(w, x.T), "comes from a solve"),
    "eigenvalues": (lambda x, w: jnp.linalg.eigvalsh(gram(x, w)), "a factorization"),
    "convergence": (converges, "the condition of a loop"),
    "conjugate gradients": (conjugate_gradients, "the condition of a loop|the precision highest"),
    "distances": (distances, "a root"),
    "fill": (lambda x, w: jnp.where(x > 2, LOWEST, x) @ (w * 1e-3), "overflows bf16"),
}


@pytest.mark.parametrize("name", SPARED)
def test_what_is_spared(name):
    function, reason = SPARED[name]
    mixed = Mixed(function, batch(), matrix(1))
    assert set(mixed.products) == {"f32>f32"}
    assert len(mixed.reasons) == len(mixed.products)
    assert all(re.search(reason, each) for each in mixed.reasons)
    assert np.array_equal(mixed.run(), jax.jit(function)(batch(), matrix(1)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: jnp.where(x @ w == 0, 1, x),
        lambda x, w: jnp.nan_to_num(x @ w) @ w,
        lambda x, w: jax.grad(lambda x: jnp.maximum(x @ w, -10).sum())(x),
        lambda x, w: jnp.pad(x[:, 1:], ((0, 0), (1, 0))) @ w,
        lambda x, w: jax.nn.one_hot(ORDER[:64], 64, dtype=x.dtype) @ (x @ w),
    ],
    ids=["zero", "not finite", "a maximum's gradient", "padded", "one-hot on an activation"],
)
def test_what_only_looks_so(function):
    mixed = Mixed(function, batch(), matrix(1))
    assert not mixed.reasons
    mixed.assert_close()


def test_only_the_product_nearest_to_an_index_is_spared():
    mixed = Mixed(lambda x, w: jnp.argmax(jnp.tanh(x @ w) @ w, -1), batch(), matrix(1))
    assert mixed.products == ["bf16>f32", "f32>f32"]


def test_nothing_between_products_that_opt_out_is_rounded():
    def model(x, w):
        x = x @ w
        with jax.default_matmul_precision("highest"):
            y = x + jnp.tanh(x @ w) @ w
        return x, y, y @ w

    x, y, _ = Mixed(model, batch(), matrix(1)).run()
    x, w = np.asarray(x, np.float64), matrix(1)
    assert relative_error(y, x + np.tanh(x @ w) @ w) < 1e-6


def test_f64_and_integers_are_untouched():
    with jax.enable_x64(True):
        for dtype in (np.float64, np.int32):
            mixed = Mixed(jnp.matmul, batch().astype(dtype), matrix(1).astype(dtype))
            assert not mixed.report.entries


def test_dropout_drops_the_same_elements():
    def model(x, w, key):
        return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x @ w, 0)

    arguments = batch(), matrix(1), jax.random.key(0)
    assert np.array_equal(Mixed(model, *arguments).run() == 0, model(*arguments) == 0)


@pytest.mark.parametrize("fill", [LOWEST, -1e9])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_row_that_is_masked_whole_stays_finite(fill, dtype):
    def attend(q, k, visible):
        return jax.nn.softmax(q @ k.T / 8 + jnp.where(visible, 0, fill)) @ k

    visible = np.arange(64)[:, None] > np.arange(64)
    mixed = Mixed(attend, batch(), batch(1), visible, options=f"dtype={dtype}")
    assert relative_error(mixed.run(), attend(batch(), batch(1), visible)) < 1e-2


def test_f16_for_inference_on_an_old_gpu():
    def model(x, w):
        return jax.nn.relu(x @ w) @ w

    assert "dtype=f16" in Mixed(model, batch(), matrix(1), target="cuda:sm_75").reasons[0]
    mixed = Mixed(model, batch(), matrix(1), options="dtype=f16", target="cuda:sm_75")
    assert mixed.products == ["f16>f16", "f16>f32"]
    assert relative_error(mixed.run(), in_float64(model, batch(), matrix(1))) < 1e-3


@pytest.mark.parametrize("debug_info", [False, True])
@pytest.mark.parametrize("argnum", [0, 1])
@pytest.mark.parametrize("scans", [False, True])
def test_f16_declines_a_gradient(argnum, debug_info, scans):
    def loss(x, w):
        if scans:
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0].sum()
        return jnp.tanh(x @ w[0]).sum()

    lowered = jax.jit(jax.grad(loss, argnum)).lower(batch(), np.stack([matrix(1)] * 2))
    report = shp.rewrite(lowered.as_text(debug_info=debug_info), f"{PASS}{{dtype=f16}}").report
    [entry] = report.entries
    assert "loss scaling" in entry.message


def test_another_type_is_refused():
    with pytest.raises(shp.Error, match="takes bf16 or f16, not 'f8'"):
        shp.optimize(jnp.matmul, pipeline="mixed{dtype=f8}")
