"""The manual's recognizer, on the libraries' layers."""

import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stablehlo_passes as shp
from tests.recognition.conftest import EXAMPLE
from tests.support import lower, normal, relative_error, run

pytestmark = [pytest.mark.each_jax, pytest.mark.usefixtures("rms_norm_plugin")]

PASS = "raise-rms-norm"
BOTH = ["raised rms-norm", "raised the gradient of rms-norm"]
SHAPE, EPSILON = (8, 5, 24), 1e-2
BOUNDS = {"float32": 2e-6, "bfloat16": 6e-3}


def linen(x, scale, offset):
    layer = pytest.importorskip("flax.linen").RMSNorm(EPSILON, dtype=x.dtype)
    return layer.apply({"params": {"scale": scale}}, x)


def nnx(x, scale, offset):
    nnx = pytest.importorskip("flax.nnx")
    layer = nnx.RMSNorm(scale.size, epsilon=EPSILON, dtype=x.dtype, rngs=nnx.Rngs(0))
    layer.scale = nnx.Param(scale)
    return layer(x)


def equinox(x, scale, offset):
    eqx = pytest.importorskip("equinox")
    layer = eqx.nn.RMSNorm(scale.size, eps=EPSILON)
    layer = eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, (scale, offset))
    return jax.vmap(jax.vmap(layer))(x)


def by_division(x, scale, offset):
    wide = x.astype(jnp.float32)
    root = jnp.sqrt(jnp.power(wide, 2).mean(-1, keepdims=True) + EPSILON)
    return (scale * (wide / root)).astype(x.dtype)


def ending_in_a_division(x, scale, offset):
    """From jax 0.12, its gradient reads its output."""
    wide = x.astype(jnp.float32)
    return (scale * wide / jnp.sqrt((wide**2).mean(-1, keepdims=True) + EPSILON)).astype(x.dtype)


def by_power(x, scale, offset):
    wide = x.astype(jnp.float32)
    inverse = (jnp.sum(wide * wide, -1) * (1 / x.shape[-1]) + EPSILON) ** -0.5
    return (wide * inverse[..., None] * (1 + (scale - 1)) + offset).astype(x.dtype)


HAS_OFFSET = {
    linen: False,
    nnx: False,
    equinox: True,
    by_division: False,
    ending_in_a_division: False,
    by_power: True,
}


def training(layer):
    def step(dy, *inputs):
        y, backward = jax.vjp(layer, *inputs)
        return y, *backward(dy)

    return step


def arguments(dtype="float32", shape=SHAPE):
    weights = (normal(shape[-1:], "float32", seed) for seed in (2, 3))
    return normal(shape, dtype, 0), normal(shape, dtype, 1), *weights


def in_float64(dy, x, scale, offset, has_offset):
    dy, x, scale, offset = (np.asarray(each).astype(np.float64) for each in (dy, x, scale, offset))
    root, rows = np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON), tuple(range(x.ndim - 1))
    dx = dy * scale / root - x * np.mean(dy * scale * x, -1, keepdims=True) / root**3
    y = x / root * scale + offset * has_offset
    return y, dx, np.sum(dy * x / root, rows), np.sum(dy, rows) * has_offset


def messages(report):
    return [entry.message for entry in report.entries]


def assert_close(results, expected, bound):
    for actual, wanted in zip(results, expected, strict=True):
        assert relative_error(actual, wanted) < bound


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("layer", HAS_OFFSET)
def test_a_layer_and_its_gradient(layer, dtype):
    inputs = arguments(dtype)
    raised = shp.rewrite(lower(training(layer), *inputs), PASS)
    assert messages(raised.report) == BOTH
    main = raised.text[: raised.text.index("func.func private")]
    assert main.count("stablehlo.composite") == 2
    assert set(re.findall(r"= stablehlo\.(\w+).*8x5x", main)) <= {"composite", "convert"}
    assert_close(run(raised.text, *inputs), in_float64(*inputs, HAS_OFFSET[layer]), BOUNDS[dtype])
    assert shp.rewrite(raised.text, PASS).text == raised.text


@pytest.mark.parametrize("shape", [(1, 5, 24), (24, 24, 24), (24,)])
def test_shapes_that_hide_which_axis_is_which(shape):
    inputs = arguments(shape=shape)
    raised = shp.rewrite(lower(training(linen), *inputs), PASS)
    assert messages(raised.report) == BOTH
    assert_close(run(raised.text, *inputs), in_float64(*inputs, False), BOUNDS["float32"])


def test_residual_blocks_add_to_the_gradient():
    def blocks(x, scale, offset):
        x = x + jnp.sin(linen(x, scale, offset))
        return x + jnp.sin(equinox(x, scale, offset))

    inputs = arguments()
    text = lower(training(blocks), *inputs)
    raised = shp.rewrite(text, PASS)
    assert messages(raised.report) == BOTH * 2
    assert_close(run(raised.text, *inputs), run(text, *inputs), 1e-5)


def root_of(x):
    return jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + EPSILON)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + EPSILON),
        lambda x: x / (jnp.sqrt(jnp.mean(x * x, -1, keepdims=True)) + EPSILON),
        lambda x: x / jnp.sqrt(jnp.mean(x * x * x, -1, keepdims=True) + EPSILON),
        lambda x: x / root_of(x).T,
        lambda x: x * root_of(x),
        lambda x: jnp.cos(x) / root_of(x),
    ],
    ids=["sum", "epsilon outside", "cube", "other rows", "product", "other tensor"],
)
def test_other_formulas_are_left_alone(function):
    assert not shp.rewrite(lower(function, normal((8, 8), "float32")), PASS).report.entries


def test_another_gradient_is_declined():
    def layer(x, scale, offset):
        return x / jax.lax.stop_gradient(root_of(x)) * scale

    [remark] = shp.rewrite(lower(training(layer), *arguments()), PASS).report.entries
    assert "used by something that is not its gradient" in remark.message


def sharded(spec):
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    specs = [spec, spec, P(), P()]
    return jax.device_put(arguments(), tuple(NamedSharding(mesh, each) for each in specs))


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_each_device_has_a_composite_for_its_own_rows():
    inputs = sharded(P("data"))
    fast = shp.optimize(training(equinox), pipeline=PASS, require=[PASS], fallback=False)
    composites = re.findall("stablehlo.composite.*", fast.lower(*inputs).as_text())
    assert len(composites) == 2 and all("(tensor<2x5x24xf32>" in line for line in composites)
    assert_close(fast(*inputs), in_float64(*inputs, True), BOUNDS["float32"])


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((8,), ("data",), axis_types=(AxisType.Explicit,))):
        inputs = jax.device_put(arguments(), (P("data"), P("data"), P(), P()))
        fast = shp.optimize(training(by_power), pipeline=PASS, fallback=False)
        assert messages(fast.report(*inputs)) == BOTH
        assert_close(fast(*inputs), in_float64(*inputs, True), BOUNDS["float32"])


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_sharded_features_are_declined():
    report = shp.optimize(training(linen), pipeline=PASS).report(*sharded(P(None, None, "model")))
    assert messages(report) == ["a dimension that it reduces is sharded"]


def test_it_needs_only_the_public_interface():
    nodes = ast.walk(ast.parse(EXAMPLE.read_text()))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if "stablehlo" in name} == {"stablehlo_passes.extend"}
