"""Dropout keeps the program's own random bits, so a seed gives the same run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.passes.attention.support import (
    BATCH,
    HEADS,
    LENGTH,
    LOWEST,
    accurate,
    attend,
    padding,
    qkv,
    reason_declined,
)
from tests.support import normal

pytestmark = pytest.mark.slow

SHARED, FULL = (1, 1, LENGTH, LENGTH), (BATCH, HEADS, LENGTH, LENGTH)
SEED = np.uint32(7)
SPELLINGS = {
    "a multiplier": lambda p, keep: p * (keep.astype(p.dtype) / 0.75),
    "a select": lambda p, keep: jnp.where(keep, p / 0.75, 0),
    "an inverted select": lambda p, keep: jnp.where(~keep, 0, p) * (4 / 3),
    "a selected multiplier": lambda p, keep: jnp.where(keep, 4 / 3, 0).astype(p.dtype) * p,
    "through integers": lambda p, keep: keep.astype(jnp.int32) * p / 0.75,
}


def dropping(shape=SHARED, spelling="a multiplier", generator="threefry2x32", fill=None):
    def model(q, k, v, seed, mask=True):
        keep = jax.random.bernoulli(jax.random.key(seed, impl=generator), np.float32(0.75), shape)
        visible = jnp.tri(LENGTH, dtype=bool) & mask

        def masked(s):
            return (
                jnp.where(visible, s, LOWEST) if fill is None else s + jnp.where(visible, 0, fill)
            )

        return attend(q, k, v, masked, lambda s: SPELLINGS[spelling](jax.nn.softmax(s), keep))

    return model


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling):
    fused = accurate(dropping(spelling=spelling), *qkv(), SEED)
    assert fused.targets == ["ScaleBiasSoftmax"] * 2 + ["ScaleBiasSoftmaxBackward"] * 2
    assert all("CAUSAL" in call for call in fused.calls)
    assert fused.operand_shapes[3] == SHARED


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("shape", [SHARED, FULL], ids=["shared", "full"])
def test_types_and_masks(dtype, shape):
    fused = accurate(dropping(shape), *qkv(dtype=dtype), SEED)
    assert ("as large as the scores" in fused.description) == (shape == FULL)


@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg"])
def test_other_generators(generator):
    accurate(dropping(generator=generator), *qkv(), SEED)


@pytest.mark.parametrize("fill", [None, LOWEST], ids=["selected", "added"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rows_that_see_no_key(dtype, fill):
    accurate(dropping(fill=fill), *qkv(dtype=dtype), SEED, padding([LENGTH, 9])[..., ::-1, ::-1])


def test_large_means_and_a_tiny_cotangent_in_f32():
    q, k, v = qkv(dtype="float32")
    accurate(dropping(), q, k + 20, v + 20, SEED, cotangent=normal(q.shape, "float32", 9) * 1e-8)


def test_a_rate_that_is_an_argument():
    def model(q, k, v, keep, rate):
        return attend(q, k, v, softmax=lambda s: jnp.where(keep, jax.nn.softmax(s) / (1 - rate), 0))

    keep = normal(SHARED, "float32") > -0.5
    keep[..., 3, :] = False
    accurate(model, *qkv(), keep, np.float32(0.3))


def test_a_constant_mask_on_the_probabilities():
    def model(q, k, v):
        return attend(q, k, v, softmax=lambda s: jax.nn.softmax(s) * jnp.tri(LENGTH))

    accurate(model, *qkv())


def test_under_checkpoint():
    accurate(jax.checkpoint(dropping()), *qkv(dtype="float32"), SEED)


def test_under_scan():
    def model(q, k, v, seeds):
        layer = jax.checkpoint(lambda q, seed: (q + dropping()(q, k, v, seed), None))
        return jax.lax.scan(layer, q, seeds)[0]

    accurate(model, *qkv(), np.uint32([1, 2]))


def test_numbers_in_place_of_a_mask_are_declined():
    def model(q, k, v, noise):
        return attend(q, k, v, softmax=lambda s: jax.nn.softmax(s) * noise)

    assert "make it boolean" in reason_declined(model, *qkv(), normal(SHARED, "float32"))
