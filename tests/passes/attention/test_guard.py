"""Data that the kernel would get wrong goes to the guard, and ordinary data does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from benchmarks.estimate import programs
from stablehlo_passes.passes.raise_attention.emitting import chunks
from tests.passes.attention.support import BOUNDS, LOWEST, PIPELINE, Fused, attend, is_replayed, qkv
from tests.support import in_float64, lower, normal, relative_error

pytestmark = pytest.mark.slow

LENGTH = 64
DOCUMENTS = np.arange(LENGTH) // 24
SAME_DOCUMENT = DOCUMENTS[:, None] == DOCUMENTS
CAUSAL = np.tri(LENGTH, dtype=bool)
BY_DISTANCE = -np.abs(np.arange(LENGTH)[:, None] - np.arange(LENGTH)).astype(np.float32)


def operands(dtype):
    """The cotangent, q, k and v."""
    q, k, v = qkv(LENGTH, LENGTH, heads=2, dtype=dtype)
    return [normal(q.shape, dtype, 9), q, k, v]


def training(model):
    def step(d_out, q, k, v, *others):
        out, backward = jax.vjp(lambda *qkv: model(*qkv, *others), q, k, v)
        return out, *backward(d_out)

    return step


def masked(q, k, v, visible, fill=LOWEST):
    return attend(q, k, v, lambda s: jnp.where(visible, s, fill))


def causal(q, k, v):
    return masked(q, k, v, CAUSAL)


def biased(q, k, v, bias):
    return attend(q, k, v, lambda s: s + bias)


def fused(function):
    return shp.optimize(function, pipeline=PIPELINE, target="cuda", require="cudnn-attention")


def exactly(function, *arguments):
    return in_float64(function, *(x.astype("f") if x.dtype == "e" else x for x in arguments))


def assert_near(actual, expected, dtype, tokens=slice(None)):
    """Wherever the original is finite."""
    for ours, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, wanted = np.asarray(ours, np.float64)[:, tokens], wanted[:, tokens]
        is_finite = np.isfinite(wanted)
        assert relative_error(ours[is_finite], wanted[is_finite]) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", BOUNDS)
def test_what_is_not_finite_stays_in_its_document(dtype):
    step = training(masked)
    fast = fused(step)
    for position in range(4):
        for value in np.nan, np.inf:
            arguments = [*operands(dtype), SAME_DOCUMENT]
            arguments[position][0, -3, 1, 5] = value
            assert_near(fast(*arguments), exactly(step, *arguments), dtype)


def test_dropout_spreads_nothing():
    """Its mask becomes a bias too."""

    def model(q, k, v, keep):
        def softmax(s):
            return jnp.where(keep, jax.nn.softmax(jnp.where(CAUSAL, s, LOWEST)), 0)

        return attend(q, k, v, softmax=softmax)

    step = training(model)
    fast = fused(step)
    for position, value in (1, -np.inf), (1, np.nan), (2, 1e8), (3, np.nan):
        arguments = [*operands("bfloat16"), normal(CAUSAL.shape) > -1]
        arguments[position][0, 30, 1, 5] = value
        out, *gradients = exactly(step, *arguments)
        actual = fast(*arguments)
        assert_near(actual[::3], [out, gradients[-1]], "bfloat16")
        for ours, wanted in zip(actual[1:], gradients, strict=True):
            assert np.isfinite(ours[np.isfinite(wanted)]).all()


def test_a_nan_stays_out_of_rows_beyond_a_window():
    def model(q, k, v):
        return masked(q, k, v, BY_DISTANCE > -5)

    _, q, k, v = operands("bfloat16")
    k[:, 30] = np.nan
    assert_near(fused(model)(q, k, v), exactly(model, q, k, v), "bfloat16")


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 1e15), ("float16", 1e4)])
def test_a_huge_key_stays_in_its_document(dtype, size):
    _, q, k, v = operands(dtype)
    q, k[:, -1] = q * 4, size
    arguments, others = (q, k, v, SAME_DOCUMENT), DOCUMENTS[-1] > DOCUMENTS
    assert_near(fused(masked)(*arguments), exactly(masked, *arguments), dtype, others)


def test_scores_that_outweigh_a_mild_fill():
    def model(q, k, v):
        return attend(q, k, v, lambda s: s + jnp.where(CAUSAL, 0, -1e4))

    _, q, k, v = operands("bfloat16")
    q[..., 0], k[..., 0], k[:, -1, :, 0] = 256, 0, 256
    assert is_replayed(model, q, k, v)
    assert_near(fused(model)(q, k, v), exactly(model, q, k, v), "bfloat16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("is_added", [False, True], ids=["where", "added"])
def test_scores_that_outweigh_a_strong_fill(dtype, is_added):
    def model(q, k, v):
        if is_added:
            return biased(q, k, v, jnp.where(CAUSAL, 0, -1e9))
        return masked(q, k, v, CAUSAL, -1e9)

    _, q, k, v = operands(dtype)
    assert not is_replayed(model, q, k, v)
    assert not Fused(model, q, k, v, compare=False).stores_outside_guards(CAUSAL.shape)
    # One row's scores are all below the fill, and the others' last score is above its negation.
    q[..., :4], k[..., :4], q[:, 5] = 0, 0, 0
    q[:, 5, :, :2], k[..., :2] = -6e4, 6e4
    q[:, 6:, :, 2:4], k[:, -1, :, 2:4] = 6e4, 6e4
    assert_near(fused(model)(q, k, v), exactly(model, q, k, v), dtype)


def test_scores_that_outweigh_an_added_causal_mask_beside_another_mask():
    def model(q, k, v):
        bias, is_real = jnp.where(CAUSAL, BY_DISTANCE / 8, -1e4), np.arange(LENGTH) != 3
        return attend(q, k, v, lambda s: jnp.where(is_real, s + bias, -np.inf))

    _, q, k, v = operands("bfloat16")
    q[..., 0], k[..., 0], k[:, -1, :, 0] = 256, 0, 256
    assert_near(fused(model)(q, k, v), exactly(model, q, k, v), "bfloat16")


def test_one_large_token_spoils_no_other_in_f32():
    step = training(causal)
    fast = fused(step)
    for size in 10.0 ** np.arange(1, 10):
        d_out, _, _, v = arguments = operands("float32")
        v[:, -8:], d_out[:, -8:] = v[:, -8:] * size, 0
        assert_near(fast(*arguments), exactly(step, *arguments), "float32", slice(-8))
        arguments = operands("float32")
        arguments[0][:, 3] *= size
        assert_near(fast(*arguments), exactly(step, *arguments), "float32", slice(4, None))


def test_a_small_cotangent_in_f16_keeps_its_digits():
    """The kernel scales the scores' gradient before it rounds that to f16."""
    step, (d_out, q, k, v) = training(causal), operands("float16")
    arguments = d_out * np.float16(2**-10), q * np.float16(2), k * np.float16(2), v
    assert_near(fused(step)(*arguments), exactly(step, *arguments), "float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("extent", [16, 200])
def test_a_bias_that_cancels_large_scores(dtype, extent):
    def by_distance(q, k, v):
        squares = (k.astype(jnp.promote_types(k.dtype, "float32")) ** 2).sum(-1)
        return biased(q, k, v, -squares.swapaxes(1, 2)[:, :, None] / 8)

    _, q, k, v = operands(dtype)
    for seed, x in enumerate([q, k]):
        x[:] = 0
        x[..., :2] = np.random.default_rng(seed).integers(0, extent, x[..., :2].shape)
    assert_near(fused(by_distance)(q, k, v), exactly(by_distance, q, k, v), dtype)


def test_a_bias_that_cancels_scores_only_in_rows_that_look_ordinary():
    positions = np.arange(256)
    alibi = -np.abs(positions[:, None] - positions).astype(np.float32) * 0.7
    q, k, v = qkv(256, 256, heads=1)
    k[..., 0], k[:, :4, :, 0] = 0, 16
    q[..., 0] = np.where(positions >= 192, positions * 0.7 / 4, 0)[:, None]
    q[:, 20] *= 8
    arguments = q, k, v, alibi
    assert_near(fused(biased)(*arguments), exactly(biased, *arguments), "bfloat16")


def test_a_sink_that_takes_nearly_all_weight_in_f32():
    def model(q, k, v, sink):
        def softmax(s):
            column = jnp.broadcast_to(sink, (*s.shape[:-1], 1))
            return jax.nn.softmax(jnp.concatenate([s, column], -1))[..., :-1]

        return attend(q, k, v, softmax=softmax)

    step = training(model)
    fast = fused(step)
    for sink in np.float32([4, 8, 10, 12, 20]):
        arguments = *operands("float32"), sink
        assert_near(fast(*arguments), exactly(step, *arguments), "float32")


@pytest.mark.parametrize(("real", "padded"), [(8, 0), (0, 8)])
def test_padding_that_only_the_loss_leaves_out_does_not_set_the_mean(real, padded):
    step, (d_out, q, k, v) = training(causal), operands("bfloat16")
    k[:, :40] += real
    k[:, 40:], d_out[:, 40:] = padded, 0
    arguments = d_out, q, k, (v + 1).astype(v.dtype)
    assert_near(fused(step)(*arguments), exactly(step, *arguments), "bfloat16", slice(40))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model", [causal, lambda *qkv: masked(*qkv, SAME_DOCUMENT)])
def test_keys_and_values_with_a_shared_mean(model, dtype):
    step, (d_out, q, k, v) = training(model), operands(dtype)
    arguments = d_out, q, (k + 20).astype(k.dtype), (v + 1).astype(v.dtype)
    assert_near(fused(step)(*arguments), exactly(step, *arguments), dtype)


@pytest.mark.parametrize("along", ["queries", "keys"])
def test_no_factor_moves_past_a_select_that_protects_against_it(along):
    def model(q, k, v, factor, keep):
        return attend(q, k, v, softmax=lambda s: jnp.where(keep, jax.nn.softmax(s) * factor, 0))

    factor, keep = np.ones((1, LENGTH), np.float32), np.ones((LENGTH, LENGTH), bool)
    factor[:, 7], keep[:, 7] = np.inf, False
    others = (factor, keep) if along == "keys" else (factor.T, keep.T)
    arguments = [*operands("bfloat16"), *others]
    expected = exactly(training(model), *arguments)
    assert np.isfinite(expected[0]).all()
    assert_near(fused(training(model))(*arguments), expected, "bfloat16")


@pytest.mark.parametrize(
    ("batch", "heads", "devices"),
    [(2, 1, 1), (5, 1, 1), (1, 2, 1), (3, 2, 1), (4, 1, 2), (2, 1, 2)],
)
def test_a_replay_cuts_the_batch_or_the_heads_where_it_can(monkeypatch, batch, heads, devices):
    monkeypatch.setattr(chunks, "_FEW_SCORES", 0)
    monkeypatch.setattr(chunks, "_USUAL_CHUNKS", 2)

    def step(d_out, *inputs):
        def layer(q, k, v, bias):
            return attend(q, k, v, lambda s: jnp.where(SAME_DOCUMENT, s + bias, -1e4))

        out, backward = jax.vjp(layer, *inputs)
        return out, *backward(d_out)

    arrays = [normal((batch, LENGTH, heads, 16), "bfloat16", seed) for seed in range(4)]
    arrays[1][-1, 0, 0] *= 4096  # Its scores outweigh the fill.
    bias = normal((LENGTH, LENGTH), "bfloat16", 4)
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "data")
    placed = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("data")))
    assert_near(fused(step)(*placed, bias), exactly(step, *arrays, bias), "bfloat16")


@pytest.mark.parametrize("most_written_out", [32, 2], ids=["written out", "in a loop"])
def test_chunks_of_a_replay(monkeypatch, most_written_out):
    monkeypatch.setattr(chunks, "_FEW_SCORES", 0)
    monkeypatch.setattr(chunks, "_USUAL_CHUNKS", 3)  # It leaves a shorter last chunk.
    monkeypatch.setattr(chunks, "_MOST_CHUNKS_WRITTEN_OUT", most_written_out - 1)
    step, arguments = training(masked), [*operands("bfloat16"), SAME_DOCUMENT]
    arguments[2][0, -1, 0] = np.nan
    fast = fused(step)
    assert ("stablehlo.while" in fast.lower(*arguments).as_text()) == (most_written_out == 2)
    assert_near(fast(*arguments), exactly(step, *arguments), "bfloat16")


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(
    ("model", "extra"), [(masked, SAME_DOCUMENT), (biased, BY_DISTANCE * 2)], ids=["mask", "ALiBi"]
)
def test_ordinary_data_is_not_replayed(model, extra, dtype):
    d_out, q, k, v = operands(dtype)
    k[..., 3], v[:, 0], d_out[:, -9:] = k[..., 3] + 10, v[:, 0] / 50, 0  # As after training.
    assert not is_replayed(training(model), d_out, q * 2, k, v, extra)


@pytest.mark.xla_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_guard_needs_no_wait_and_less_memory_than_the_original(dtype):
    x, real = jax.ShapeDtypeStruct((4, 1024, 8, 64), dtype), np.ones((4, 1, 1, 1024), bool)
    text = lower(training(masked), x, x, x, x, real)
    rewritten = shp.rewrite(text, target="cuda:sm_90").text
    assert "stablehlo_passes.generated" in rewritten
    before, after = map(programs.estimate, (text, rewritten))
    assert after.host_waits == 0
    assert after.compiled.temporary_bytes < before.compiled.temporary_bytes


@pytest.mark.xla_gpu
def test_the_guard_of_short_sequences_needs_no_more_memory_than_the_original():
    def layer(x, w, real):
        return masked(*jnp.einsum("bte,ndhe->nbthd", x, w), real)

    x, w = (jax.ShapeDtypeStruct(x, "bfloat16") for x in [(64, 128, 768), (3, 64, 12, 768)])
    text = lower(layer, x, w, np.ones((64, 1, 1, 128), bool))
    rewritten = shp.rewrite(text, PIPELINE, target="cuda:sm_90").text
    before, after = (programs.estimate(x).compiled.temporary_bytes >> 20 for x in (text, rewritten))
    assert after <= before
