"""A pass that would fire with a static batch says why it does not with a symbolic one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import stablehlo_passes as shp

pytestmark = pytest.mark.each_jax

BATCH = jax.export.symbolic_shape("batch")


def remarks(function, arguments, name):
    report = shp.rewrite(jax.export.export(jax.jit(function))(*arguments), name).report
    return ["static shape" in entry.message for entry in report.entries]


def batch_of(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((*BATCH, *shape), dtype)


@pytest.mark.parametrize(
    "name", ["fold-into-weights", "space-to-depth", "pad-for-tensor-cores", "raise-batch-norm"]
)
def test_only_the_layer_that_a_pass_is_meant_for_gets_a_remark(name):
    half = {"dtype": jnp.bfloat16}
    stem = [nn.Conv(8, (3, 3), 2, **half), nn.BatchNorm(True, **half), nn.relu]
    model = nn.Sequential([*stem, nn.Conv(8, (3, 3), 2, **half), nn.Dense(16, **half)])
    variables = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 8, 8, 3)))
    assert remarks(model.apply, (variables, batch_of(8, 8, 3)), name) == [True]


def test_scatter_to_select():
    gradient = jax.grad(lambda x, index: jnp.take_along_axis(x, index, 1).sum())
    arguments = batch_of(6), batch_of(1, dtype=jnp.int32)
    assert remarks(gradient, arguments, "scatter-to-select") == [True]
