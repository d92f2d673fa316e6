"""Ways to write attention and its gradient that no library in particular uses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.passes.attention.support import (
    BATCH,
    DEPTH,
    HEADS,
    LENGTH,
    Fused,
    attend,
    qkv,
    with_gradients,
)
from tests.support import normal

pytestmark = pytest.mark.each_jax


@pytest.mark.parametrize("argnums", [(0,), (1,), (2,), (0, 2)])
@pytest.mark.parametrize("returns_output", [True, False])
def test_some_of_the_gradients(argnums, returns_output):
    model = with_gradients(attend, argnums)
    fused = Fused(model if returns_output else lambda *xs: model(*xs)[1], *qkv())
    assert fused.targets == ["Softmax", "SoftmaxBackward"]


@pytest.mark.parametrize("loss", [jnp.sum, lambda out: jnp.sum(out * out) / 2, jnp.max])
def test_any_cotangent(loss):
    arguments = qkv()
    arguments[2][0, :, 0, 0] = 8  # So that rounding can't move the maximum to another head.
    arguments[0][0, 1:, 0] = arguments[0][0, 0, 0]
    assert Fused(jax.grad(lambda *xs: loss(attend(*xs)), (0, 1, 2)), *arguments).calls


def test_the_output_as_its_own_cotangent():
    def model(q, k, v):
        out, backward = jax.vjp(attend, q, k, v)
        return backward(out)

    assert Fused(model, *qkv()).targets == ["Softmax", "SoftmaxBackward"]


def test_one_tensor_as_q_k_and_v():
    assert Fused(with_gradients(lambda x: attend(x, x, x), 0), qkv()[0] / 2).calls


def test_keys_and_values_that_share_repeats_keep_their_few_heads():
    def model(q, k, v):
        return attend(q, jnp.repeat(k, 3, axis=2), jnp.repeat(v, 3, axis=2))

    fused = Fused(with_gradients(model), *qkv(heads=6, key_heads=2))
    assert fused.operand_shapes[1] == (BATCH, LENGTH, 2, DEPTH)


def test_tiled_key_heads_pair_up_in_their_own_order():
    def model(q, k, v):
        return attend(q, jnp.tile(k, (1, 1, 3, 1)), jnp.tile(v, (1, 1, 3, 1)))

    assert Fused(with_gradients(model), *qkv(heads=6, key_heads=2)).calls


def test_repeated_keys_with_tiled_values():
    def model(q, k, v):
        return attend(q, jnp.repeat(k, 3, axis=2), jnp.tile(v, (1, 1, 3, 1)))

    assert Fused(with_gradients(model), *qkv(heads=6, key_heads=2)).calls


def test_queries_that_the_batch_shares():
    def model(q, k, v):
        return attend(jnp.broadcast_to(q, k.shape), k, v)

    q, k, v = qkv()
    assert Fused(with_gradients(model), q[0], k, v).calls


def test_batch_and_heads_merged_as_for_bmm():
    def model(q, k, v, mask):
        q, k, v = (x.swapaxes(1, 2).reshape(-1, LENGTH, DEPTH) for x in (q, k, v))
        scores = (q @ k.mT).reshape(BATCH, HEADS, LENGTH, LENGTH)
        weights = jax.nn.softmax(jnp.where(mask, scores / 4, -1e9).reshape(-1, LENGTH, LENGTH))
        return weights @ v

    fused = Fused(with_gradients(model), *qkv(), normal((BATCH, 1, 1, LENGTH), "float32") > 0)
    assert fused.operand_shapes[3] == (BATCH, 1, 1, LENGTH)


@pytest.mark.parametrize("batch", [(), (2, 3, 2)])
def test_no_batch_axis_or_several(batch):
    def model(q, k, v):
        return jax.nn.softmax(q @ k.T / 4) @ v

    for _ in batch:
        model = jax.vmap(model)
    arguments = [normal((*batch, LENGTH, DEPTH), seed=seed) for seed in range(3)]
    assert Fused(with_gradients(model), *arguments).calls


def test_keys_on_a_grid():
    def model(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bxyd,buvd->bxyuv", q, k) / 4, axis=(3, 4))
        return jnp.einsum("bxyuv,buvd->bxyd", weights, v)

    assert (
        Fused(with_gradients(model), *qkv(6, 6, heads=4)).operand_shapes[:2]
        == [(BATCH, 24, 1, DEPTH)] * 2
    )


def test_relative_keys_with_the_gradient_of_their_table():
    def model(q, k, v, table):
        return attend(q, k, v, lambda s: s + jnp.einsum("bthd,tsd->bhts", q, table) / 4)

    fused = Fused(with_gradients(model, (0, 1, 2, 3)), *qkv(), normal((LENGTH, LENGTH, DEPTH)))
    assert fused.operand_shapes[0] == (BATCH, LENGTH, HEADS, DEPTH)


@pytest.mark.parametrize("training", [False, True])
def test_division_after_the_second_product(training):
    def model(q, k, v):
        scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32) / 4
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        total = jnp.einsum("bhts,bshd->bhtd", weights, v.astype(jnp.float32))
        return (total / weights.sum(-1, keepdims=True)).astype(v.dtype)

    assert Fused(with_gradients(model) if training else model, *qkv()).calls


def through_logsumexp(s):
    return jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))


def in_base_two(s):
    weights = jnp.exp2(s - s.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("softmax", [through_logsumexp, in_base_two])
def test_other_softmaxes(softmax):
    assert Fused(with_gradients(lambda *xs: attend(*xs, softmax=softmax)), *qkv()).calls


def test_a_gradient_of_shared_keys_for_each_example():
    def model(q, k, v):
        return jax.vmap(with_gradients(attend), (0, None, None))(jnp.stack([q, -q]), k, v)

    assert Fused(model, *qkv()).targets == ["Softmax", "SoftmaxBackward"]


def test_attention_in_a_branch():
    def model(q, k, v, taken):
        return jax.lax.cond(taken, with_gradients(attend), lambda *xs: (xs[0], xs), q, k, v)

    assert Fused(model, *qkv(), np.True_).targets == ["Softmax", "SoftmaxBackward"]
