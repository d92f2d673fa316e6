"""`raise-batch-norm` on hand-written code, alone and followed by the lowering."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stablehlo_passes as shp
from tests.batch_norm.checking import INFERENCE, TRAINING, TRAINING_AND_GRAD, check, remarks
from tests.support import lower, normal, relative_error, run

pytestmark = [pytest.mark.slow, pytest.mark.each_jax]

SHAPE = 4, 3, 5, 8
BATCH = 0, 1, 2


def arguments(shape=SHAPE, axis=-1):
    """x, scale, offset, and a cotangent."""
    shapes = shape, shape[axis], shape[axis], shape
    return [normal(each, "float32", seed) for seed, each in enumerate(shapes)]


def with_gradients(function, argnums=(0, 1, 2)):
    def loss(x, scale, offset, weights):
        return (function(x, scale, offset) * weights).sum()

    return jax.value_and_grad(loss, argnums)


def two_pass(x, scale, offset, axis=-1):
    batch = tuple(dim for dim in range(x.ndim) if dim != axis % x.ndim)
    scale, offset = (jnp.expand_dims(vector, batch) for vector in (scale, offset))
    centered = x - x.mean(batch, keepdims=True)
    return centered / jnp.sqrt(x.var(batch, keepdims=True) + 1e-5) * scale + offset


def one_pass(x, scale, offset):
    mean = x.mean(BATCH)
    variance = jnp.maximum((x * x).mean(BATCH) - mean**2, 0)
    return (x - mean) * (lax.rsqrt(variance + 1e-3) * scale) + offset


def flattened_statistics(x, scale, offset):
    rows = x.reshape(-1, x.shape[-1])
    return scale * (x - rows.mean(0)) / jnp.sqrt(rows.var(0) + 1e-5) + offset


def reciprocal_count(x, scale, offset):
    weight = 1 / (x.size // x.shape[-1])
    centered = x - x.sum(BATCH) * weight
    return centered * ((centered**2).sum(BATCH) * weight + 1e-5) ** -0.5 * scale + offset


def standardized(x):
    return (x - x.mean(BATCH)) * lax.rsqrt(x.var(BATCH) + 1e-5)


def with_own_vjp(x, scale, offset, edit=lambda dx: dx, projection=1.0):
    @jax.custom_vjp
    def norm(x, scale, offset):
        return forward(x, scale, offset)[0]

    def forward(x, scale, offset):
        inverse = lax.rsqrt(x.var(BATCH) + 1e-5)
        unit = (x - x.mean(BATCH)) * inverse
        return unit * scale + offset, (unit, inverse, scale)

    def backward(saved, dy):
        unit, inverse, scale = saved
        along = unit * edit((dy * unit).mean(BATCH)) * projection
        dx = scale * inverse * (dy - dy.mean(BATCH) - along)
        return dx, (dy * unit).sum(BATCH), dy.sum(BATCH)

    norm.defvjp(forward, backward)
    return norm(x, scale, offset)


SPELLINGS = {
    "two passes": two_pass,
    "one pass": one_pass,
    "flattened statistics": flattened_statistics,
    "reciprocal count and a power": reciprocal_count,
    "its own vjp": with_own_vjp,
    "no epsilon": lambda x, g, b: (x - x.mean(BATCH)) / x.std(BATCH) * g + b,
    "no scale": lambda x, g, b: standardized(x) + b,
    "no offset": lambda x, g, b: standardized(x) * g,
    "neither": lambda x, g, b: standardized(x),
    "computed scale": lambda x, g, b: standardized(x) * (1 + g) - b,
    "constant scale": lambda x, g, b: standardized(x) * 0.3 + 2,
    "scalar scale": lambda x, g, b: standardized(x) * g[0] + b,
    "a second scale": lambda x, g, b: one_pass(x, g, b) * b,
    "transposed": lambda x, g, b: two_pass(x.transpose(0, 3, 1, 2), g, b, 1).transpose(0, 2, 3, 1),
    "beside a skip": lambda x, g, b: x + one_pass(x, g, b),
    "between other uses": lambda x, g, b: jnp.sin(x) * jnp.tanh(one_pass(x, g, b)) + x * x,
    "squared": lambda x, g, b: two_pass(x, g, b) ** 2,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    check(with_gradients(SPELLINGS[name]), arguments(), TRAINING_AND_GRAD)


@pytest.mark.parametrize(
    ("shape", "axis"), [((6, 5), 1), ((5, 6), 0), ((4, 4, 4), 1), ((1, 3, 4, 2, 5), 2)]
)
def test_ranks_and_feature_axes(shape, axis):
    check(with_gradients(partial(two_pass, axis=axis)), arguments(shape, axis), TRAINING_AND_GRAD)


@pytest.mark.parametrize("norm", [one_pass, two_pass])
@pytest.mark.parametrize("argnums", [0, (1, 2)])
def test_some_gradients_only(norm, argnums):
    check(with_gradients(norm, argnums), arguments(), TRAINING_AND_GRAD)


@pytest.mark.parametrize("weights", [lambda w: 1.0, lambda w: w[0, 0, 0]])
def test_a_cotangent_that_is_only_a_broadcast(weights):
    def step(x, g, b, w):
        y, backward = jax.vjp(one_pass, x, g, b)
        dx, _, doffset = backward(jnp.broadcast_to(weights(w), x.shape))
        return y, dx + 1, doffset

    check(step, arguments(), TRAINING_AND_GRAD)


def test_one_norm_straight_after_another():
    def stacked(x, g, b):
        return two_pass(one_pass(x, g, b), b, g + 1) ** 3

    check(with_gradients(stacked, 0), arguments(), {"training": 2, "grad": 2}, tolerance=1e-3)


def test_running_averages_may_be_biased_or_not():
    def step(x, g, b, _):
        biased, unbiased = x.var(BATCH), x.var(BATCH, ddof=1)
        return 0.9 * b + 0.1 * biased, unbiased, standardized(x) * jnp.exp(g)

    check(step, arguments(), TRAINING)


def test_a_channel_that_does_not_vary():
    x, *rest = arguments()
    x[..., 0] = 0
    check(with_gradients(one_pass), [x, *rest], TRAINING_AND_GRAD)


def test_with_a_constraint_after_every_op():
    with jax.set_mesh(jax.make_mesh((1,), ("batch",), devices=jax.devices("cpu")[:1])):
        given = [jax.device_put(x, jax.P("batch") if x.ndim > 1 else jax.P()) for x in arguments()]
        check(with_gradients(one_pass), given, TRAINING_AND_GRAD)


def test_inside_a_loop():
    def steps(x, g, b, weights):
        def body(x, _):
            return x - 0.1 * with_gradients(SPELLINGS["squared"], 0)(x, g, b, weights)[1], None

        return lax.scan(body, x, length=2)[0]

    check(steps, arguments(), TRAINING_AND_GRAD)


def test_two_passes_stay_accurate_at_a_large_mean():
    x, g, b, _ = arguments()
    x += 4096
    raised = shp.rewrite(
        lower(lambda *a: (two_pass(*a), a[0].var(BATCH)), x, g, b), "raise-batch-norm"
    )
    assert "stablehlo_passes.batch_norm_training" in raised.text
    assert relative_error(run(raised.text, x, g, b)[1], x.astype("f8").var(BATCH)) < 1e-5


def test_f64_stays_f64():
    with jax.enable_x64():
        x, g, b, _ = arguments()
        text = lower(lambda x, g, b: two_pass(x.astype("f8"), g, b).astype("f4"), x, g, b)
    result = shp.rewrite(text, "raise-batch-norm,cudnn-batch-norm")
    assert remarks(result) == ["its statistics are in f64, and cuDNN's are in f32"]
    np.testing.assert_array_equal(run(result.text, x, g, b), run(text, x, g, b))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, g, b, m, v: (x - m) * lax.rsqrt(v + 1e-5) * g + b,
        lambda x, g, b, m, v: g * (x - m) / jnp.sqrt(v + 1e-5) + b,
        lambda x, g, b, m, v: x * (s := g / jnp.sqrt(v + 1e-3)) + (b - m * s),
        lambda x, g, b, m, v: (x + g - m) / jnp.sqrt(v),
    ],
)
def test_inference(norm):
    x, g, b, w = arguments()
    check(norm, [x, g, b, w[0, 0, 0], np.abs(w[0, 0, 1])], INFERENCE)


def test_a_variance_that_is_reordered_after_epsilon_is_added():
    def norm(x, mean, variance):
        return (x - mean) * lax.rsqrt((variance + 1e-3).T.reshape(8))

    x, mean, variance, _ = arguments()
    check(norm, [x, mean, np.abs(variance).reshape(2, 4)], INFERENCE)


def frozen_statistics(x, g, b):
    mean, variance = lax.stop_gradient((x.mean(BATCH), x.var(BATCH)))
    return (x - mean) * lax.rsqrt(variance + 1e-5) * g + b


def tie_that_matters(x, g, b):
    variance = x.var(BATCH)
    y = (x - x.mean(BATCH)) * lax.rsqrt(variance + 1e-5) * g
    return y + jnp.where(variance > 0, b, 7.0)


ESCAPES = "intermediate values are used"
NOT_THE_VARIANCE = "biased variance of the whole batch"
NEAR_MISSES = {
    "statistics without a gradient": (frozen_statistics, ESCAPES),
    "a vjp that clips": (partial(with_own_vjp, edit=lambda v: jnp.clip(v, -0.01, 0.01)), ESCAPES),
    "a vjp that is slightly off": (partial(with_own_vjp, projection=1.001), ESCAPES),
    "an unbiased variance": (
        lambda x, g, b: (x - x.mean(BATCH)) * lax.rsqrt(x.var(BATCH, ddof=1) + 1e-5) * g + b,
        NOT_THE_VARIANCE,
    ),
    "a floor on the variance": (
        lambda x, g, b: (x - x.mean(BATCH)) * lax.rsqrt(jnp.maximum(x.var(BATCH), 1.0)) * g + b,
        NOT_THE_VARIANCE,
    ),
    "no centering": (lambda x, g, b: x * lax.rsqrt(x.var(BATCH) + 1e-5) * g, "nothing is (x"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    norm, reason = NEAR_MISSES[name]
    [remark] = remarks(check(with_gradients(norm), arguments(), {}))
    assert reason in remark


def centered_by(total):
    def norm(x, g, b):
        mean = total(x) / (x.size // x.shape[-1])
        return (x - mean) * lax.rsqrt(((x - mean) ** 2).mean(BATCH) + 1e-5) * g + b

    return norm


@pytest.mark.parametrize(
    "norm",
    [
        centered_by(lambda x: lax.reduce(x, np.float32(1), lax.add, BATCH)),
        centered_by(lambda x: lax.reduce(x, np.float32(0), lax.max, BATCH)),
        lambda x, g, b: (x - x.mean(BATCH)[:, None]) * lax.rsqrt(x.var(BATCH) + 1e-5) * g + b,
        lambda x, g, b: (x - x.mean(BATCH)) * lax.rsqrt(x.var(BATCH) + 1e-5)[:, None] * g + b,
        lambda x, g, b: (x - x.mean(BATCH)) * lax.rsqrt(jnp.where((v := x.var(BATCH)) > 0, v, 1)),
    ],
    ids=["a sum from one", "a maximum", "mean by rows", "stddev by rows", "a guarded variance"],
)
def test_what_only_resembles_the_statistics(norm):
    assert remarks(check(norm, arguments((2, 3, 4, 4))[:3], {}))


def test_a_scale_along_another_axis_of_the_same_size_stays_outside():
    check(lambda x, g, b, _: standardized(x) * g[:, None] + b, arguments((2, 3, 4, 4)), TRAINING)


def test_a_sum_that_is_returned_is_rebuilt_from_the_mean():
    check(lambda x, g, b, _: (one_pass(x, g, b), x.sum(BATCH)), arguments(), TRAINING)


def test_a_test_for_zero_variance_keeps_its_meaning():
    x, *rest = arguments()
    x[..., 0] = 2
    check(with_gradients(tie_that_matters), [x, *rest], TRAINING_AND_GRAD, tolerance=1e-4)


def test_a_scale_made_from_the_statistics():
    result = check(lambda x: standardized(x) * jnp.tanh(x.mean(BATCH)), arguments()[:1], {})
    assert "needs its statistics first" in remarks(result)[0]


def test_epsilon_outside_the_root():
    result = check(lambda x: (x - x.mean(BATCH)) / (x.std(BATCH) + 0.1), arguments()[:1], {})
    assert "nothing is (x" in remarks(result)[0]


def test_an_operand_that_cancels_keeps_its_nan():
    x, g, b, _ = arguments()
    b[0] = np.nan
    raised = shp.rewrite(lower(lambda x, g, b: one_pass(x, g, b) - b, x, g, b), "raise-batch-norm")
    assert "composite" in raised.text
    assert np.isnan(run(raised.text, x, g, b)[0][..., 0]).all()


def test_an_intermediate_that_is_added_to_dx():
    def step(x, g, b, weights):
        value, dx = with_gradients(one_pass, 0)(x, g, b, weights)
        return value, dx + 3 * x * x.mean(BATCH)

    check(step, arguments(), TRAINING_AND_GRAD)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((6, 8), (1,)), ((1, 6, 8), (2,)), ((4, 6, 8), (2,)), (SHAPE, (1, 2)), (SHAPE, (1, 2, 3))],
)
def test_other_norms_are_left_alone(shape, axes):
    def norm(x, g, b):
        centered = x - x.mean(axes, keepdims=True)
        return centered * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5) * g + b

    assert not remarks(check(with_gradients(norm), arguments(shape), {}))
    assert not remarks(check(norm, arguments(shape)[:3], {}))
