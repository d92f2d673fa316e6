import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stablehlo_passes as shp
from tests.passes.products import abstract, conv, integers, rewrite_exactly
from tests.support import in_float64, lower, normal, relative_error, run

PASS = "space-to-depth"
NHWC = ("NHWC", "HWIO", "NHWC")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    ("layout", "x", "w", "strides", "padding"),
    [
        (NHWC, (2, 16, 16, 3), (7, 7, 3, 5), (2, 2), ((3, 3), (3, 3))),
        (NHWC, (2, 13, 18, 3), (3, 5, 3, 5), (2, 3), "SAME"),
        (NHWC, (2, 17, 16, 1), (4, 4, 1, 5), (4, 4), "VALID"),
        (NHWC, (2, 11, 11, 4), (1, 2, 4, 5), (3, 1), ((0, 4), (5, 0))),
        (NHWC, (2, 11, 11, 3), (3, 3, 3, 5), (2, 2), ((-1, 0), (0, -2))),
        (("NCHW", "OIHW", "NCHW"), (2, 3, 12, 15), (5, 3, 5, 3), (2, 4), "SAME"),
        (("NWCH", "WOHI", "NHCW"), (2, 12, 3, 15), (3, 5, 4, 3), (3, 2), "SAME"),
        (("NWC", "WIO", "NWC"), (2, 64, 1), (10, 1, 5), (5,), "VALID"),
        (("NCDHW", "OIDHW", "NCDHW"), (1, 2, 7, 8, 9), (5, 2, 2, 3, 3), (1, 2, 2), "SAME"),
    ],
)
def test_a_convolution_and_its_filter_gradient_stay_exact(layout, x, w, strides, padding, dtype):
    def with_gradient(x, w):
        def forward(w):
            return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout)

        y, backward = jax.vjp(forward, w)
        return y, backward(jnp.sign(y))

    arguments = integers(x, dtype), integers(w, dtype, seed=1)
    result = rewrite_exactly(with_gradient, *arguments, pipeline=PASS)
    assert len(result.report.rewrites(PASS)) == 2
    assert not shp.rewrite(result.text, PASS).report.entries


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("size", "stride"), [(7, 2), (3, 2), (5, 3), (2, 3), (4, 4)])
def test_what_is_not_finite_reaches_the_same_results(size, stride, value):
    def with_gradient(x, w):
        y, backward = jax.vjp(lambda w: conv(x, w, stride=stride), w)
        return y, *backward(jnp.ones_like(y))

    x, w = normal((2, 17, 18, 3), "float32"), normal((size, size, 3, 4), "float32", 1)
    x[0, 7, 8, 1] = x[1, 0, -1, 0] = x[1, -1, 3, 2] = value
    result = shp.rewrite(lower(with_gradient, x, w), PASS)
    assert len(result.report.rewrites(PASS)) == 2
    expected = in_float64(with_gradient, x, w)
    for actual, wanted in zip(run(result.text, x, w), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "size", "stride", "dtype", "outcome"),
    [
        (64, 7, 2, jnp.bfloat16, "dense"),
        (64, 3, 2, jnp.float16, "dense"),
        (64, 16, 16, jnp.bfloat16, "dense"),
        (64, 7, 2, jnp.float32, "dense"),
        (1, 3, 2, jnp.bfloat16, "would not pay"),
        (1024, 1, 2, jnp.bfloat16, "would not pay"),
    ],
)
def test_default_rewrites_where_it_pays(batch, size, stride, dtype, outcome):
    arguments = abstract((batch, 224, 224, 3), (size, size, 3, 64), dtype=dtype)
    text = lower(lambda x, w: conv(x, w, stride=stride), *arguments)
    report = shp.rewrite(text, target="cuda:sm_90").report
    assert [outcome in e.message for e in report.entries if e.pass_name == PASS] == [True]


@pytest.mark.parametrize(("stride", "declines"), [(1, 0), (2, 2)])
def test_the_filter_gradient_of_a_dilated_convolution_is_no_stem(stride, declines):
    def loss(w, x):
        return jnp.square(conv(x, w, stride=stride, rhs_dilation=(3, 3))).sum()

    text = lower(jax.grad(loss), *abstract((3, 3, 3, 8), (2, 32, 32, 3)))
    report = shp.rewrite(text, PASS).report
    assert ["is dilated" in entry.message for entry in report.entries] == [True] * declines


def test_a_dilated_image_is_declined():
    def resample(x, w):
        return lax.conv_general_dilated(x, w, (2, 2), ((1, 1),) * 2, (3, 3), None, NHWC)

    report = shp.rewrite(lower(resample, *abstract((1, 8, 8, 3), (3, 3, 3, 8))), PASS).report
    assert ["is dilated" in entry.message for entry in report.entries] == [True]


def test_a_type_without_a_zero_is_not_padded():
    arguments = abstract((1, 8, 8, 3), (3, 3, 3, 8), dtype=jnp.float8_e8m0fnu)
    report = shp.rewrite(lower(lambda x, w: conv(x, w, stride=2), *arguments), PASS).report
    assert ["no zero" in entry.message for entry in report.entries] == [True]


@pytest.mark.gpu
def test_a_stem_and_its_gradient_agree_on_the_gpu():
    def loss(w, x):
        return jnp.sum(jnp.square(conv(x, w, stride=2).astype(np.float32)))

    arguments = normal((7, 7, 3, 64), seed=1), normal((8, 64, 64, 3))
    text = lower(jax.value_and_grad(loss), *arguments)
    dense = shp.rewrite(text, PASS, target="cuda").text
    results = [run(module, *arguments, platform="cuda") for module in (dense, text)]
    for after, before in zip(*results, strict=True):
        assert relative_error(after, before) < 1e-2
