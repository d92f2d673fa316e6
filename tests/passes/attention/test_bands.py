"""Masks that depend on the distance from query to key, at any length."""

import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from tests.passes.attention.support import LOWEST, PIPELINE, Fused, attend, qkv

pytestmark = pytest.mark.slow

LONG = jax.ShapeDtypeStruct((1, 1 << 17, 2, 64), jnp.bfloat16)


def masked(mask):
    return lambda q, k, v: attend(q, k, v, lambda s: jnp.where(mask(), s, LOWEST))


def description(model, *arguments):
    report = shp.optimize(model, pipeline=PIPELINE, fallback=False).report(*arguments)
    [entry] = report.rewrites("raise-attention")
    return entry.message.partition(":")[0]


def with_flax(q, k, v):
    return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0]))


def with_an_added_triangle(q, k, v):
    return attend(q, k, v, lambda s: s + jnp.triu(jnp.full(s.shape[2:], -jnp.inf), 1))


def with_a_window(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(4095, 0))


@pytest.mark.parametrize(
    ("model", "features"),
    [
        (with_flax, "causal"),
        (with_an_added_triangle, "causal"),
        (with_a_window, "causal, window 4096"),
    ],
)
def test_a_mask_too_long_to_store_is_the_kernels_own(model, features):
    assert description(model, LONG, LONG, LONG) == f"attention ({features})"


def test_a_long_mask_that_is_passed_to_a_checkpoint():
    def loss(q, k, v):
        layer = jax.checkpoint(lambda q, mask: nn.dot_product_attention(q, k, v, mask=mask))
        return layer(q, nn.make_causal_mask(q[..., 0, 0])).sum()

    assert description(jax.grad(loss), LONG, LONG, LONG) == "attention (causal, its gradient)"


def random_mask(rng, xp, queries, keys):
    dtype = rng.choice(["int32", "int32", "uint8", "float32"])
    query = xp.arange(queries, dtype=dtype)[:, None] * rng.choice([1, 1, 1, 2])
    key = xp.arange(keys, dtype=dtype)[None]
    width = rng.choice([1, 3, 8, 40])
    parts = [
        lambda: query >= key,
        lambda: query + 1 > key,
        lambda: query + width >= key,
        lambda: query - key < width,
        lambda: key + width > query,
        lambda: abs(query - key) <= width,
        lambda: query - key != width,
        lambda: query + key >= 0,
        lambda: query + 240 >= key + 240,
    ]
    first, second = rng.sample(parts, 2)
    return first() & second()


@pytest.mark.parametrize("seed", range(60))
def test_a_computed_mask_is_read_as_its_literal_is(seed):
    sizes = random.Random(-seed).choice([(20, 20), (12, 20), (20, 12)])
    computed, literal = (
        masked(lambda xp=xp: random_mask(random.Random(seed), xp, *sizes)) for xp in (jnp, np)
    )
    assert description(computed, *qkv(*sizes)) == description(literal, *qkv(*sizes))


def test_positions_that_their_type_rounds_are_not_causal():
    def mask():
        positions = jnp.arange(264).astype(jnp.bfloat16)
        return positions[:, None] >= positions

    assert Fused(masked(mask), *qkv(264, 264)).config["mask_type"] == "NO_MASK"


@pytest.mark.parametrize(("window", "features"), [(0, "causal"), (5, "causal, window 5")])
def test_a_literal_band(window, features):
    band = np.tri(24, dtype=bool) & ~np.tri(24, k=-(window or 24), dtype=bool)
    assert description(masked(lambda: band), *qkv()) == f"attention ({features})"
