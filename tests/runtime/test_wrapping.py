"""Wrapping a function again: what is shared, what is not, and what is freed."""

import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.pipelines import PASSES
from tests.fake_passes import SineToCosine

X = np.float32([0.5, 1, 2])
pytestmark = [pytest.mark.each_jax, pytest.mark.usefixtures("fake_passes")]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("wrap", [shp.optimize, jax.jit, lambda f: shp.optimize(jax.jit(f))])
def test_a_wrapper_is_not_taken_for_what_it_wraps(wrap):
    inner = wrap(lambda x: x + 1)
    getattr(inner, "check", inner.lower)(X)

    @functools.wraps(inner)
    def wrapper(x):
        return jnp.sin(inner(x))

    wrapper.lower, wrapper.trace = inner.lower, inner.trace
    fast = shp.optimize(wrapper, pipeline="sine-to-cosine")
    assert_close(fast.lower(X).compile()(X), np.cos(X + 1))
    assert fast.report(X).rewrites() and fast.__wrapped__ is wrapper
    assert shp.optimize(wrapper).check(X).agrees


def test_wrapping_again_neither_traces_nor_rewrites(fake_passes):
    traces = []

    def function(x):
        traces.append(x.shape)
        return jnp.sin(x)

    for _ in range(3):
        assert_close(shp.optimize(function, pipeline="record")(X), np.sin(X))
        gc.collect(1)
    assert len(traces) == len(fake_passes.recorded) == 1
    for _ in range(2):
        assert shp.optimize(function, pipeline="record").report(X).rewrites("record")


def test_other_options_get_their_own_program():
    def function(x, power=1):
        return jnp.sin(x) ** power

    for _ in range(2):
        assert_close(shp.optimize(function)(X), np.sin(X))
        assert_close(shp.optimize(function, pipeline="sine-to-cosine")(X), np.cos(X))
        assert_close(shp.optimize(function, static_argnums=1)(X, 2), np.sin(X) ** 2)
        assert shp.optimize(function, target="cuda:sm_80").report(X).target == "cuda:sm_80"
        with pytest.raises(shp.Error, match="is required"):
            shp.optimize(function, require=["sine-to-cosine"])(X)


def test_another_environment_or_plugin_gets_its_own_program(fake_passes, monkeypatch):
    def run():
        return shp.optimize(function, pipeline="record")(X)

    def function(x):
        return jnp.sin(x)

    run()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    run()
    assert len(fake_passes.recorded) == 2
    monkeypatch.setitem(PASSES, "record", SineToCosine)
    assert_close(run(), np.cos(X))


@dataclasses.dataclass
class Scale:
    """It has no hash."""

    factor: float

    def __call__(self, x):
        return x * self.factor


def test_bound_methods_and_objects_without_a_hash():
    class Model:
        def apply(self, x):
            return x * 2

    model = Model()
    first, second = shp.optimize(model.apply), shp.optimize(model.apply).__call__
    del first
    gc.collect(1)
    assert_close(second(X), 2 * X)
    scale = Scale(2.0)
    for scale.factor in (2.0, 3.0):
        assert_close(shp.optimize(scale)(X), X * scale.factor)


def test_a_function_and_what_it_closes_over_are_freed():
    def use(jit):
        weights = jnp.arange(3.0)

        def function(x):
            return x * weights

        jit(function)(X)
        jit(function).lower(X)
        return weakref.ref(function), weakref.ref(weights)

    references = use(shp.optimize) + use(jax.jit)
    gc.collect()
    function, weights, _, weights_under_jit = (reference() for reference in references)
    assert function is None and (weights is None or weights_under_jit is not None)


@pytest.fixture
def compiles():
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_freezing_new_weights_neither_traces_nor_compiles(compiles):
    traces = []

    def function(w, x):
        traces.append(x.shape)
        return jnp.log(w) * x

    first = shp.freeze(function, X)
    first(X)
    assert compiles
    compiles.clear()
    assert_close(shp.freeze(function, X + 1)(X), np.log(X + 1) * X)
    assert_close(first(X), np.log(X) * X)
    assert len(traces) == 1 and not compiles
    with jax.debug_nans():
        first(X)
        with pytest.raises(FloatingPointError, match="encountered in log"):
            shp.freeze(function, -X)(X)


def test_weights_that_are_rewritten_otherwise_get_their_own_program(monkeypatch):
    class IfNegative(SineToCosine):
        def rewrite(self, op, context):
            [weights] = context.module.frozen_arguments.values()
            return super().rewrite(op, context) if np.asarray(weights)[0] < 0 else None

    def function(w, x):
        return jnp.sin(w) + jnp.sin(x)

    monkeypatch.setitem(PASSES, IfNegative.name, IfNegative)
    for w, wave in ((X, np.sin), (-X, np.cos), (2 * X, np.sin)):
        serve = shp.freeze(function, w, pipeline=IfNegative.name, fallback=False)
        assert_close(serve(X), wave(w) + wave(X))


def test_signatures_that_differ_only_in_their_callbacks_are_kept_apart():
    def function(w, x, factor):
        return jax.pure_callback(lambda x: np.asarray(x) * factor, x, x) + w

    for factor in (2, 3, 2):
        assert_close(shp.freeze(function, X, static_argnums=2)(X, factor), X * (factor + 1))


@pytest.mark.parametrize("wrap", [shp.optimize, lambda f: shp.freeze(f, X)])
def test_clear_cache(wrap):
    factors = [2]
    subject = wrap(lambda *arrays: arrays[-1] * factors[0])
    assert_close(subject(X), 2 * X)
    factors[0] = 3
    assert_close(subject(X), 2 * X)
    subject.clear_cache()
    assert_close(subject(X), 3 * X)


def test_frozen_weights_are_freed_without_the_cycle_collector():
    weights = jnp.asarray(X)
    serve, reference = shp.freeze(lambda w, x: jnp.exp(w) * x, weights), weakref.ref(weights)
    gc.disable()
    try:
        serve(X).block_until_ready()
        del serve, weights
        assert reference() is None
    finally:
        gc.enable()
