from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stablehlo_passes as shp
from stablehlo_passes.io import reading
from stablehlo_passes.ir.ops import Convolution, Transpose
from tests.support import in_float64, lower, normal, relative_error, run

PIPELINE = "canonicalize-convolutions,simplify"


def canonicalized(function, *arguments):
    """Checks the results, and gives the shapes that are still transposed."""
    before = lower(function, *arguments)
    after = shp.rewrite(before, PIPELINE, target="cpu").text
    for new, old in zip(run(after, *arguments), run(before, *arguments), strict=True):
        assert relative_error(new, old) < 1e-5
    assert after.count("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]") == after.count(".convolution")
    assert shp.rewrite(after, PIPELINE, target="cpu").text == after
    return sorted(op.operand.shape for op in reading.read(after).find(Transpose))


def conv(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def batch_norm(x):
    return (x - x.mean((0, 2, 3), keepdims=True)) * lax.rsqrt(x.var((0, 2, 3)) + 1)[:, None, None]


def pool(x, init, combine):
    return lax.reduce_window(x, init, combine, (1, 1, 3, 2), (1, 1, 1, 1), "SAME")


BETWEEN_LAYERS = {
    "bias and relu": lambda x, w: jax.nn.relu(x + jnp.arange(4.0).reshape(1, 4, 1, 1)),
    "batch norm": lambda x, w: batch_norm(x),
    "channel norm": lambda x, w: jax.nn.standardize(x, axis=1),
    "max pool": lambda x, w: pool(x, -np.inf, lax.max),
    "average pool": lambda x, w: pool(x, 0.0, lax.add) / pool(jnp.ones_like(x), 0.0, lax.add),
    "pad and crop": lambda x, w: jnp.pad(x, ((0, 0), (0, 0), (1, 0), (0, 2)))[:, :, :-1, 2:],
    "residual": lambda x, w: x + conv(jnp.tanh(x), w),
    "concatenation": lambda x, w: jnp.concatenate([x[:, :1], conv(x, w)[:, 1:]], axis=1),
    "gate": lambda x, w: x * jax.nn.sigmoid(conv(x.mean((2, 3), keepdims=True), w)),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("between", BETWEEN_LAYERS)
def test_only_the_ends_and_the_weights_are_transposed(between, batch):
    def network(x, first, w):
        step = BETWEEN_LAYERS[between]
        return conv(step(conv(step(conv(x, first), w), w), w), w)

    shapes = [(batch, 3, 5, 6), (4, 3, 3, 3), (4, 4, 3, 3)]
    arguments = [normal(shape, "float32") / 3 for shape in shapes]
    assert canonicalized(network, *arguments) == sorted([*shapes, (batch, 5, 6, 4)])


def test_equinox_layers_under_vmap():
    key = jax.random.key(0)
    layers = [
        eqx.nn.Conv2d(3, 4, 3, key=key),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Conv2d(4, 5, 2, key=key),
        eqx.nn.AvgPool2d(2),
        eqx.nn.Conv2d(5, 6, 2, key=key),
    ]
    weights, rest = eqx.partition(eqx.nn.Sequential(layers), eqx.is_array)
    x = normal((2, 3, 12, 14), "float32")
    assert len(canonicalized(lambda w, x: jax.vmap(eqx.combine(w, rest))(x), weights, x)) == 3 + 2


def test_gradients_keep_their_values():
    def loss(x, w):
        return jnp.sum(conv(pool(batch_norm(conv(x, w)), -np.inf, lax.max), w) ** 2)

    assert canonicalized(
        jax.grad(loss, (0, 1)), *(normal(s, "float32") for s in [(2, 4, 5, 6), (4, 4, 3, 3)])
    )


def test_default_keeps_the_forms_of_backward_convolutions_on_cuda():
    gradient = jax.grad(lambda x, w: jnp.sum(conv(x, w) ** 2), (0, 1))
    before = lower(gradient, normal((2, 16, 5, 6)), normal((16, 16, 3, 3)))

    def forms(text):
        return [(op.dims, str(op.rhs.producer)) for op in reading.read(text).find(Convolution)]

    assert forms(shp.rewrite(before, "default", target="cuda").text) == forms(before)


@pytest.mark.parametrize("numbers", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "CWNH")], ids=str)
def test_a_pointwise_convolution_and_its_input_s_gradient_become_products(numbers):
    sizes = {"N": 2, "H": 3, "W": 5, "C": 4}, {"H": 1, "W": 1, "I": 4, "O": 6}
    x, w = (
        normal([size[axis] for axis in axes], "float32")
        for size, axes in zip(sizes, numbers, strict=False)
    )

    def layer(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=numbers)

    step = jax.grad(lambda x, w: jnp.sin(layer(x, w)).sum(), (0, 1))
    text = shp.rewrite(lower(step, x, w), "canonicalize-convolutions{pointwise-as-matmul}").text
    assert (text.count(".dot_general"), text.count(".convolution")) == (2, 1)
    assert max(map(relative_error, run(text, x, w), in_float64(step, x, w))) < 2e-6


@pytest.mark.parametrize(
    ("image", "kernel", "dtype", "is_rewritten"),
    [
        ((1, 32, 16, 16), (32, 32, 3, 3), "float32", True),
        ((1, 3, 32, 32), (16, 3, 3, 3), "float32", True),
        ((1, 1, 256, 256), (1, 1, 3, 3), "float32", False),
        ((1, 8, 64, 64), (64, 8, 1, 1), "float32", False),
        ((1, 64, 1, 1), (64, 64, 3, 3), "float32", False),
        ((1, 4, 16, 16, 16), (4, 4, 3, 3, 3), "float32", False),
        ((1, 8, 32, 32), (8, 8, 3, 3), "int32", False),
    ],
    ids=["wide", "stem", "stencil", "narrow 1x1", "one pixel", "narrow volume", "narrow integers"],
)
def test_default_for_a_cpu_takes_only_what_measured_faster(image, kernel, dtype, is_rewritten):
    def each(xs, w):
        return lax.map(lambda x: lax.conv(x, w, (1,) * (x.ndim - 2), "SAME"), xs)

    text = lower(each, np.ones((2, *image), dtype), np.ones(kernel, dtype))
    report = shp.rewrite(text, target="cpu").report
    assert bool(report.rewrites("canonicalize-convolutions")) == is_rewritten


@pytest.mark.each_jax
@pytest.mark.parametrize("groups", [1, 16], ids=["dense", "depthwise"])
@pytest.mark.usefixtures("every_rewrite_pays")
def test_in_a_loop_an_infinite_weight_spoils_no_border(groups):
    def each(xs, w):
        layer = partial(lax.conv_general_dilated, feature_group_count=groups)
        return lax.map(lambda x: layer(x, w, (1, 1), "SAME"), xs)

    xs, w = normal((2, 1, 16, 12, 12), "float32"), normal((16, 16 // groups, 3, 3), "float32", 1)
    fast = shp.optimize(each, target="cpu", fallback=False)
    assert {entry.pass_name for entry in fast.report(xs, w).rewrites()} - {"simplify"}
    w[0, 0, 0, 0] = 0
    expected = in_float64(each, xs, w)
    assert relative_error(fast(xs, w), expected) < 1e-6
    w[0, 0, 0, 0] = np.inf  # For the first row of results, this tap lies in the padding.
    assert relative_error(fast(xs, w)[:, :, 0, 0], expected[:, :, 0, 0]) < 1e-6


def test_the_guard_against_infinite_weights_adds_no_communication():
    def step(w, xs):
        return jax.grad(lambda w: lax.map(lambda x: jnp.sin(conv(x, w)), xs).sum())(w)

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    w, xs = normal((16, 16, 3, 3), "float32") / 8, normal((2, 4, 16, 12, 12), "float32", 1)
    xs = jax.device_put(xs, jax.NamedSharding(mesh, jax.P(None, "data")))
    fast = shp.optimize(step, target="cpu", fallback=False)
    assert len(fast.report(w, xs).rewrites("canonicalize-convolutions")) == 1
    [remark] = fast.report(w, xs).declines("canonicalize-convolutions")  # The filter's gradient.
    assert "would add communication" in remark.message
    ours, stock = (f.lower(w, xs).compile().as_text() for f in (fast, jax.jit(step)))
    for name in " all-reduce(", " all-gather(", " all-to-all(", " collective-permute(":
        assert ours.count(name) <= stock.count(name)
    assert relative_error(fast(w, xs), jax.jit(step)(w, xs)) < 1e-5
