"""`block-attention`, the lowering for a CPU."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import stablehlo_passes as shp
from stablehlo_passes.backends import attention_blocks
from tests.passes.attention.conftest import collectives
from tests.passes.attention.support import LOWEST, attend, padding, qkv, with_gradients
from tests.support import lower, normal, relative_error

PASS = "block-attention"
BOUNDS = {"float32": 2e-6, "bfloat16": 2.0**-6}
ROWS, COLUMNS = np.ogrid[:24, :24]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention_blocks, "_QUERIES_IN_A_BLOCK", 5)


def blocked(function, *arguments):
    fast = shp.optimize(function, pipeline=f"raise-attention,{PASS}", target="cpu", fallback=False)
    report = fast.report(*arguments)
    assert report.rewrites(PASS) and not report.declines(), report
    return fast


def in_f64(function, *arguments):
    with jax.enable_x64():
        return jax.device_get(jax.jit(function)(*(np.float64(x) for x in arguments)))


def masked(mask, fill=LOWEST):
    return partial(attend, logits=lambda scores: jnp.where(mask, scores, fill))


def grouped(q, k, v):
    return masked(ROWS >= COLUMNS)(q, *(x.repeat(2, 2) for x in (k, v)))


def with_a_sink(scores):
    weights = jnp.exp(scores - (peak := lax.stop_gradient(scores.max(-1, keepdims=True))))
    return weights / (weights.sum(-1, keepdims=True) + jnp.exp(0.5 - peak))


def with_dropout(scores):
    return jnp.where(normal((2, 3, 24, 24), "float32", 5) > -1, jax.nn.softmax(scores) / 0.84, 0)


def masked_again(scores):
    return jnp.where(ROWS >= COLUMNS, jax.nn.softmax(scores), 0)


FORMS = {
    "plain": (attend, {}),
    "causal": (masked(ROWS >= COLUMNS), {}),
    "causal, with more keys": (masked(np.tri(22, 31, dtype=bool)), {"queries": 22, "keys": 31}),
    "causal, with fewer keys": (masked(np.tri(23, 9, dtype=bool)), {"queries": 23, "keys": 9}),
    "a window": (masked((ROWS >= COLUMNS) & (ROWS - COLUMNS < 4)), {}),
    "grouped heads": (grouped, {"heads": 4, "key_heads": 2}),
    "one head": (masked(ROWS >= COLUMNS), {"heads": 1}),
    "rows that see no key": (masked(padding([24, 13]) & (ROWS >= COLUMNS)), {}),
    "a bias": (partial(attend, logits=lambda x: x - abs(ROWS - COLUMNS) / 8), {}),
    "a cap": (partial(attend, logits=lambda x: 2 * jnp.tanh(x / 2)), {}),
    "a sink": (partial(masked(ROWS >= COLUMNS), softmax=with_a_sink), {}),
    "masked again": (partial(masked(ROWS >= COLUMNS), softmax=masked_again), {}),
    "dropout": (partial(masked(ROWS >= COLUMNS), softmax=with_dropout), {}),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in FORMS),
        pytest.param("causal", "bfloat16", marks=pytest.mark.each_jax),
    ],
)
def test_the_result_and_each_gradient_are_as_accurate_as_their_type(name, dtype):
    model, sizes = FORMS[name]
    step, arguments = with_gradients(model), qkv(**sizes, dtype=dtype)
    pairs = zip(
        jax.tree.leaves(blocked(step, *arguments)(*arguments)),
        jax.tree.leaves(in_f64(step, *arguments)),
        strict=True,
    )
    assert max(relative_error(*pair) for pair in pairs) < BOUNDS[dtype]


@pytest.mark.usefixtures("small_blocks")
def test_a_saturated_head_keeps_the_digits_of_its_small_gradients():
    q, _, v = qkv(dtype="float32")
    step, arguments = with_gradients(masked(ROWS >= COLUMNS)), (8 * q, q, v)
    (_, expected), (_, stock) = in_f64(step, *arguments), jax.jit(step)(*arguments)
    _, actual = blocked(step, *arguments)(*arguments)
    for ours, theirs, exact in zip(actual, stock, expected, strict=True):
        assert relative_error(ours, exact) < 2 * relative_error(theirs, exact) + 1e-6


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", ["a window", "rows that see no key", "masked again"])
def test_a_nan_reaches_nothing_new(name):
    def step(q, k, v, cotangent):
        out, backward = jax.vjp(FORMS[name][0], q, k, v)
        return out, *backward(cotangent)

    clean = [*qkv(dtype="float32"), normal((2, 24, 3, 16), "float32", 7)]
    fast, stock = blocked(step, *clean), jax.jit(step)
    for spoilt, place in np.ndindex(4, 2):
        arguments = [x.copy() for x in clean]
        arguments[spoilt][1, 7 + 8 * place, 2, 3] = np.nan
        for actual, expected in zip(fast(*arguments), stock(*arguments), strict=True):
            is_finite = np.isfinite(expected)
            np.testing.assert_allclose(actual[is_finite], expected[is_finite], atol=1e-5)


@pytest.mark.parametrize(("size", "scale"), [(1e6, 0.3), (1e6, 3.0), (1e19, 0.01)])
def test_of_huge_scores_the_largest_takes_all_the_weight(size, scale):
    def model(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q * scale, k))
        return jnp.einsum("bhts,bshd->bthd", weights, v)

    q, k, v = qkv(dtype="float32")
    arguments = size * q, size * k, v
    actual = blocked(model, *arguments)(*arguments)
    np.testing.assert_array_equal(actual, in_f64(model, *arguments))


def test_a_mean_of_huge_values_does_not_overflow():
    q, k, v = qkv(dtype="float32")
    arguments = q, k, np.full_like(v, 1e38)
    np.testing.assert_allclose(blocked(attend, *arguments)(*arguments), 1e38, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "operand", "token", "value"),
    [
        (masked(ROWS >= COLUMNS), 0, 0, np.inf),
        (masked(ROWS >= COLUMNS), 0, 0, -np.inf),
        (partial(attend, logits=lambda x: x + np.float32(ROWS < COLUMNS) * -1e9), 1, 20, 1e12),
        (partial(attend, logits=lambda x: x + np.float32(COLUMNS > 17) * -1e9), 1, 20, 1e12),
        (partial(attend, softmax=with_dropout), 2, 3, 3.3e38),
    ],
)
@pytest.mark.parametrize("pipeline", ["default", f"raise-attention,{PASS}"])
def test_extreme_values_give_what_they_gave(function, operand, token, value, pipeline):
    """A score may outweigh any finite fill, and dropout's factor must not overflow v."""
    arguments = [np.array(x) for x in qkv(dtype="float32")]
    arguments[operand][0, token, 0, 1] = value
    fast = shp.optimize(function, pipeline=pipeline, target="cpu", require=[PASS], fallback=False)
    expected = np.asarray(jax.jit(function)(*arguments))
    finite = np.isfinite(expected)
    np.testing.assert_allclose(fast(*arguments)[finite], expected[finite], rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("small_blocks")
def test_each_device_loops_over_its_own_heads():
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    sharding = NamedSharding(mesh, PartitionSpec("data", None, "model"))
    step = with_gradients(masked(ROWS >= COLUMNS))
    arguments = jax.device_put(qkv(heads=4, dtype="float32"), sharding)
    fast = blocked(step, *arguments)
    assert collectives(fast, arguments) <= collectives(jax.jit(step), arguments)
    pairs = zip(*map(jax.tree.leaves, (fast(*arguments), in_f64(step, *arguments))), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < BOUNDS["float32"]


CAUSAL = partial(jax.nn.dot_product_attention, is_causal=True)


def in_chunks_by_hand(q, k, v):
    return lax.map(lambda q: attend(q[None], k, v)[0], q.reshape(2, 512, 8, 64))


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "is_taken"),
    [
        (CAUSAL, (1, 1024, 4, 64), "float32", True),
        (CAUSAL, (1, 1024, 4, 64), "bfloat16", True),
        (partial(nn.dot_product_attention, precision="highest"), (1, 512, 8, 64), "float32", True),
        (attend, (1, 1024, 4, 64), "bfloat16", False),
        (CAUSAL, (16, 128, 12, 64), "float32", False),
        (CAUSAL, (1, 512, 1, 64), "float32", False),
    ],
)
def test_default_takes_only_long_attention(function, shape, dtype, is_taken):
    arguments = [jax.ShapeDtypeStruct(shape, dtype)] * 3
    result = shp.rewrite(lower(function, *arguments), target="cpu")
    assert bool(result.report.rewrites(PASS)) == is_taken
    assert "stablehlo.composite" not in result.text
    assert ("stablehlo.if" in result.text) == (is_taken and function is CAUSAL)
    # Or `check` would allow for the TF32 of a GPU.
    assert all(x.rounding.dtype == dtype for x in result.report.rewrites("raise-attention"))


def test_default_keeps_the_authors_own_chunks():
    arguments = [jax.ShapeDtypeStruct((1, 1024, 8, 64), "float32")] * 3
    report = shp.rewrite(lower(in_chunks_by_hand, *arguments), target="cpu").report
    assert "512x1024 scores" in report.rewrites(PASS)[0].message
