"""Sharded attention runs on local shards, and XLA adds no collective for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.passes.attention.support import (
    LOWEST,
    attend,
    padding,
    reason_declined,
)
from tests.support import normal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.each_jax,
    pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices"),
]

SHAPE = (8, 24, 4, 16)
BY_BATCH_AND_HEAD = P("data", None, "model")


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))


def placed(spec, shape=SHAPE, seed=0, kind=AxisType.Auto):
    return jax.device_put(normal(shape, seed=seed), NamedSharding(mesh(kind), spec))


def inputs(spec, kind=AxisType.Auto):
    """The cotangent, q, k and v."""
    return [placed(spec, seed=seed, kind=kind) for seed in range(4)]


def training(model):
    def step(d_out, *arguments):
        out, backward = jax.vjp(model, *arguments)
        return out, [g for g in backward(d_out) if g.dtype != jax.dtypes.float0]

    return step


@pytest.mark.parametrize(
    ("spec", "local"),
    [
        (P("data"), (2, 24, 4, 16)),
        (P(("data", "model")), (1, 24, 4, 16)),
        (P(None, None, "model"), (8, 24, 2, 16)),
        (BY_BATCH_AND_HEAD, (2, 24, 2, 16)),
        (P(), SHAPE),
    ],
)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_batch_and_heads(fused_locally, spec, local, kind):
    with jax.set_mesh(mesh(kind)):
        assert fused_locally(training(attend), *inputs(spec, kind)).operand_shapes[0] == local


def test_a_padded_batch(fused_locally):
    def model(q, k, v, mask):
        return attend(q, k, v, lambda s: jnp.where(mask, s, LOWEST))

    mask = jax.device_put(padding(range(3, 27, 3)), NamedSharding(mesh(), P("data")))
    fused = fused_locally(training(model), *inputs(BY_BATCH_AND_HEAD), mask)
    assert fused.operand_shapes[3] == (2, 1, 24, 24)


@pytest.mark.parametrize("shape", [(24, 24), (8, 4, 24, 24)], ids=["shared", "full"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_f32_with_dropout_and_left_padding(fused_locally, shape, kind):
    def model(q, k, v, real):
        keep = jax.random.bernoulli(jax.random.key(3), 0.8, shape)
        bias = jnp.where(jnp.tri(24, dtype=bool) & real[:, None, None], 0, LOWEST)
        return attend(q, k, v, lambda s: s + bias, lambda s: jax.nn.softmax(s) * keep / 0.8)

    real = np.arange(24) >= np.arange(0, 24, 3)[:, None]
    with jax.set_mesh(mesh(kind)):
        real = jax.device_put(real, NamedSharding(mesh(kind), P("data")))
        arguments = [x.astype(jnp.float32) for x in inputs(BY_BATCH_AND_HEAD, kind)]
        fused = fused_locally(training(model), *arguments, real)
    assert fused.operand_shapes[0] == (2, 24, 2, 16)
    assert all("CAUSAL" in call for call in fused.calls)


def test_a_bias_that_the_shards_share_gets_the_sum_of_their_gradients(fused_locally):
    def model(q, k, v, bias):
        return attend(q, k, v, lambda s: s + bias)

    bias = placed(P("model"), (4, 24, 24))
    fused = fused_locally(training(model), *inputs(BY_BATCH_AND_HEAD), bias)
    assert fused.operand_shapes[3] == (1, 2, 24, 24)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_repeated_key_heads(fused_locally, key_heads):
    def model(q, k, v):
        return attend(q, *(jnp.repeat(x, 4 // key_heads, axis=2) for x in (k, v)))

    spec = P("data") if key_heads == 1 else BY_BATCH_AND_HEAD
    k, v = (placed(spec, (8, 24, key_heads, 16), seed) for seed in (5, 6))
    fused = fused_locally(training(model), *inputs(BY_BATCH_AND_HEAD)[:2], k, v)
    assert fused.operand_shapes[:2] == [(2, 24, 2, 16), (2, 24, 1, 16)]


def test_in_a_loop(fused_locally):
    def model(q, k, v):
        return jax.lax.scan(jax.checkpoint(lambda q, _: (attend(q, k, v), None)), q, length=2)[0]

    assert fused_locally(training(model), *inputs(P("data"))).operand_shapes[0] == (2, 24, 4, 16)


@pytest.mark.parametrize(
    ("manual", "spec"), [({"data", "model"}, BY_BATCH_AND_HEAD), ({"data"}, P("data"))]
)
def test_shard_map(fused_locally, manual, spec):
    step = jax.shard_map(
        training(attend), mesh=mesh(), in_specs=spec, out_specs=spec, axis_names=manual
    )
    assert fused_locally(step, *inputs(BY_BATCH_AND_HEAD)).operand_shapes[0] == (2, 24, 2, 16)


def test_a_sharded_sequence_is_declined():
    assert "the sequence is sharded" in reason_declined(attend, *inputs(P(None, "data"))[1:])


def test_a_sharded_head_size_is_declined():
    arguments = inputs(P(None, None, None, "model"))[1:]
    assert "the head size is sharded" in reason_declined(attend, *arguments)
