"""Masks and biases are recognized by their values, and rows that see no key keep their results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from tests.passes.attention.support import (
    BATCH,
    HEADS,
    LENGTH,
    LOWEST,
    Fused,
    attend,
    padding,
    qkv,
    reason_declined,
    with_gradients,
)
from tests.support import normal, relative_error

pytestmark = pytest.mark.slow

SQUARE = (LENGTH, LENGTH)
ASSUMING = "raise-attention{assume-visible-key},cudnn-attention"
PADDED = padding([LENGTH, 9])


def distance():
    return jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)


def trained(logits, *extra, argnums=(0, 1, 2), softmax=jax.nn.softmax, **options):
    def model(q, k, v, *extra):
        return attend(q, k, v, lambda scores: logits(scores, *extra), softmax)

    return Fused(with_gradients(model, argnums), *qkv(), *extra, **options)


CAUSAL = {
    "tril": lambda s: jnp.where(jnp.tril(jnp.ones(SQUARE)), s, -1e9),
    "inverted": lambda s: jnp.where(distance() < 0, LOWEST, s),
    "not": lambda s: jnp.where(~(distance() >= 0), -jnp.inf, s),
    "cumsum": lambda s: jnp.where(
        jnp.cumsum(jnp.ones(SQUARE, int), 0) >= jnp.cumsum(jnp.ones(SQUARE, int), 1), s, -1e4
    ),
    "added": lambda s: s + jnp.triu(jnp.full(SQUARE, -jnp.inf), 1),
    "subtracted": lambda s: s - 1e4 * (distance() < 0),
    "in two halves": lambda s: jnp.where(distance() != -1, s, -1e9) - 1e9 * (distance() < -1),
}


@pytest.mark.parametrize("spelling", CAUSAL)
def test_a_causal_mask_is_the_kernels_own(spelling):
    fused = trained(CAUSAL[spelling])
    assert fused.targets == ["Softmax", "SoftmaxBackward"]
    assert (fused.config["mask_type"], fused.config["sliding_window_length"]) == ("CAUSAL", 0)


@pytest.mark.parametrize("window", [1, 2, 7, LENGTH - 1])
def test_a_causal_window_is_the_kernels_own(window):
    fused = trained(lambda s: jnp.where((distance() >= 0) & (distance() < window), s, -1e9))
    assert fused.targets == ["Softmax", "SoftmaxBackward"]
    assert (fused.config["mask_type"], fused.config["sliding_window_length"]) == ("CAUSAL", window)


@pytest.mark.parametrize("seen", [lambda: distance() == 0, lambda: distance() % LENGTH == 5])
def test_a_lone_key_leaves_no_noise_in_the_gradients(seen):
    def model(q, k, v):
        return attend(q, k, v, lambda s: jnp.where(seen(), s, -1e9))

    assert Fused(with_gradients(model), *qkv(depth=64)).calls


@pytest.mark.parametrize("loss_scale", [0.0, 1e-7, 2.0**12])
def test_gradients_in_f32_keep_their_range_beside_f16(loss_scale):
    def loss(bias, q, k, v):
        out = attend(*(x.astype(jnp.float32) for x in (q, k, v)), lambda s: s + bias)
        return (out * normal(out.shape, "float32", 9)).sum() * loss_scale * 64

    assert Fused(jax.grad(loss), normal(SQUARE, "float32"), *qkv(dtype="float16")).calls


def assert_close_in_f16(model, cotangent, q, k, v):
    """Each sequence is judged by itself."""

    def gradients(cotangent, *inputs):
        return jax.vjp(lambda *x: model(*(y.astype(jnp.float32) for y in x)), *inputs)[1](cotangent)

    fast = shp.optimize(gradients, target="cuda", require="cudnn-attention")
    arguments = cotangent, q, k, v
    for new, old in zip(fast(*arguments), jax.jit(gradients)(*arguments), strict=True):
        assert np.isfinite(old).all() and np.isfinite(new).all()
        assert max(map(relative_error, new, old)) < 1e-2


def test_a_long_sum_of_small_cotangents_does_not_overflow_f16():
    q, k, v = (normal((1, n, 1, 16), "float16", seed) for seed, n in enumerate([32768, 16, 16]))
    q[..., 0], k[:, 0, :, 0] = 4, 5  # Most of the weight goes to the first key.
    assert_close_in_f16(attend, np.full(q.shape, 2e-3, np.float32), q, k, v)


def test_each_sequence_has_its_own_range_beside_f16():
    q, k, v = qkv(dtype="float16")
    cotangent = normal(q.shape, "float32", 9) * 1e3
    cotangent[0] *= 1e-6
    assert_close_in_f16(attend, cotangent, q, k, v)


def test_the_cotangent_of_a_zeroed_row_does_not_set_the_range_beside_f16():
    q, k, v = qkv(dtype="float16")
    is_token = (np.arange(LENGTH) < LENGTH - 5)[:, None]

    def model(q, k, v):
        weights = jax.nn.softmax(
            jnp.einsum("bthd,bshd->bhts", q, k) / 4, where=is_token & is_token.T
        )
        return jnp.einsum("bhts,bshd->bthd", weights, v)

    cotangent = np.where(is_token[:, None], normal(q.shape, "float32", 9), np.float32(1e8))
    assert_close_in_f16(model, cotangent, q, k, v)


def test_a_long_causal_mask_is_known_beside_a_bias_that_is_too_large_to_evaluate():
    def model(q, k, v):
        at = jnp.arange(q.shape[1])
        bias = jnp.array([0.5, 0.25])[:, None, None] * (at - at[:, None])
        return attend(q, k, v, lambda s: jnp.where(at <= at[:, None], s + bias, -1e9))

    x = jax.ShapeDtypeStruct((1, 16384, 2, 16), jnp.bfloat16)
    fast = shp.optimize(model, pipeline="default{assume-visible-key}", target="cuda")
    assert "causal" in fast.report(x, x, x).rewrites("raise-attention")[0].message


def test_a_mask_that_hides_nothing_is_dropped():
    fused = trained(lambda s: jnp.where(distance() < LENGTH, s, -1e9))
    assert (fused.targets[0], fused.config["mask_type"]) == ("Softmax", "NO_MASK")


@pytest.mark.parametrize(("queries", "keys"), [(10, LENGTH), (LENGTH, 10)])
def test_a_causal_mask_that_is_not_square(queries, keys):
    def model(q, k, v):
        return attend(q, k, v, lambda s: jnp.where(jnp.tri(queries, keys), s, -1e9))

    assert Fused(with_gradients(model), *qkv(queries, keys)).config["mask_type"] == "CAUSAL"


NEARLY_CAUSAL = {
    "upper": lambda: distance() <= 0,
    "offset": lambda: distance() >= -1,
    "strict, so the first row is empty": lambda: distance() > 0,
    "one hole": lambda: (distance() >= 0) & ~((distance() == 3) & (jnp.arange(LENGTH) == 5)),
    "prefix": lambda: (distance() >= 0) | (jnp.arange(LENGTH) < 4),
    "two-sided window": lambda: abs(distance()) < 5,
    "window without causal": lambda: distance() < 5,
}


@pytest.mark.parametrize("mask", NEARLY_CAUSAL)
def test_any_other_constant_mask_is_the_smallest_bias(mask):
    fused = trained(lambda s: jnp.where(NEARLY_CAUSAL[mask](), s, LOWEST))
    assert fused.operand_shapes[3] == (1, 1, *SQUARE)


def test_a_window_that_differs_by_head():
    windows = np.array([3, 5, LENGTH])[:, None, None]
    fused = trained(lambda s: jnp.where((distance() >= 0) & (distance() < windows), s, LOWEST))
    assert fused.operand_shapes[3] == (1, HEADS, *SQUARE)


def test_alibi_keeps_its_precision_and_the_causal_kernel():
    def logits(scores):
        slopes = 0.3 ** jnp.arange(HEADS)[:, None, None]
        return jnp.where(distance() >= 0, scores + slopes * (900 + jnp.arange(LENGTH)), LOWEST)

    fused = trained(logits)
    assert (fused.operand_shapes[3], fused.config["mask_type"]) == ((1, HEADS, *SQUARE), "CAUSAL")


def test_segments():
    def logits(scores, segments):
        return jnp.where(segments[:, None, :, None] == segments[:, None, None, :], scores, LOWEST)

    segments = np.arange(BATCH * LENGTH).reshape(BATCH, LENGTH) // 7
    assert trained(logits, segments).operand_shapes[3] == (BATCH, 1, *SQUARE)


@pytest.mark.parametrize(
    "shape", [(1, HEADS, *SQUARE), (BATCH, HEADS, *SQUARE), (BATCH, 1, *SQUARE), SQUARE, (LENGTH,)]
)
def test_the_gradient_of_a_bias(shape):
    fused = trained(lambda s, bias: (s + bias) * 2, normal(shape, "float32", 5), argnums=(0, 3))
    assert fused.operand_shapes[3] == (1, 1, 1, *shape)[-4:]


FILLS = {
    "select": lambda s, m: jnp.where(m, s, LOWEST),
    "mild select": lambda s, m: jnp.where(m, s, -1e4),
    "select with -inf": lambda s, m: jnp.where(m, s, -jnp.inf),
    "select that a scale takes to -inf": lambda s, m: jnp.where(m, s, LOWEST) * 2,
    "two selects": lambda s, m: jnp.where(m, jnp.where(distance() >= 0, s, -1e9), -1e4),
    "added": lambda s, m: s + jnp.where(m, 0, LOWEST),
    "added -1e9": lambda s, m: s + (1 - m) * -1e9,
    "added, too mild to absorb": lambda s, m: s + (1 - m) * -1e4,
    "added under a select": lambda s, m: jnp.where(distance() >= 0, s + (1 - m) * -1e9, LOWEST),
    "added, level with a select": lambda s, m: jnp.where(
        distance() >= 0, s + (1 - m) * LOWEST, LOWEST
    ),
    "a mild select before a bias": lambda s, m: jnp.where(m, s, -1e4) + distance() / 8,
    "added, below a select": lambda s, m: jnp.where(distance() >= 0, s + (1 - m) * LOWEST, -1e9),
}


@pytest.mark.parametrize("fill", FILLS)
def test_rows_that_see_no_key_keep_their_outputs_and_gradients(fill):
    assert trained(FILLS[fill], PADDED).targets[0] == "ScaleBiasSoftmax"


def test_an_added_infinite_fill_gives_nan_in_the_same_rows():
    def model(q, k, v, mask):
        return attend(q, k, v, lambda s: s + jnp.where(mask, 0, -jnp.inf))

    assert Fused(model, *qkv(), PADDED).targets == ["ScaleBiasSoftmax"]


@pytest.mark.parametrize("bias_first", [True, False])
def test_a_select_stops_the_gradient_of_an_earlier_bias_only(bias_first):
    def logits(s, bias, mask):
        return (
            jnp.where(mask, s + bias, LOWEST) if bias_first else jnp.where(mask, s, LOWEST) + bias
        )

    bias = normal((HEADS, *SQUARE), "float32", 5)
    assert trained(logits, bias, PADDED, argnums=(0, 1, 2, 3)).calls


@pytest.mark.parametrize("fill", [-1e9, -np.inf])
def test_probabilities_that_are_masked_again_give_zeros(fill):
    def model(q, k, v, mask):
        def softmax(s):
            return jnp.where(mask, jax.nn.softmax(jnp.where(mask, s, fill)), 0)

        return attend(q, k, v, softmax=softmax)

    assert Fused(with_gradients(model), *qkv(), PADDED).calls


def test_probabilities_that_are_masked_again_beside_a_bias():
    def model(q, k, v, bias, mask):
        def softmax(s):
            return jnp.where(mask, jax.nn.softmax(jnp.where(mask, s + bias, -1e9)), 0)

        return attend(q, k, v, softmax=softmax)

    bias = normal(SQUARE, "float32")
    bias[3] = LOWEST
    assert Fused(with_gradients(model, (0, 1, 2, 3)), *qkv(), bias, PADDED).calls


def test_softmax_with_where():
    def model(q, k, v, mask):
        return attend(q, k, v, softmax=lambda s: jax.nn.softmax(s, where=mask))

    assert Fused(with_gradients(model), *qkv(), PADDED).calls


def test_a_row_that_cannot_be_reproduced_needs_a_promise():
    def model(q, k, v, mask):
        def softmax(s):
            return jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True)

        return attend(q, k, v, lambda s: jnp.where(mask, s, -1e9), softmax)

    assert "assume-visible-key" in reason_declined(model, *qkv(), PADDED)
    assert Fused(with_gradients(model), *qkv(), PADDED[:, :, :1], pipeline=ASSUMING).calls


def through_a_sum_of_shift_and_logarithm(s):
    """In a hidden row, the fill rounds the logarithm away, and every key gets a weight of one."""
    peak = s.max(-1, keepdims=True)
    return jnp.exp(s - (peak + jnp.log(jnp.exp(s - peak).sum(-1, keepdims=True))))


def sharpened_after_the_shift(s):
    weights = jnp.exp(2 * (s - s.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True)


def shifted_twice(s):
    """In a hidden row, these weights are zero over zero."""
    total = jnp.exp(s - s.max(-1, keepdims=True)).sum(-1, keepdims=True)
    return jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True) * (total / total)


@pytest.mark.parametrize(
    "softmax", [through_a_sum_of_shift_and_logarithm, sharpened_after_the_shift, shifted_twice]
)
def test_a_hidden_row_that_depends_on_the_order_of_the_arithmetic_is_declined(softmax):
    def model(q, k, v, mask):
        return attend(q, k, v, lambda s: jnp.where(mask, s, LOWEST), softmax)

    assert "assume-visible-key" in reason_declined(model, *qkv(), PADDED)


def test_log_softmax_keeps_hidden_rows():
    assert trained(FILLS["select"], PADDED, softmax=lambda s: jnp.exp(jax.nn.log_softmax(s))).calls


def test_a_mask_that_is_itself_a_product():
    def logits(scores, groups):
        return jnp.where((groups @ groups.mT > 0)[:, None], scores, LOWEST)

    assert trained(logits, np.eye(5, dtype="float32")[np.arange(48).reshape(2, 24) % 5]).calls


def test_a_pair_bias_is_not_taken_for_the_scores():
    def logits(scores, pairs, weights):
        return jnp.einsum("bqkc,ch->bhqk", pairs, weights) + scores

    extra = normal((BATCH, *SQUARE, 8), "float32"), normal((8, HEADS), "float32") / 3
    fused = trained(logits, *extra, argnums=(0, 4))
    assert fused.operand_shapes[0] == qkv()[0].shape


def test_a_padding_mask_does_not_make_queries_of_the_batch():
    def model(q, k, v, visible):
        k, v = (jnp.broadcast_to(x[:1], x.shape) for x in (k, v))
        return attend(q, k, v, lambda s: jnp.where(visible, s, LOWEST))

    assert Fused(model, *qkv(), PADDED[:, :, :1]).operand_shapes[0][1] == LENGTH


def test_the_promise_keeps_the_causal_kernel_beside_a_learned_bias():
    def logits(scores, bias):
        return jnp.where(distance() >= 0, scores + bias, LOWEST)

    fused = trained(logits, normal(SQUARE), argnums=(0, 3), pipeline=ASSUMING)
    assert fused.targets == ["ScaleBiasSoftmax", "ScaleBiasSoftmaxBackward"]
    assert fused.config["mask_type"] == "CAUSAL"


@pytest.mark.parametrize(("queries", "keys", "depth"), [(7, 13, 20), (197, 197, 12)])
@pytest.mark.parametrize("masked", [False, True])
def test_odd_sizes(queries, keys, depth, masked):
    def model(q, k, v, visible):
        return attend(q, k, v[..., :9], lambda s: jnp.where(visible, s, LOWEST) if masked else s)

    visible = np.arange(keys) < np.array([keys, 4])[:, None, None, None]
    fused = Fused(with_gradients(model), *qkv(queries, keys, depth=depth), visible)
    assert fused.operand_shapes[1][3] % 8 == 0
    assert fused.operand_shapes[1][1] == keys + masked
