"""`optimize` in the place of another library's `jit`."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import stablehlo_passes as shp

pytestmark = pytest.mark.each_jax

X = np.ones((2, 4), np.float32)


@pytest.fixture(scope="module")
def linear():
    return nnx.Linear(4, 4, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))


def gradients_of(model, x):
    return nnx.grad(lambda model: model(x).sum())(model)


def train(model, optimizer, x):
    optimizer.update(model, gradients_of(model, x))


def test_a_lost_update_is_a_warning_at_the_function(linear):
    optimizer = nnx.Optimizer(linear, optax.sgd(0.1), wrt=nnx.Param)
    expected = r"changes 3 NNX variable\(s\).*args\[0\]\.bias.*Keep nnx\.jit.*enable\(\)"
    with pytest.warns(RuntimeWarning, match=expected) as caught:
        shp.optimize(train).trace(linear, optimizer, X)
    assert (caught[0].filename, caught[0].lineno) == (__file__, train.__code__.co_firstlineno)


@pytest.mark.parametrize("transformation", [nnx.jit, nnx.remat])
def test_also_inside_a_transformation(linear, transformation):
    optimizer = nnx.Optimizer(linear, optax.sgd(0.1), wrt=nnx.Param)
    with pytest.warns(RuntimeWarning, match="changes 3 NNX"):
        shp.optimize(transformation(train)).trace(linear, optimizer, X)


def test_the_gradient_of_scanned_and_checkpointed_layers_changes_nothing():
    layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0))
    )

    def loss(layers, x):
        return nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)(x, layers).sum()

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert shp.optimize(nnx.grad(loss)).eval_shape(layers, X).kernel.shape == (2, 4, 4)


def test_the_count_of_a_random_stream_is_lost_too():
    with pytest.warns(RuntimeWarning, match=r"such as rngs\.default\.count"):
        shp.optimize(lambda rngs: rngs()).trace(rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda model, optimizer, x: model(x),
        lambda model, optimizer, x: gradients_of(model, x),
        lambda model, optimizer, x: nnx.jit(lambda model: model(x))(model),
        lambda model, optimizer, x: nnx.remat(lambda model: model(x))(model),
        lambda model, optimizer, x: nnx.vmap(lambda m, x: m(x), in_axes=(None, 0))(model, x),
        lambda model, optimizer, x: nnx.scan(lambda m, x: (m, m(x)))(model, x)[1],
        lambda model, optimizer, x: train(model, optimizer, x) or (model, optimizer),
        lambda model, optimizer, x: train(model, optimizer, x) or nnx.state((model, optimizer)),
    ],
    ids=["call", "grad", "jit", "remat", "vmap", "scan", "returned", "state returned"],
)
def test_no_warning_where_nothing_is_lost(linear, function):
    optimizer = nnx.Optimizer(linear, optax.sgd(0.1), wrt=nnx.Param)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert shp.optimize(function).trace(linear, optimizer, X).out_info is not None


@pytest.mark.parametrize("method", ["__call__", "report", "lower", "check"])
def test_the_error_on_an_equinox_module_names_enable(method):
    with pytest.raises(TypeError) as raised:
        getattr(shp.optimize(lambda f, x: f(x)), method)(eqx.nn.Lambda(jnp.tanh), X)
    assert "abstract array" in str(raised.value)
    assert str(raised.value).count("Keep eqx.filter_jit, and call stablehlo_passes.enable()") == 1


def test_any_other_bad_argument_has_jaxs_own_error():
    with pytest.raises(TypeError) as raised:
        shp.optimize(lambda x: x)("text")
    assert "enable" not in str(raised.value)


@pytest.mark.parametrize(
    "call",
    [
        lambda: shp.optimize(jnp.sin, axis_name="batch"),
        lambda: shp.optimize(jnp.sin, "batch"),
        lambda: shp.optimize(in_axes=(0, None)),
        lambda: shp.optimize(lambda x: jax.lax.pmean(x, "batch"))(X),
    ],
)
def test_the_errors_on_pmaps_arguments_name_enable(call):
    with pytest.raises((TypeError, NameError)) as raised:
        call()
    assert "Keep jax.pmap, and call stablehlo_passes.enable()" in str(raised.value)


def test_assigning_it_to_jax_jit_names_enable(monkeypatch):
    monkeypatch.setattr(jax, "jit", shp.optimize)
    with pytest.raises(shp.Error, match=r"enable\(\)"):
        jax.jit(lambda x: x)


def test_rewrite_takes_each_librarys_lowering(linear):
    lowerings = [
        nnx.jit(lambda model, x: model(x).T.T).lower(linear, X),
        eqx.filter_jit(lambda f, x: f(x).T.T).lower(eqx.nn.Lambda(jnp.tanh), jnp.asarray(X)),
        jax.pmap(lambda x: x.T.T).lower(X[None]),
    ]
    for lowered in lowerings:
        assert "transpose" in lowered.as_text()
        assert "transpose" not in shp.rewrite(lowered, "simplify").text
