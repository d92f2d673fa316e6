from functools import partial

import jax
import numpy as np
import pytest
from jax import lax

import stablehlo_passes as shp
from stablehlo_passes.passes import winograd
from tests.support import in_float64, normal, relative_error

pytestmark = pytest.mark.each_jax

PASS = "winograd"
CHANNELS_LAST, CHANNELS_FIRST = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")
W, X = normal((3, 3, 8, 6), "float32"), normal((2, 9, 12, 8), "float32", 1)


def conv(w, x, padding="SAME", layout=CHANNELS_LAST, strides=(1, 1), **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)


def frozen(function, w):
    pipeline = "simplify,winograd{min-channels=1}"
    return shp.freeze(function, w, pipeline=pipeline, target="cpu", fallback=False)


def rewritten(function, w, x):
    serve = frozen(function, w)
    assert serve.report(x).rewrites(PASS)
    return np.asarray(serve(x))


@pytest.mark.parametrize(
    ("w", "x", "options"),
    [
        ((3, 3, 8, 6), (2, 9, 12, 8), {}),
        ((3, 3, 8, 6), (1, 3, 4, 8), {"padding": "VALID"}),
        ((3, 3, 8, 6), (1, 8, 9, 8), {"padding": ((3, 0), (-1, 2))}),
        ((6, 8, 3, 3), (3, 8, 7, 6), {"layout": CHANNELS_FIRST}),
        ((3, 3, 512, 4), (1, 6, 6, 512), {}),
    ],
)
def test_any_size_padding_and_layout(w, x, options):
    function, w, x = partial(conv, **options), normal(w, "float32"), normal(x, "float32", 1)
    assert relative_error(rewritten(function, w, x), in_float64(function, w, x)) < 2**-21


@pytest.mark.parametrize("rows_in_a_strip", [2, 10])
def test_the_last_strip_may_overlap(monkeypatch, rows_in_a_strip):
    monkeypatch.setattr(winograd, "_STRIP_BYTES", rows_in_a_strip * 4 * 6 * 16 * (8 + 6))
    x = normal((3, 9, 12, 8), "float32")
    assert "stablehlo.while" in frozen(conv, W).lower(x).as_text()
    assert relative_error(rewritten(conv, W, x), in_float64(conv, W, x)) < 2**-21


@pytest.mark.parametrize("value", [1e20, 3e38, np.inf, np.nan])
def test_an_odd_pixel_reaches_only_the_windows_that_hold_it(value):
    x = np.array(X)
    x[0, 4, 5, 0] = value
    with np.errstate(over="ignore"):
        expected = np.float32(in_float64(conv, W, x))
    np.testing.assert_allclose(rewritten(conv, W, x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("value", "reason"), [(0, "all but ignores"), (np.inf, "not finite")])
def test_a_masked_or_infinite_tap_is_declined(value, reason):
    w = np.array(W)
    w[2, 2, :, 0] = value
    report = frozen(conv, w).report(X)
    assert not report.rewrites(PASS) and reason in report.format(verbose=True)


def test_a_tap_that_is_masked_for_one_input_channel_is_declined():
    w = np.array(W)
    w[1, 1, 3] = 0
    [decline] = frozen(conv, w).report(X).declines(PASS)
    assert "ignores some pixels" in decline.message


@pytest.mark.parametrize("options", [{"strides": (2, 2)}, {"rhs_dilation": (2, 2)}])
def test_strides_and_dilations_stay(options):
    assert not frozen(partial(conv, **options), W).report(X).rewrites(PASS)


def test_a_sharded_batch_is_declined():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    assert "communication" in frozen(conv, W).report(x).format(verbose=True)
