"""Every entry point acts as `jax.jit` does under each of JAX's configuration contexts."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType

import stablehlo_passes as shp
from tests.support import normal

pytestmark = [pytest.mark.slow, pytest.mark.each_jax]

X = normal((4, 4), "float32")
PARAMS = {"w": normal((4, 4), "float32", 1), "fine": np.ones(4) + 1e-9, "gain": 2.0}


def model(params, x):
    """Its results depend on x64, on the generator's settings, and on implicit promotions."""
    noise = jax.random.bits(jax.random.key(0), x.shape, np.uint8).astype(x.dtype)
    y = x @ jnp.tanh(params["w"] * params["gain"]) + noise
    return y, y[:1, :1] * 0 + ((params["fine"] - 1) * 1e9)[None].astype(x.dtype), -params["fine"]


def mesh(axis_type, first=0):
    devices = jax.devices("cpu")[first : first + 2]
    return jax.set_mesh(jax.make_mesh((2,), ("rows",), (axis_type,), devices=devices))


CONTEXTS = {
    "none": contextlib.nullcontext,
    "checking_leaks": jax.checking_leaks,
    "debug_infs": jax.debug_infs,
    "debug_key_reuse": lambda: jax.debug_key_reuse(True),
    "debug_nans": jax.debug_nans,
    "default_device": lambda: jax.default_device(jax.devices("cpu")[1]),
    "default_matmul_precision": lambda: jax.default_matmul_precision("highest"),
    "default_prng_impl": lambda: jax.default_prng_impl("rbg"),
    "disable_jit": jax.disable_jit,
    "enable_checks": lambda: jax.enable_checks(True),
    "enable_x64": jax.enable_x64,
    "ensure_compile_time_eval": jax.ensure_compile_time_eval,
    "named_scope": lambda: jax.named_scope("outer"),
    "no_execution": lambda: jax.no_execution(True),
    "no_tracing": lambda: jax.no_tracing(True),
    "numpy_dtype_promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "numpy_rank_promotion": lambda: jax.numpy_rank_promotion("raise"),
    "set_mesh auto": lambda: mesh(AxisType.Auto),
    "set_mesh auto elsewhere": lambda: mesh(AxisType.Auto, first=2),
    "set_mesh explicit": lambda: mesh(AxisType.Explicit),
    "threefry_partitionable": lambda: jax.threefry_partitionable(False),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "xla_metadata": lambda: set_xla_metadata(tag="mine"),
}


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module")
def subjects():
    """Made outside the contexts and shared by them, so that a stale cache would show."""
    return jax.jit(model), shp.optimize(model, fallback=False), shp.freeze(model, PARAMS)


def outcome(context, action):
    try:
        with context():
            return action()
    except Exception as error:
        return type(error)


def assert_same(actual, expected):
    if isinstance(expected, type) or isinstance(actual, type):
        assert actual is expected
        return
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if isinstance(wanted, jax.Array):
            assert (got.devices(), got.committed) == (wanted.devices(), wanted.committed)
            np.testing.assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize("name", CONTEXTS)
def test_each_entry_point(subjects, name):
    stock, fast, serve = subjects
    under, x = functools.partial(outcome, CONTEXTS[name]), jnp.asarray(X)
    # The guard would stop `jax.jit` at the NumPy weights, which `freeze` has moved by then.
    params = jax.device_put(PARAMS) if name == "transfer_guard" else PARAMS

    expected = under(lambda: stock(params, x))
    assert_same(under(lambda: fast(params, x)), expected)
    assert_same(under(lambda: serve(x)), expected)
    compiled = under(lambda: stock.lower(params, x).compile()(params, x))
    assert_same(under(lambda: fast.lower(params, x).compile()(params, x)), compiled)
    if name == "no_tracing":
        return

    shapes = under(lambda: stock.lower(params, x).out_info)
    for subject, arguments in ((fast, (params, x)), (serve, (x,))):
        with CONTEXTS[name]():
            assert_same(subject.lower(*arguments).out_info, shapes)
            assert_same(subject.trace(*arguments).out_info, shapes)
            assert_same(subject.eval_shape(*arguments), shapes)
            report = subject.report(*arguments)
            assert ("jit is disabled" in str(report)) == (name == "disable_jit")
            assert name == "no_execution" or subject.check(*arguments).agrees


@pytest.mark.parametrize("name", sorted(CONTEXTS.keys() - {"no_tracing"}))
def test_rewrite(subjects, name):
    stock, (params, x) = subjects[0], jax.device_put((PARAMS, X))
    with CONTEXTS[name]():
        exported = jax.export.export(stock, platforms=["cpu"])(params, x)
        rewritten = shp.rewrite(exported).exported
    under = functools.partial(outcome, CONTEXTS[name])
    assert_same(under(lambda: rewritten.call(params, x)), under(lambda: exported.call(params, x)))


def entry_points(function, w):
    return [
        functools.partial(jax.jit(function), w),
        functools.partial(shp.optimize(function), w),
        shp.freeze(function, w),
    ]


def reuses_a_key(w, x):
    key = jax.random.key(x[0, 0].astype(int))
    return jax.random.normal(key) + jax.random.uniform(key)


_leaked = []


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("debug_nans", lambda w, x: x + jnp.log(-abs(w)), r"\(nan\) encountered in log"),
        ("debug_infs", lambda w, x: x + jnp.exp(abs(w) + 99), r"\(inf\) encountered in exp"),
        ("numpy_rank_promotion", lambda w, x: x + w[0], "rank_promotion"),
        ("numpy_dtype_promotion", lambda w, x: x + w.astype("float16"), "implicit dtype promotion"),
        ("debug_key_reuse", reuses_a_key, "already consumed"),
        ("checking_leaks", lambda w, x: _leaked.append(x + w), "Leaked trace"),
        ("no_tracing", lambda w, x: x + w, "no_tracing"),
    ],
)
def test_a_guard_stops_what_it_stops_under_jit(name, function, message):
    w, x = jnp.asarray(X), jnp.asarray(X)
    for call in entry_points(function, w):
        with CONTEXTS[name](), pytest.raises(Exception, match=message):
            call(x)
        _leaked.clear()


def test_guards_on_a_warm_call():
    w, x = jnp.asarray(X), jnp.abs(X)
    for call in entry_points(lambda w, x: jnp.log(x) + jnp.where(x > 9, jnp.log(-abs(w)), 0), w):
        call(x)
        with jax.no_tracing(True), jax.transfer_guard("disallow"):
            result = call(x)
        np.testing.assert_allclose(result, np.log(x), rtol=1e-5, atol=1e-6)
        with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed"):
            call(X)
        with jax.debug_nans():
            call(x)  # The NaN on the weights reaches no result.
            with pytest.raises(FloatingPointError, match="encountered in log"):
                call(-x)
