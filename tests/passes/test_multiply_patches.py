from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.backends import cpu_filter_gradients
from tests.passes.convolutions import assert_holds_for_a_random_layer
from tests.passes.less_work import on_a_mesh, sharded_report
from tests.passes.products import conv
from tests.support import in_float64, lower, normal, relative_error, run

PASS = "multiply-patches"


def channels_last(x, w, **options):
    spatial = "XYZ"[: x.ndim - 2]
    numbers = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    options = {"padding": "SAME", "feature_group_count": x.shape[-1] // w.shape[-2]} | options
    return jax.lax.conv_general_dilated(
        x, w, [1] * len(spatial), dimension_numbers=numbers, **options
    )


def transposed_layer_s_filter_gradient(x, dy):
    layer = partial(channels_last, x, padding=[(1, 1)] * 2, lhs_dilation=(2, 2))
    return jax.vjp(layer, np.ones((3, 3, x.shape[-1] // 2, dy.shape[-1]), x.dtype))[1](dy)[0]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (channels_last, [(1, 2, 2, 4), (3, 3, 2, 4)]),
        (channels_last, [(1, 2, 2, 4), (3, 3, 1, 4)]),
        (transposed_layer_s_filter_gradient, [(2, 4, 4, 4), (2, 7, 7, 4)]),
        (transposed_layer_s_filter_gradient, [(2, 4, 4, 2), (2, 7, 7, 2)]),
    ],
)
def test_an_infinity_meets_no_zero_that_xla_skips(function, shapes):
    x, w = (np.ones(shape, np.float32) for shape in shapes)
    w.flat[0] = np.inf
    result = shp.rewrite(lower(function, x, w), f"unroll-depthwise,{PASS}", target="cpu")
    assert result.report.rewrites()
    assert np.isfinite(run(result.text, x, w)[0])[np.isfinite(jax.jit(function)(x, w))].all()


@pytest.mark.parametrize("seed", range(12))
def test_all_three_directions_of_grouped_layers(seed):
    assert not assert_holds_for_a_random_layer(PASS, seed, 3, inputs=2)


def filter_gradient(x, dy, taps, **options):
    w = jnp.ones((*taps, x.shape[-1], dy.shape[-1]), x.dtype)
    return jax.vjp(partial(channels_last, x, **options), w)[1](dy)[0]


@pytest.mark.parametrize(
    ("height", "taps", "padding", "dilation"),
    [
        (7, (3, 3), (1, 1), 1),
        (7, (3, 2), (0, 0), 1),
        (9, (2, 3), (3, -1), 2),
        (9, (3, 3), (-2, 4), 3),
        (2, (5, 3), (2, 2), 1),
    ],
)
@pytest.mark.parametrize("most_pixels", [30, 90, 1000])
def test_a_filter_s_gradient_shifts_both_operands(
    monkeypatch, most_pixels, height, taps, padding, dilation
):
    monkeypatch.setattr(cpu_filter_gradients, "_FEWEST_PIXELS", 1)
    monkeypatch.setattr(cpu_filter_gradients, "_MOST_PIXELS", most_pixels)
    options = {"padding": [padding, (1, 0)], "rhs_dilation": (dilation, 1)}
    x, w = normal((2, height, 9, 4), "float32"), np.ones((*taps, 4, 3), np.float32)
    dy = normal(jax.eval_shape(partial(channels_last, **options), x, w).shape, "float32", 1)
    function = partial(filter_gradient, taps=taps, **options)
    text = shp.rewrite(lower(function, x, dy), PASS, target="cpu").text
    assert f"-> tensor<{4 * taps[1]}x{3 * taps[0]}xf32>" in text
    assert relative_error(run(text, x, dy)[0], in_float64(function, x, dy)) < 2**-21

    x = np.array(x)
    x[0, 0, 4, 0] = x[1, -1, 4, 1] = np.inf
    assert np.isfinite(run(text, x, dy)[0])[np.isfinite(jax.jit(function)(x, dy))].all()


@pytest.mark.parametrize("seed", range(8))
def test_a_3d_layer_becomes_2d(seed):
    assert assert_holds_for_a_random_layer(PASS, seed, groups=1, inputs=2, rank=3) == [2, 2, 2]


@pytest.mark.parametrize(
    ("image", "kernel", "rewritten"),
    [
        ((2, 56, 56, 64), (1, 1, 64, 256), 1),
        ((2, 56, 56, 64), (3, 3, 64, 64), 1),
        ((2, 128, 128, 32), (3, 3, 32, 32), 1),
        ((32, 8, 8, 16), (3, 3, 16, 16), 0),
        ((1, 7, 7, 512), (3, 3, 512, 512), 2),
        ((8, 4096, 32), (7, 32, 32), 0),
        ((8, 2048, 16), (31, 16, 16), 0),
    ],
)
def test_what_default_takes_of_a_training_step(image, kernel, rewritten):
    step = jax.grad(lambda x, w: (channels_last(x, w) ** 2).sum(), (0, 1))
    text = lower(step, *(jax.ShapeDtypeStruct(x, "float32") for x in (image, kernel)))
    assert len(shp.rewrite(text, target="cpu").report.rewrites(PASS)) == rewritten


def test_a_nan_leaves_the_other_channels_of_a_filter_s_gradient_as_accurate():
    x, dy = normal((4, 96, 96, 8), "float32"), np.array(normal((4, 96, 96, 4), "float32", 1))
    dy[0, 5, 5, 0] = np.nan
    result = shp.rewrite(lower(partial(filter_gradient, taps=(3, 3)), x, dy), PASS, target="cpu")
    assert "shifted" in result.report.rewrites(PASS)[0].message
    exact = np.einsum("nhwi,nhwo->io", x, dy[..., 1:], dtype=np.float64)
    assert relative_error(run(result.text, x, dy)[0][1, 1, :, 1:], exact) < 1e-6


@pytest.mark.parametrize("spec", [("data", "model"), (("data", "model"),)], ids=["rows", "batch"])
def test_a_shard_map_s_arguments_may_be_sharded_along_its_other_axes(spec):
    values = normal((8, 16, 16, 8), "float32"), normal((8, 16, 16, 4), "float32", 1)
    x, dy = on_a_mesh(values, [spec, spec])

    @partial(
        jax.shard_map,
        mesh=x.sharding.mesh,
        axis_names={"data"},
        check_vma=False,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
    )
    def gradient_of_each_shard(x, dy):
        return filter_gradient(x, dy, (3, 3))[None]

    report = sharded_report(PASS, gradient_of_each_shard, x, dy)
    assert not any("shifted" in entry.message for entry in report.rewrites(PASS))


def test_an_infinite_weight_in_a_loop_spoils_no_more_of_the_border():
    def looped(x, w):
        def layer(x, _):
            return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=2), None

        return jax.lax.scan(layer, x, length=1)[0]

    x, w = np.ones((1, 4, 5, 5), np.float32), np.ones((4, 2, 3, 3), np.float32)
    w[0, 0, 0, 0] = np.inf
    result = shp.rewrite(lower(looped, x, w), f"simplify,{PASS}", target="cpu")
    assert result.report.rewrites(PASS)
    np.testing.assert_array_equal(run(result.text, x, w)[0], jax.jit(looped)(x, w))


@pytest.mark.parametrize(
    ("image", "kernel", "rewritten"),
    [(("data",), (), 3), ((None, "data"), (), 0), ((), (None, None, None, "model"), 0)],
)
def test_only_the_batch_may_be_sharded(image, kernel, rewritten):
    values = normal((4, 8, 8, 4), "float32"), normal((3, 3, 2, 4), "float32")
    step = jax.grad(lambda x, w: (conv(x, w, feature_group_count=2) ** 2).sum(), (0, 1))
    # Before 0.12, `jax.jit` itself gets this filter's gradient wrong if the images are sharded.
    expected = in_float64(step, *values) if rewritten else None
    report = sharded_report(PASS, step, *on_a_mesh(values, [image, kernel]), expected=expected)
    assert (len(report.rewrites(PASS)), len(report.declines(PASS))) == (rewritten, 3 - rewritten)
