"""Results have the layouts, memory kinds, partial sums and profile names that `jax.jit` gives."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.sharding import AxisType, NamedSharding, reshard
from jax.sharding import PartitionSpec as P

import stablehlo_passes as shp
from tests.support import MARKS_UNREDUCED, normal

pytestmark = pytest.mark.each_jax

W, X = normal((4, 4), "float32"), normal((4, 4), "float32", 1)
COLUMNS = Layout((1, 0))
ENTRY_POINTS = {
    "optimize": lambda f, w: functools.partial(shp.optimize(f, fallback=False), w),
    "freeze": lambda f, w: shp.freeze(f, w, fallback=False),
}


@pytest.fixture(params=ENTRY_POINTS)
def bind(request):
    with jax.default_device(jax.devices("cpu")[0]):
        yield ENTRY_POINTS[request.param]


def stock(function, w):
    return functools.partial(jax.jit(function), w)


def two_devices(axis_type):
    return jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_layouts_of_results(bind):
    def function(w, x):
        columns = Format(COLUMNS, jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0]))
        return (
            with_layout_constraint(x * w, COLUMNS),
            with_layout_constraint(jnp.sin(w), COLUMNS),
            jax.lax.with_sharding_constraint(x + 1, columns),
            with_layout_constraint(x, COLUMNS) * 2,
        )

    for got, wanted in zip(bind(function, W)(X), stock(function, W)(X), strict=True):
        assert got.format.layout == wanted.format.layout
        assert_close(got, wanted)


def test_the_layout_of_a_gradient(bind):
    def function(w, x):
        return (with_layout_constraint(x, COLUMNS) * w).sum()

    got, wanted = (jax.grad(f(function, W))(X) for f in (bind, stock))
    assert got.format.layout == wanted.format.layout
    assert_close(got, wanted)


def test_memory_kinds(bind):
    def function(w, x):
        y = jnp.sin(jax.device_put(w["offloaded"], jax.memory.Space.Device)) * x
        return y, jax.device_put((y, -w["near"]), jax.memory.Space.Host), w["offloaded"]

    host = NamedSharding(two_devices(AxisType.Auto), P(), memory_kind="pinned_host")
    w = {"offloaded": jax.device_put(W, host), "near": W}
    results = (jax.tree.leaves(f(function, w)(X)) for f in (bind, stock))
    for got, wanted in zip(*results, strict=True):
        assert got.sharding.memory_kind == wanted.sharding.memory_kind
        assert_close(got, wanted)


def unreduced_product(a, b):
    return jnp.dot(a, b, out_sharding=P(None, None, unreduced={"data"}))


@pytest.mark.parametrize("outside", [lambda f: f, jax.jit], ids=["alone", "under jit"])
def test_unreduced_and_reduced_values(bind, outside):
    def function(w, x):
        gradient = jax.grad(lambda w: (x @ w).sum())(w["reduced"])
        of_weights = unreduced_product(w["rows"].T, w["rows"])
        summed = reshard(w["unreduced"] + w["unreduced"], P())
        return gradient, gradient + of_weights, of_weights, summed, x @ jnp.sin(w["reduced"])

    with jax.set_mesh(two_devices(AxisType.Explicit)):
        rows, x = jax.device_put((W, X), P("data"))
        w = {
            "rows": rows,
            "reduced": jax.device_put(W, P(None, None, reduced={"data"})),
            "unreduced": unreduced_product(rows.T, rows),
        }
        # An outer `jit` can't close over an unreduced array.
        actual = outside(lambda w, x: bind(function, w)(x))(w, x)
        gradient, square = np.outer(X.sum(0), np.ones(4)), W.T @ W
        values = gradient, gradient + square, square, 2 * square, X @ np.sin(W)
        for got, wanted, value in zip(actual, stock(function, w)(x), values, strict=True):
            assert jax.typeof(got) == jax.typeof(wanted)
            assert_close(reshard(got, P()), value)


def test_an_outer_grad_gives_an_unreduced_gradient(bind):
    with jax.set_mesh(two_devices(AxisType.Explicit)):
        w = jax.device_put(W, P(None, None, reduced={"data"}))
        x = jax.device_put(X, P("data"))
        gradient = jax.grad(lambda w: bind(lambda w, x: (x @ w).sum(), w)(x))(w)
        assert jax.typeof(gradient).sharding.spec.unreduced == {"data"}
        assert_close(reshard(gradient, P()), np.outer(X.sum(0), np.ones(4)))


def test_an_outer_grad_of_an_unreduced_result(bind):
    def loss(w, x):
        return reshard(bind(lambda w, x: unreduced_product(x.T, w), w)(x), P()).sum()

    with jax.set_mesh(two_devices(AxisType.Explicit)):
        gradient = jax.grad(loss)(*jax.device_put((W, X), P("data")))
        assert_close(gradient, np.outer(X.sum(1), np.ones(4)))


def test_freeze_says_that_unreduced_work_stays():
    with jax.set_mesh(two_devices(AxisType.Explicit)):
        w = jax.device_put(W, P("data"))
        serve = shp.freeze(lambda w, x: reshard(unreduced_product(w.T, w), P()) + x, w)
        assert ("its result is unreduced" in str(serve.report(X))) == MARKS_UNREDUCED
        assert_close(serve(X), W.T @ W + X)


def test_stored_weights_stay_sharded_under_an_explicit_mesh():
    with jax.set_mesh(two_devices(AxisType.Explicit)):
        serve = shp.freeze(lambda w, x: jnp.sin(w) * x, jax.device_put(W, P("data")))
        assert_close(serve(X), np.sin(W) * X)
        [stored] = serve.lower(X).compile().input_shardings[0][0][1]
        assert stored.shard_shape(W.shape) == (2, 4)


@pytest.mark.parametrize("is_input_sharded", [False, True])
def test_a_sharding_constraint_on_weights_that_are_on_one_device(bind, is_input_sharded):
    rows = NamedSharding(two_devices(AxisType.Auto), P("data"))

    def function(w, x):
        return jnp.sin(jax.lax.with_sharding_constraint(w * 2, rows)) * x

    result = bind(function, W)(jax.device_put(X, rows) if is_input_sharded else X)
    assert result.sharding.is_equivalent_to(rows, 2)
    assert_close(result, np.sin(2 * W) * X)


def test_ops_have_the_names_that_jit_gives_them():
    @jax.jit
    def block(x):
        with jax.named_scope("loop"):
            x = jax.lax.fori_loop(0, 9, lambda _, x: jax.nn.silu(x), x)
        return jax.shard_map(jnp.cos, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(x)

    def function(w, x):
        for name in ("first", "second"):
            with jax.named_scope(name):
                x = jnp.tanh(block(x) @ w)
        return x

    def names(lowered):
        text = lowered.compile().as_text()
        return set(re.findall(r'(?:exponential|cosine|tanh|dot)\(.*op_name="([^"]*)"', text))

    mesh = two_devices(AxisType.Auto)
    expected = names(jax.jit(function).lower(W, X))
    assert len(expected) == 8
    assert names(shp.optimize(function).lower(W, X)) == expected
    assert names(shp.freeze(function, W).lower(X)) == expected


def test_a_name_that_is_not_utf_8_is_inlined():
    result = shp.rewrite(
        r"""
        func.func @main(%x: tensor<f32>) -> tensor<f32> {
          %y = call @inner(%x) : (tensor<f32>) -> tensor<f32> loc("outer\FF"("a.py":1:1))
          return %y : tensor<f32>
        }
        func.func private @inner(%x: tensor<f32>) -> tensor<f32> {
          %y = stablehlo.sine %x : tensor<f32> loc("sin:"("inner/sin"("b.py":2:2)))
          return %y : tensor<f32>
        }""",
        "simplify",
    )
    text = result.module.operation.get_asm(enable_debug_info=True)
    assert re.search(r'"outer[^"]+/inner/sin"', text) and '"sin:"' in text
