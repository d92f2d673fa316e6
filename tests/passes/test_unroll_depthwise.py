"""Depthwise convolutions as sums of shifted products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from tests.support import in_float64, lower, normal, relative_error, run

PASS = "unroll-depthwise"
NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")


def layer(strides=(1, 1), padding="SAME", numbers=NHWC, **options):
    def function(x, w):
        y = jax.lax.conv_general_dilated(
            x, w, strides, padding, dimension_numbers=numbers, feature_group_count=6, **options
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


def test_a_strided_layers_gradient_keeps_its_convolutions():
    def step(x, w):
        return jax.grad(lambda x, w: layer((2, 2))(x, w).sum(), (0, 1))(x, w)

    x, w = normal((2, 8, 8, 6), "float32"), normal((3, 3, 1, 6), "float32")
    text = shp.rewrite(lower(step, x, w), PASS).text
    assert text.count("stablehlo.convolution") == 2
    assert max(map(relative_error, run(text, x, w), in_float64(step, x, w))) < 1e-6
