"""Batch norm as the libraries spell it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from tests.batch_norm.checking import (
    INFERENCE,
    TRAINING_AND_GRAD,
    check,
    raised_and_lowered,
    remarks,
)
from tests.support import lower, normal, relative_error, run

pytestmark = [pytest.mark.slow, pytest.mark.each_jax]

SHAPE = 4, 3, 5, 8
NAMES = {"bfloat16": "bf16", "float16": "f16"}


def linen(x, scale, offset, mean, variance, training):
    nn = pytest.importorskip("flax.linen")
    layer = nn.BatchNorm(use_running_average=not training, dtype=x.dtype)
    variables = {
        "params": {"scale": scale, "bias": offset},
        "batch_stats": {"mean": mean, "var": variance},
    }
    return layer.apply(variables, x, mutable=["batch_stats"])


def nnx(x, scale, offset, mean, variance, training):
    nnx = pytest.importorskip("flax.nnx")
    layer = nnx.BatchNorm(8, use_running_average=not training, dtype=x.dtype, rngs=nnx.Rngs(0))
    layer.scale, layer.bias = nnx.Param(scale), nnx.Param(offset)
    layer.mean, layer.var = nnx.BatchStat(mean), nnx.BatchStat(variance)
    return layer(x), (layer.mean[...], layer.var[...])


def keras(x, scale, offset, mean, variance, training):
    layers = pytest.importorskip("keras").layers
    with jax.ensure_compile_time_eval():
        layer = layers.BatchNormalization(
            dtype=f"mixed_{x.dtype}".replace("mixed_float32", "float32")
        )
        layer.build(x.shape)
    return layer.stateless_call([scale, offset], [mean, variance], x, training=training)


def equinox(x, scale, offset, mean, variance, training):
    eqx = pytest.importorskip("equinox")
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(
        8, "batch", mode="batch" if training else "ema", inference=not training, dtype=x.dtype
    )
    weights = scale.astype(x.dtype), offset.astype(x.dtype)
    layer = eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, weights)
    if not training:
        state = state.set(layer.ema_state_index, (mean.astype(x.dtype), variance.astype(x.dtype)))
    batched = jax.vmap(layer, (0, None), (0, None), axis_name="batch")
    y, state = batched(x.transpose(0, 3, 1, 2), state)
    return y.transpose(0, 2, 3, 1), ()


LIBRARIES = [linen, nnx, keras, equinox]


def arguments(dtype="float32"):
    """x, scale, offset, mean, variance, and a cotangent."""
    scale, offset, mean, variance = (normal(8, "float32", seed) for seed in range(1, 5))
    return [normal(SHAPE, dtype), scale, offset, mean, np.abs(variance), normal(SHAPE, dtype, 5)]


def training_step(norm):
    def step(x, scale, offset, mean, variance, dy):
        def forward(x, scale, offset):
            return norm(x, scale, offset, mean, variance, True)

        y, backward, averages = jax.vjp(forward, x, scale, offset, has_aux=True)
        return y, averages, backward(dy)

    return step


@pytest.mark.parametrize("norm", LIBRARIES)
def test_inference(norm):
    check(lambda *given: norm(*given, False)[0], arguments()[:5], INFERENCE)


@pytest.mark.parametrize("norm", LIBRARIES)
def test_training(norm):
    check(training_step(norm), arguments(), TRAINING_AND_GRAD)


@pytest.mark.parametrize("dtype", NAMES)
@pytest.mark.parametrize("norm", LIBRARIES)
def test_half_precision_is_about_as_accurate_as_before(norm, dtype):
    given = arguments(dtype)
    text = lower(training_step(norm), *given)
    raised, expanded = raised_and_lowered(text, TRAINING_AND_GRAD)
    assert re.findall(r"composite .* : \(tensor<[\dx]+(\w+)>", raised.text) == [NAMES[dtype]] * 2
    truths = jax.tree.leaves(jax.jit(training_step(norm))(*(x.astype("f4") for x in given)))
    for after, before, truth in zip(run(expanded, *given), run(text, *given), truths, strict=True):
        assert relative_error(after, truth) < 2 * relative_error(before, truth) + 1e-6


def residual_block(norm):
    """A block with a projection, whose two last norms share one cotangent."""

    def loss(x, scales, offset, mean, variance, weights):
        def unit(index, x):
            return norm(x, scales[index], offset, mean, variance, True)[0]

        inner = unit(1, jnp.sin(jax.nn.relu(unit(0, x))))
        return (jax.nn.relu(inner + unit(2, jnp.cos(x))) * weights).sum()

    x, _, *rest = arguments()
    return jax.value_and_grad(loss, (0, 1, 2)), [x, normal((3, 8), "float32", 9), *rest]


@pytest.mark.parametrize("norm", [linen, keras])
def test_a_residual_block_is_fused(norm):
    step, given = residual_block(norm)
    raised = check(step, given, {"training": 3, "grad": 3})
    lowered = shp.rewrite(raised.text, "cudnn-batch-norm").text
    assert [lowered.count(f'"{name}"') for name in ("none", "relu", "add_relu")] == [2, 2, 2]
    assert "stablehlo.select" not in lowered


def test_a_gradient_through_given_statistics_is_left_alone():
    step = jax.grad(lambda *given: (linen(*given, False)[0] ** 2).sum(), (0, 1))
    [remark] = remarks(check(step, arguments()[:5], {}))
    assert "its statistics are given" in remark


def test_a_sharded_batch_is_not_lowered():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "batch")
    x, *rest = arguments()
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    text = lower(lambda *given: linen(*given, True), x, *rest[:4])
    result = shp.rewrite(text, "raise-batch-norm,cudnn-batch-norm")
    assert "custom_call" not in result.text
    assert "may span devices" in remarks(result)[0]


@pytest.mark.parametrize("synchronized", [False, True])
def test_under_shard_map(synchronized):
    nn = pytest.importorskip("flax.linen")
    layer = nn.BatchNorm(False, axis_name="batch" if synchronized else None)
    variables = nn.BatchNorm(False).init(jax.random.key(0), normal(SHAPE, "float32"))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "batch")

    @jax.shard_map(mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    def forward(x):
        return layer.apply(variables, x, mutable=["batch_stats"])[0]

    result = check(forward, arguments()[:1], {} if synchronized else {"training": 1})
    assert remarks(result) == ["its statistics span devices"] * synchronized


@pytest.mark.gpu
def test_a_residual_block_on_cudnn():
    step, given = residual_block(linen)
    passes = ["raise-batch-norm", "cudnn-batch-norm"]
    fast = shp.optimize(step, pipeline=",".join(passes), require=passes)
    results = map(jax.tree.leaves, (fast(*given), jax.jit(step)(*given)))
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 1e-4


def test_inference_can_be_left_out():
    text = lower(lambda *given: linen(*given, False)[0], *arguments()[:5])
    assert not shp.rewrite(text, "raise-batch-norm{inference=false}").report.entries
