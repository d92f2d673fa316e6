"""The gradient of a weight marked `reduced` is summed over the devices exactly once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, reshard
from jax.sharding import PartitionSpec as P

import stablehlo_passes as shp
from tests.support import MARKS_UNREDUCED, normal, relative_error

pytestmark = pytest.mark.each_jax

EVERY_REWRITE = (
    "simplify,fold-constants,fold-bf16-conversions,scatter-to-select,raise-attention,"
    "cudnn-attention,raise-batch-norm,cudnn-batch-norm,fold-into-weights,pad-for-tensor-cores"
)


def spread(weight, x):
    """To the shape of `x`, and to its sharding."""
    sharding, axes = jax.typeof(x).sharding, tuple(range(x.ndim - weight.ndim, x.ndim))
    return lax.broadcast_in_dim(
        weight, x.shape, axes, out_sharding=None if sharding.mesh.empty else sharding
    )


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def dense(weights, x):
    return jnp.tanh(x @ weights[0] / 4) @ weights[1]


def transposed(weights, x):
    return jnp.sin(jnp.einsum("btd,ed->ebt", x, weights[0]) / 4).transpose(1, 2, 0)


def wide_product(weights, x):
    return widened(x) @ widened(weights[0])


def scaled(weights, x):
    y = x @ weights[0]
    return y * spread(weights[1], y)


def batch_norm(weights, x):
    centered = widened(x) - widened(x).mean((0, 1))
    y = centered * lax.rsqrt((centered**2).mean((0, 1)) + 1e-3)
    return y * spread(widened(weights[0]), y) + spread(widened(weights[1]), y)


def attend(q, x, bias=None):
    scores = widened(q @ x.mT) / 16
    scores += 0 if bias is None else spread(widened(bias), scores)
    return jax.nn.softmax(scores).astype(x.dtype) @ x


def projected_attention(weights, x):
    return attend(x @ weights[0] / 4, x)


def biased_attention(weights, x):
    return attend(x, x, weights[0])


def shared_queries(weights, x):
    scores = widened(jnp.einsum("td,bsd->bts", weights[0], x)) / 16
    return jax.nn.softmax(scores).astype(x.dtype) @ x


MODELS = {
    dense: [(16, 30), (30, 16)],
    transposed: [(30, 16)],
    wide_product: [(16, 30)],
    scaled: [(16, 30), (30,)],
    batch_norm: [(16,), (16,)],
    projected_attention: [(16, 16)],
    biased_attention: [(24, 24)],
    shared_queries: [(24, 16)],
}


def run(model, pipeline):
    """Gives the errors of the weights' gradients against float64, and the report."""
    weights = [normal(shape, seed=seed) for seed, shape in enumerate(MODELS[model], 1)]
    x = normal((4, 24, 16))

    def loss(weights, x):
        return jnp.square(widened(model(weights, x)) + 1).sum()

    def gradients(weights, x):
        return reshard(jax.grad(loss)(reshard(weights, P(reduced={"data"})), x), P())

    with jax.enable_x64():
        exact = jax.jit(jax.grad(loss))(*jax.tree.map(np.float64, (weights, x)))
        exact = jax.device_get(exact)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    fast = shp.optimize(gradients, pipeline=pipeline, target="cuda", fallback=False)
    with jax.set_mesh(mesh):
        placed = jax.device_put(weights, P()), jax.device_put(x, P("data"))
        spelling = "unreduced" if MARKS_UNREDUCED else "sdy.manual_computation"
        assert spelling in fast.lower(*placed).as_text()
        return list(map(relative_error, fast(*placed), exact)), fast.report(*placed)


@pytest.mark.parametrize("model", MODELS)
def test_gradients_are_those_of_float64(model):
    errors, _ = run(model, EVERY_REWRITE)
    assert max(errors) < 2**-5


@pytest.mark.skipif(not MARKS_UNREDUCED, reason="inside a shard_map, every product is padded")
def test_only_the_products_that_give_an_unreduced_value_stay_unpadded():
    _, report = run(dense, "pad-for-tensor-cores")
    assert report.rewrites("pad-for-tensor-cores")
    assert ["unreduced" in entry.message for entry in report.declines()] == [True, True]


@pytest.mark.parametrize(
    ("model", "is_fused"), [(projected_attention, True), (shared_queries, False)]
)
def test_attention_is_fused_unless_one_of_its_own_gradients_is_unreduced(model, is_fused):
    _, report = run(model, "raise-attention,cudnn-attention")
    assert bool(report.rewrites("cudnn-attention")) == is_fused, report
    cause = "unreduced" if MARKS_UNREDUCED else "backward pass"
    assert is_fused or cause in report.declines("raise-attention")[0].message
