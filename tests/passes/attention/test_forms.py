"""Factors, fills that are arguments, sinks, guards, soft caps and wide heads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.backends.cudnn import versions
from tests.passes.attention.support import (
    BATCH,
    BOUNDS,
    HEADS,
    LENGTH,
    LOWEST,
    Fused,
    accurate,
    attend,
    is_replayed,
    padding,
    qkv,
    reason_declined,
    skip_without_score_mod,
    wide,
    with_gradients,
)
from tests.support import lower, normal, relative_error

pytestmark = pytest.mark.slow

ALL = (0, 1, 2, 3)
PADDED = padding([LENGTH, 9])
PER_HEAD, PER_KEY = (HEADS, 1, 1), (BATCH, HEADS, 1, LENGTH)


def factor(shape, seed=5):
    return (1 + normal(shape, "float32", seed) / 4).astype(np.float32)


def causal(s):
    return jnp.where(jnp.tri(LENGTH, dtype=bool), s, LOWEST)


def with_softmax(softmax):
    return lambda q, k, v, *extra: attend(q, k, v, softmax=lambda s: softmax(s, *extra))


FACTORS = {
    "a head mask": (lambda s, x: jnp.einsum("...hqk,h->...hqk", jax.nn.softmax(s), x), (HEADS,)),
    "a gate for each query": (lambda s, x: jax.nn.softmax(s) * jnp.tanh(x), (LENGTH, 1)),
    "a scale for each value": (lambda s, x: jax.nn.softmax(causal(s)) * x, PER_KEY),
    "a divisor for each value": (lambda s, x: jax.nn.softmax(s) / x, (LENGTH,)),
    "a scale": (lambda s, x: jax.nn.softmax(causal(s * x)), ()),
    "a temperature for each head": (lambda s, x: jax.nn.softmax(s / x), PER_HEAD),
    "the same by einsum": (lambda s, x: jax.nn.softmax(jnp.einsum("bhqk,h->bhqk", s, x)), (HEADS,)),
    "a scale for each key": (lambda s, x: jax.nn.softmax(causal(s * x)), PER_KEY),
    "one scale on both": (lambda s, x: jax.nn.softmax(s * x) * x, PER_KEY),
}


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_factor_and_its_gradient(name, dtype):
    softmax, shape = FACTORS[name]
    # A sum of few terms may cancel by chance, so those get a cotangent with which none does.
    q, k, v = qkv(dtype=dtype)
    cotangent = np.asarray(attend(q, k, v), np.float32) if np.prod(shape) <= HEADS else None
    accurate(with_softmax(softmax), q, k, v, factor(shape), argnums=ALL, cotangent=cotangent)


def test_a_head_that_is_masked_out_still_has_a_gradient():
    model = with_softmax(FACTORS["a head mask"][0])
    accurate(model, *qkv(dtype="float32"), np.float32([1, 0, 1]), argnums=ALL)


@pytest.mark.parametrize("temperature", [0.5, 1e-6])
def test_a_scale_after_the_mask_and_the_bias(temperature):
    def softmax(s, bias, mask, scale):
        return jax.nn.softmax(jnp.where(mask, s + bias, -1e5) * scale)

    extra = normal((LENGTH, LENGTH), "float32"), PADDED, np.float32(temperature)
    accurate(with_softmax(softmax), *qkv(), *extra, argnums=ALL)


@pytest.mark.parametrize("scales", [(BATCH, 2, 1, 1, LENGTH), (BATCH, 2, 3, 1, LENGTH)])
def test_an_int8_cache(scales):
    def model(q, k, v, k_scale, v_scale):
        q, (k, v) = q.reshape(BATCH, LENGTH, 2, 3, -1), (x.astype(q.dtype) for x in (k, v))
        s = jnp.einsum("bthgd,bshd->bhgts", q, k, preferred_element_type=wide(q)) * k_scale
        return jnp.einsum(
            "bhgts,bshd->bthgd", (jax.nn.softmax(causal(s)) * v_scale).astype(q.dtype), v
        )

    q, *cache = qkv(heads=6, key_heads=2)
    k, v = ((x.astype(np.float32) * 30).astype(np.int8) for x in cache)
    fused = accurate(model, q, k, v, factor(scales) / 120, factor(scales, 6) / 30, argnums=(0,))
    assert fused.operand_shapes[1][2] == np.prod(scales[1:3])
    assert fused.config["mask_type"] == "CAUSAL"


@pytest.mark.parametrize("fill", [-1e30, -1.0])
@pytest.mark.parametrize("mask", [np.tri(LENGTH, dtype=bool), PADDED], ids=["causal", "padded"])
def test_a_fill_that_is_an_argument(mask, fill):
    def model(q, k, v, fill):
        return attend(q, k, v, lambda s: jnp.where(mask, s, fill))

    # Where a fill has no effect, its gradient is a sum that cancels.
    fused = accurate(model, *qkv(), np.float32(fill), argnums=ALL if fill == -1 else ALL[:3])
    assert (fused.config["mask_type"] == "CAUSAL") == (mask is not PADDED)


def concatenated(s, sink):
    column = jnp.broadcast_to(sink, (*s.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([s, column], -1))[..., :-1]


def shifted_before_the_softmax(s, sink):
    both = jnp.concatenate([jnp.broadcast_to(sink, (*s.shape[:-1], 1)), s], -1)
    return jax.nn.softmax(both - both.max(-1, keepdims=True))[..., 1:]


def in_the_sum(s, sink):
    peak = jnp.maximum(s.max(-1, keepdims=True), sink)
    weights = jnp.exp(s - peak)
    return weights / (weights.sum(-1, keepdims=True) + jnp.exp(sink - peak))


SINKS = [concatenated, shifted_before_the_softmax, in_the_sum]


@pytest.mark.parametrize("softmax", SINKS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_sink_and_its_gradient(softmax, dtype):
    model = with_softmax(lambda s, sink, mask: softmax(jnp.where(mask, causal(s), LOWEST), sink))
    q, k, v = qkv(dtype=dtype)
    cotangent = np.asarray(attend(q, k, v, causal), np.float32)
    fused = accurate(model, q, k, v, factor(PER_HEAD), PADDED, argnums=ALL, cotangent=cotangent)
    assert "sink" in fused.description
    assert fused.config["mask_type"] == "CAUSAL"


def test_a_sink_beside_large_means_and_a_large_bias():
    def softmax(s, sink, bias):
        return in_the_sum(s + bias, sink)

    q, k, v = qkv(dtype="float32")
    bias = normal((LENGTH, LENGTH), "float32") + 50
    accurate(with_softmax(softmax), q / 4, k + 3, v + 9, factor(PER_HEAD) + 52, bias)


@pytest.mark.parametrize("sink", [-1e30, -1e9, -1e4])
def test_a_sink_that_is_no_higher_than_the_fill(sink):
    model = with_softmax(lambda s, sink, mask: in_the_sum(jnp.where(mask, s, -1e9), sink))
    accurate(model, *qkv(), np.float32(sink), PADDED, argnums=(0, 1))


def test_a_factor_that_softens_an_added_fill():
    def softmax(s, mask, temperature):
        return jax.nn.softmax(causal((s + jnp.where(mask, 0, -1e4)) / temperature))

    accurate(with_softmax(softmax), *qkv(), PADDED[:, :, :1], np.float32(2))


@pytest.mark.parametrize(
    "softmax", [FACTORS["a head mask"][0], lambda s, x: in_the_sum(s, x[:, None, None])]
)
def test_a_gradient_that_comes_before_any_other(softmax):
    """Under a checkpoint, and with frozen values."""
    model = jax.checkpoint(with_softmax(softmax))
    assert Fused(with_gradients(model, (0, 3)), *qkv(), factor((HEADS,))).calls


def test_softmax_plus_one():
    accurate(with_softmax(lambda s: in_the_sum(s, 0.0)), *qkv())


GUARDS = {
    "all": lambda s, p: jnp.where((s == -jnp.inf).all(-1, keepdims=True), 0, p),
    "any": lambda s, p: jnp.where(~jnp.any(~jnp.isneginf(s), -1, keepdims=True), 0, p),
    "maximum": lambda s, p: jnp.where(s.max(-1, keepdims=True) > -jnp.inf, p, 0),
    "isnan": lambda s, p: jnp.where(jnp.isnan(p), 0, p),
    "nan_to_num": lambda s, p: jnp.nan_to_num(p),
}


def guarded(guard, hide=lambda s, bias: s + bias):
    return with_softmax(lambda s, x: guard(hide(s, x), jax.nn.softmax(hide(s, x))))


def safely(q, k, v, bias):
    """The same without a NaN on the way, as PyTorch's own gradient is."""
    is_empty = (bias == -jnp.inf).all(-1, keepdims=True)
    weights = lambda s: jax.nn.softmax(s + jnp.where(is_empty, 0, bias)) * ~is_empty  # noqa: E731
    return attend(q, k, v, softmax=weights)


@pytest.mark.parametrize("name", GUARDS)
def test_a_safe_softmax_zeroes_rows_of_minus_infinity_alone(name):
    bias = np.where(PADDED, 0, -np.inf).astype(np.float32)
    bias[0, :, 4] = LOWEST
    model, arguments = guarded(GUARDS[name]), [*qkv(), bias]
    Fused(model, *arguments)
    assert not is_replayed(model, *arguments)
    fast = shp.optimize(with_gradients(model), target="cuda", require="cudnn-attention")
    with jax.enable_x64():
        expected = jax.device_get(with_gradients(safely)(*(x.astype("d") for x in arguments)))
    errors = jax.tree.leaves(jax.tree.map(relative_error, fast(*arguments), expected))
    assert all(error < 2 * 2.0**-7 for error in errors), errors


def test_a_safe_softmax_that_tests_in_f64():
    model = guarded(lambda s, p: GUARDS["any"](s.astype(jnp.float64), p))
    with jax.enable_x64():
        assert Fused(model, *qkv(), np.where(PADDED, 0, -np.inf).astype(np.float32)).calls


def test_a_safe_softmax_beside_a_select():
    model = guarded(
        GUARDS["all"], lambda s, mask: jnp.where(mask & jnp.tri(LENGTH, dtype=bool), s, -jnp.inf)
    )
    assert Fused(model, *qkv(), PADDED).config["mask_type"] == "CAUSAL"


@pytest.mark.parametrize("again", [lambda m: m.any(-1, keepdims=True), lambda m: m ^ False])
def test_a_safe_softmax_that_reads_the_mask(again):
    def softmax(s, mask):
        return jnp.where(again(mask), jax.nn.softmax(jnp.where(mask, s, -jnp.inf)), 0)

    assert Fused(with_softmax(softmax), *qkv(), PADDED).calls


def test_a_test_for_any_hidden_key_is_no_guard():
    model = guarded(lambda s, p: jnp.where((s == -jnp.inf).any(-1, keepdims=True), 0, p))
    assert "select" in reason_declined(model, *qkv(), normal((LENGTH, LENGTH), "float32"))


def capped(q, k, v, mask=True):
    return attend(q, k, v, lambda s: causal(jnp.where(mask, jnp.tanh(s / 1.5) * 1.5, LOWEST)))


def accurate_inference(model, *arguments):
    fused = Fused(model, *arguments)
    with jax.enable_x64():
        expected = jax.jit(model)(*(x if x.dtype == bool else x.astype(float) for x in arguments))
    assert relative_error(fused.fast(*arguments), expected) < BOUNDS[arguments[0].dtype.name]
    return fused


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_soft_cap(dtype):
    skip_without_score_mod()
    fused = accurate_inference(capped, *qkv(dtype=dtype), PADDED)
    assert "capped at 1.5" in fused.description
    assert all("called_computations" in call and "NO_MASK" in call for call in fused.calls)


def test_a_soft_cap_with_a_learned_scale_in_a_loop():
    skip_without_score_mod()

    def model(q, k, v, scale):
        def layer(q, _):
            return q + attend(q, k, v, lambda s: -2 * jnp.tanh(s * scale)), None

        return jax.lax.scan(jax.checkpoint(layer), q, length=2)[0]

    accurate_inference(model, *qkv(), factor((LENGTH, 1)) / 3)


def test_training_with_a_soft_cap_keeps_its_own_code():
    step = with_gradients(capped)
    assert "XLA reads freed memory" in reason_declined(step, *qkv(), pipeline="default")
    raised = shp.optimize(step, pipeline="raise-attention", require="raise-attention")
    raised.check(*qkv())


@pytest.mark.parametrize(
    ("target", "jaxlib", "cudnn", "reason"),
    [
        ("cuda:sm_80", (0, 11, 2), (9, 19), "sm_90 or later"),
        ("cuda:sm_90", (0, 10, 2), (9, 19), "jaxlib 0.11.2 or later"),
        ("cuda:sm_90", (0, 11, 2), (9, 12), "cuDNN 9.13 or later"),
    ],
)
def test_a_soft_cap_is_declined_without_score_mod(target, jaxlib, cudnn, reason, monkeypatch):
    monkeypatch.setattr(versions, "jaxlib", lambda: jaxlib)
    monkeypatch.setattr(versions, "cudnn", lambda: cudnn)
    assert reason in reason_declined(capped, *qkv(), pipeline="default", target=target)


@pytest.mark.parametrize(
    ("capability", "cudnn", "trains", "depth"),
    [
        (80, (9, 10, 2), False, 160),
        (80, (9, 9), False, None),
        (80, (9, 24), True, None),
        (90, (9, 8), True, 160),
        (100, (9, 23), True, 256),
        (100, (9, 22), True, None),
        (120, (9, 24), True, None),
    ],
)
@pytest.mark.usefixtures("every_rewrite_pays")
def test_wide_heads_wherever_cudnn_takes_them(capability, cudnn, trains, depth, monkeypatch):
    monkeypatch.setattr(versions, "cudnn", lambda: cudnn)
    text = lower(with_gradients(attend) if trains else attend, *qkv(depth=160))
    result = shp.rewrite(text, target=f"cuda:sm_{capability}")
    calls = [line for line in result.text.splitlines() if "@__cudnn" in line]
    assert len(calls) == (1 + trains if depth else 0)
    assert all(f"x{HEADS}x{depth}xbf16" in call for call in calls)
    assert bool(result.report.declines("raise-attention")) == (depth is None)
