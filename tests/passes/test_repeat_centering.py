import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from tests.passes.less_work import on_a_mesh, sharded_report
from tests.support import in_float64, normal, relative_error

pytestmark = pytest.mark.each_jax

PASS = "repeat-centering"


def loss(scale, x, axis=-1, **options):
    variables = {"params": {"scale": scale}}
    norm = nn.BatchNorm(False, axis, use_bias=False, dtype=x.dtype, **options)
    y, _ = norm.apply(variables, x, mutable=True)
    return (jnp.sin(y) * jnp.cos(x)).sum()


def gradient(**options):
    return jax.grad(lambda scale, x: loss(scale, x, **options), (0, 1))


def optimized(function):
    return shp.optimize(function, target="cpu", fallback=False)


@pytest.mark.parametrize("axis", [1, 3])
def test_the_gradient_is_right_and_the_centered_tensor_is_not_stored(axis):
    step = gradient(axis=axis)
    arguments = normal((32,), "float32"), normal((4, 32, 32, 32), "float32", 1) + 1
    fast = optimized(step)
    assert len(fast.report(*arguments).rewrites(PASS)) == 1
    for actual, expected in zip(fast(*arguments), in_float64(step, *arguments), strict=True):
        assert relative_error(actual, expected) < 2e-5
    ours, theirs = (
        each.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        for each in (fast, jax.jit(step))
    )
    assert ours <= theirs


def test_a_nan_stays_in_its_channel():
    scale, x = np.ones(32, np.float32), np.array(normal((4, 32, 32, 32), "float32"))
    x[1, 2, 3, 4] = np.nan
    d_scale, _ = optimized(gradient())(scale, x)
    assert np.flatnonzero(np.isnan(d_scale)).tolist() == [4]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (loss, (4, 32, 32, 32)),
        (gradient(), (4, 8, 8, 32)),
        (gradient(use_fast_variance=False), (4, 32, 32, 32)),
    ],
)
def test_inference_a_small_tensor_and_one_with_more_readers_stay(function, shape):
    arguments = (jax.ShapeDtypeStruct(x, "float32") for x in (shape[-1:], shape))
    assert not optimized(function).report(*arguments).rewrites(PASS)


def test_a_sharded_batch_needs_no_more_collectives():
    values = normal((4,), "float32"), normal((8, 4, 4, 4), "float32")
    report = sharded_report(f"simplify,{PASS}", gradient(), *on_a_mesh(values, [(), ("data",)]))
    assert report.rewrites(PASS)


@pytest.mark.parametrize("pinned", ["centered", "output"])
def test_a_tensor_that_changes_its_sharding_in_the_norm_stays_stored(pinned):
    values = (normal(shape, "float32") for shape in [(64,), (16, 8, 64), (16, 8, 64)])
    scale, x, dy = on_a_mesh(values, [(), ("data",), (None, None, "data")])

    def pin(name, value):
        return jax.lax.with_sharding_constraint(value, dy.sharding) if name == pinned else value

    def norm(scale, x):
        mean = x.mean((0, 1))
        factor = jax.lax.rsqrt((x * x).mean((0, 1)) - mean * mean + 1e-5) * scale
        return pin("output", pin("centered", x - mean) * factor)

    def step(scale, x, dy):
        y, pull = jax.vjp(norm, scale, x)
        return y, pull(dy)

    [decline] = sharded_report(f"simplify,{PASS}", step, scale, x, dy).declines(PASS)
    assert "sharded differently" in decline.message
