"""Depthwise convolutions as sums of shifted products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from tests.passes.convolutions import assert_holds_for_a_random_layer
from tests.passes.less_work import on_a_mesh, sharded_report
from tests.passes.products import conv
from tests.support import in_float64, lower, normal, relative_error, run

PASS = "unroll-depthwise"
NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")


def layer(strides=(1, 1), padding="SAME", numbers=NHWC, groups=6, **options):
    def function(x, w):
        y = jax.lax.conv_general_dilated(
            x, w, strides, padding, dimension_numbers=numbers, feature_group_count=groups, **options
        )
        return jnp.tanh(y / 8)

    return function


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-6), ("bfloat16", 5e-3)])
@pytest.mark.parametrize(
    ("function", "image", "kernel"),
    [
        (layer(), (2, 7, 8, 6), (3, 3, 1, 6)),
        (layer((2, 2)), (2, 8, 9, 6), (5, 5, 1, 6)),
        (layer((2, 3), ((-1, 2), (3, 0)), rhs_dilation=(2, 1)), (2, 9, 8, 6), (2, 3, 1, 6)),
        (layer(numbers=NCHW), (2, 6, 7, 8), (6, 1, 3, 2)),
        (layer(numbers=("CWNH", "WOHI", "HCWN")), (6, 7, 2, 8), (3, 6, 2, 1)),
        (layer((1,), ((3, 0),), ("NWC", "WIO", "NWC")), (2, 9, 6), (4, 1, 6)),
    ],
    ids=["same", "strided", "dilated and cropped", "channels first", "any order", "causal"],
)
def test_results(function, image, kernel, dtype, bound):
    x, w = normal(image, dtype), normal(kernel, dtype, 1)
    text = shp.rewrite(lower(function, x, w), PASS).text
    assert "stablehlo.convolution" not in text
    assert relative_error(run(text, x, w)[0], in_float64(function, x, w)) < bound


def test_an_infinity_reaches_the_same_outputs():
    x, w = normal((1, 8, 8, 6), "float32"), normal((3, 3, 1, 6), "float32")
    x[0, 3, 3, 1] = np.nan
    [y] = run(shp.rewrite(lower(layer((2, 2)), x, w), PASS).text, x, w)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 1, 1, 1]]


@pytest.mark.parametrize("seed", range(16))
def test_all_three_directions_of_random_layers(seed):
    # With several filters for a channel, the input's gradient is grouped, and no longer depthwise.
    assert len(assert_holds_for_a_random_layer(PASS, seed, groups=3, inputs=1)) <= 1


def test_a_long_sequence_s_gradient_is_taken_in_parts():
    step = jax.grad(lambda w, x: layer((1,), ((3, 0),), ("NWC", "WIO", "NWC"))(x, w).sum())
    values = normal((4, 1, 6), "float32"), normal((2, 6000, 6), "float32", 1)
    text = shp.rewrite(lower(step, *values), PASS).text
    assert "tensor<1x2000x6xf32>" in text
    assert relative_error(run(text, *values)[0], in_float64(step, *values)) < 2e-6


def test_a_filter_s_gradient_over_a_sharded_batch_stays():
    values = on_a_mesh(
        (normal((4, 8, 8, 6), "float32"), normal((3, 3, 1, 6), "float32")), [("data",), ()]
    )
    step = jax.grad(lambda x, w: layer((2, 2))(x, w).sum(), (0, 1))
    report = sharded_report(PASS, step, *values)
    assert len(report.rewrites(PASS)) == 2
    assert "a loop over a sharded batch" in report.declines(PASS)[0].message


@pytest.mark.parametrize(
    ("image", "size", "is_unrolled"),
    [
        ((8, 28, 28, 192), 3, True),
        ((64, 14, 14, 96), 3, True),
        ((64, 7, 7, 256), 5, True),
        ((8, 64, 64, 24), 5, False),
        ((64, 7, 7, 3), 7, False),
    ],
)
def test_which_filters_gradients_default_takes_for_a_cpu(image, size, is_unrolled):
    step = jax.grad(lambda w, x, dy: (layer(groups=image[-1])(x, w) * dy).sum())
    given = (jax.ShapeDtypeStruct(x, "float32") for x in [(size, size, 1, image[-1]), image, image])
    rewrites = shp.rewrite(lower(step, *given), target="cpu").report.rewrites(PASS)
    assert any("filter's gradient" in each.message for each in rewrites) == is_unrolled


def unrolled_for_cuda(function, size, dtype):
    given = (jax.ShapeDtypeStruct(x, dtype) for x in [(1536, 56, 56, 6), (size, size, 1, 6)])
    return len(shp.rewrite(lower(function, *given), target="cuda").report.rewrites(PASS))


@pytest.mark.parametrize(
    ("before", "size", "stride", "types"),
    [
        (jax.nn.relu6, 3, 2, {"bfloat16", "float32"}),
        (jax.nn.hard_swish, 3, 2, {"bfloat16", "float32"}),
        (jax.nn.relu6, 3, 1, {"float32"}),
        (jax.nn.relu6, 5, 2, {"float32"}),
        (jax.nn.relu6, 5, 1, set()),
        (jax.nn.relu6, 7, 2, set()),
        (jax.nn.silu, 3, 2, {"bfloat16", "float32"}),
        (jax.nn.gelu, 3, 2, {"float32"}),
        (jax.nn.silu, 5, 1, set()),
        (lambda x: x * jax.nn.sigmoid(x.mean((1, 2), keepdims=True)), 3, 1, {"float32"}),
    ],
)
def test_what_default_takes_for_cuda(before, size, stride, types):
    def function(x, w):
        return layer((stride, stride))(before(x), w)

    assert {x for x in ("bfloat16", "float32") if unrolled_for_cuda(function, size, x)} == types


@pytest.mark.parametrize("stride", [1, 2])
def test_default_leaves_training_to_cudnn(stride):
    step = jax.grad(lambda x, w: layer((stride, stride))(jax.nn.relu6(x), w).sum(), (0, 1))
    assert not unrolled_for_cuda(step, 3, "float32")


def test_on_a_cpu_the_convolution_and_other_ops_read_the_same_input():
    """XLA leaves the sum unrounded for the subtraction, so the blur must not round it either."""

    def detail(x, bias, w):
        y = x + bias
        blurred = conv(y, w, feature_group_count=6, preferred_element_type=jnp.float32)
        return (blurred - y.astype(jnp.float32))[:, 1:-1, 1:-1]

    w = (np.outer([1, 2, 1], [1, 2, 1])[..., None, None] * np.ones(6) / 16).astype(jnp.bfloat16)
    x, bias = normal((2, 8, 8, 6)), np.full(6, 60, jnp.bfloat16)
    fast = shp.optimize(detail, target="cpu", require=[PASS])
    assert relative_error(fast(x, bias, w), jax.jit(detail)(x, bias, w)) < 1e-4
