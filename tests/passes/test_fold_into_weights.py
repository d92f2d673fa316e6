import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stablehlo_passes as shp
from benchmarks.models.efficientnet import EfficientNetB0
from benchmarks.models.mobilenet import MobileNetV2
from benchmarks.models.resnet import ResNet
from benchmarks.models.unet import UNet
from tests.passes.products import abstract, conv
from tests.support import in_float64, lower, normal, random_variables, relative_error, run

PASS = "fold-into-weights"


def fold_and_compare(function, *arguments, folds=1):
    text = lower(function, *arguments)
    result = shp.rewrite(text, PASS)
    assert len(result.report.rewrites(PASS)) == folds
    assert not shp.rewrite(result.text, PASS).report.rewrites(PASS)
    for after, before in zip(run(result.text, *arguments), run(text, *arguments), strict=True):
        assert relative_error(after, before) < 1e-6
    return result.text


def scales_a_result(text):
    returned = re.search(r"return .* : (tensor<\S+>)", text)[1]
    return bool(re.search(rf"stablehlo\.(multiply|divide) .*{returned}", text))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv(6, (3,)), (2, 7, 6)),
        (nn.Conv(6, (3, 3), 2, feature_group_count=2), (2, 6, 6, 6)),
        (nn.Conv(12, (3, 3), feature_group_count=6), (2, 6, 6, 6)),
        (nn.Conv(6, (2, 2, 2), kernel_dilation=2), (1, 4, 4, 4, 6)),
        (nn.ConvTranspose(6, (3, 3), (2, 2), transpose_kernel=True), (2, 3, 3, 6)),
        (nn.Dense(6), (5, 6)),
        (nn.DenseGeneral((2, 6)), (5, 3, 6)),
        (nn.Sequential([nn.Dense(24), lambda y: y.reshape(-1, 2, 2, 6)]), (5, 6)),
    ],
)
def test_flax_batch_norm_folds_into_any_layer(layer, shape):
    model, x = nn.Sequential([layer, nn.BatchNorm(True)]), normal(shape, "float32")
    assert not scales_a_result(fold_and_compare(model.apply, random_variables(model, x), x))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda key: eqx.nn.Conv2d(4, 4, 3, key=key), (4, 4, 6, 6)),
        (lambda key: eqx.nn.Linear(4, 4, key=key), (5, 4)),
    ],
)
def test_equinox_layers_fold_through_their_reshapes_and_transposes(layer, shape):
    def model(layer, scale, x):
        y = jax.vmap(layer)(x)
        return y / scale.reshape(4, *[1] * (y.ndim - 2))

    arguments = layer(jax.random.key(0)), normal((4,), "float32", 1), normal(shape, "float32")
    assert not scales_a_result(fold_and_compare(model, *arguments))


@pytest.mark.parametrize(
    ("after", "folds"),
    [
        (lambda y, a, b: (a - y) * b, 1),
        (lambda y, a, b: -(y + a) / b - a, 1),
        (lambda y, a, b: b * (0.5 * y - 3), 1),
        (lambda y, a, b: y + a + b, 1),
        (lambda y, a, b: y * a.astype(jnp.bfloat16).astype(jnp.float32), 1),
        (lambda y, a, b: y.reshape(16, 4) * a + b, 1),
        (lambda y, a, b: y.transpose(2, 0, 1) * a[:, None, None] + b, 1),
        (lambda y, a, b: y.transpose(2, 0, 1) * a, 0),
        (lambda y, a, b: y.reshape(4, 16) * a[:, None], 0),
        (lambda y, a, b: (y + a).reshape(16, 2, 2) * a[:2] * b[:2, None], 1),
        (lambda y, a, b: y.reshape(16, 2, 2).swapaxes(1, 2) * a.reshape(2, 2), 1),
        (lambda y, a, b: y.reshape(32, 2) * a[:2], 1),
        (lambda y, a, b: y.reshape(8, 4, 2) * a[:, None], 0),
        (lambda y, a, b: y[None].repeat(2, 0) * a, 0),
        (lambda y, a, b: y * (a[:, None] * b), 0),
        (lambda y, a, b: y + a, 0),
        (lambda y, a, b: y * y, 0),
        (lambda y, a, b: (y - y.mean((0, 1))) * a, 0),
        (lambda y, a, b: y.astype(jnp.int32) * a, 0),
    ],
)
def test_only_what_is_affine_in_each_channel_folds(after, folds):
    def model(x, w, a, b):
        return after(lax.conv_general_dilated(x, w, (1,), "SAME", None, None, layout), a, b)

    layout = ("NWC", "WIO", "NWC")  # Every size is 4, so that only the axes tell the cases apart.
    shapes = (4, 4, 4), (4, 4, 4), (4,), (4,)
    arguments = [normal(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    fold_and_compare(model, *arguments, folds=folds)


def test_a_reshape_that_cuts_across_the_channels_loses_them():
    arguments = [normal(s, "float32", n) for n, s in enumerate([(2, 5), (5, 6), (4,)])]
    fold_and_compare(lambda x, w, s: (x @ w).reshape(3, 4) * s, *arguments, folds=0)


def test_a_product_is_not_moved_into_the_branch_that_scales_it():
    def model(x, w, scale):
        y = x @ w
        return lax.cond(x[0, 0] > 0, lambda: y * scale, lambda: x)

    fold_and_compare(model, *(normal(s, "float32") for s in [(4, 4), (4, 4), (4,)]), folds=0)


def test_f64_is_folded_in_f64():
    arguments = [normal(s, "float64", n) for n, s in enumerate([(4, 5), (5, 6), (6,)])]
    with jax.enable_x64():
        text = lower(lambda x, w, s: (x @ w) * s + s, *arguments)
    result = shp.rewrite(text, PASS)
    assert result.report.rewrites(PASS)
    assert relative_error(*run(result.text, *arguments), *run(text, *arguments)) < 1e-14


def test_an_algorithm_that_rounds_the_weights_is_declined():
    def model(x, w, scale):
        return jnp.dot(x, w, precision="BF16_BF16_F32") * scale

    text = lower(model, *abstract((4, 5), (5, 6), (6,), dtype=jnp.float32))
    [entry] = shp.rewrite(text, PASS).report.entries
    assert "does not work in f32" in entry.message


def test_a_bias_that_overflows_f16_is_declined():
    w, mean, scale = (np.float16(x) for x in ([[1, 2]], [900, 1], [90, 1]))
    text = lower(lambda x: (x @ w - mean) * scale, *abstract((4, 1), dtype=jnp.float16))
    [entry] = shp.rewrite(text, PASS).report.entries
    assert entry.message == "the folded values overflow f16"


def test_stacked_weights_fold_in_a_loop_and_per_expert():
    def model(x, weights, scales):
        def layer(x, parameters):
            w, scale = parameters
            return jnp.tanh(jnp.einsum("eti,eio->eto", x, w) * scale[:, None]), None

        return lax.scan(layer, x, (weights, scales))[0]

    shapes = (3, 3, 3), (2, 3, 3, 3), (2, 3, 3)
    fold_and_compare(model, *(normal(shape, "float32", n) for n, shape in enumerate(shapes)))


@pytest.mark.slow
@pytest.mark.parametrize("family", [ResNet, MobileNetV2, EfficientNetB0, UNet])
def test_bf16_networks_stay_as_close_to_f32_as_they_were(family):
    model, reference = family.tiny(), family.tiny(dtype=jnp.float32)
    x = normal((8, 3, 16, 16) if family is UNet else (8, 16, 16, 3), "float32")
    variables = random_variables(model, x)
    text = lower(model.apply, variables, x)
    result = shp.rewrite(text, target="cuda:sm_90")
    assert len(result.report.rewrites(PASS)) == text.count("stablehlo.rsqrt")
    expected = jax.jit(reference.apply)(variables, x)
    after, before = (relative_error(*run(t, variables, x), expected) for t in (result.text, text))
    assert after < 1.5 * before


@pytest.mark.parametrize(
    ("stored", "outcome"),
    [(jnp.float32, "folded"), (jnp.bfloat16, "already bf16"), (jnp.int8, "quantized")],
)
def test_default_folds_arguments_where_it_pays(stored, outcome):
    x, scale = abstract((32, 56, 56, 256), (256,))
    text = lower(
        lambda x, w, scale: jax.nn.relu(conv(x, w.astype(x.dtype)) * scale),
        x,
        *abstract((1, 1, 256, 256), dtype=stored),
        scale,
    )
    report = shp.rewrite(text, target="cuda:sm_90").report
    assert [outcome in e.message for e in report.entries if e.pass_name == PASS] == [True]


def test_an_option_folds_unknown_f16_weights():
    arguments = [normal(shape, np.float16, n) for n, shape in enumerate([(8, 16), (16, 4), (4,)])]
    text = lower(lambda x, w, scale: (x @ w) * scale, *arguments)
    result = shp.rewrite(text, f"{PASS}{{assume-f16-range=true}}")
    assert not scales_a_result(result.text)
    assert relative_error(*run(result.text, *arguments), *run(text, *arguments)) < 2e-3


def test_each_operand_of_a_matrix_product_takes_its_scale():
    arguments = [normal(s, "float32", n) for n, s in enumerate([(4, 5), (5, 6), (6,), (4, 1)])]
    text = fold_and_compare(lambda x, w, s, r: (x @ w) * s * r, *arguments, folds=2)
    assert not scales_a_result(text)


def test_weights_that_are_computed_from_frozen_ones_take_a_scale():
    params = normal((16, 32), "float32"), normal((32,), "float32", 1)
    serve = shp.freeze(lambda p, x: (x @ jnp.tanh(p[0])) * p[1], params, target="cuda:sm_90")
    x = normal((2, 16), "float32", 2)
    assert serve.report(x).rewrites(PASS) and serve.check(x).agrees


def gated(w, x, _):
    return (x @ w[0].astype(x.dtype)) * jax.nn.silu(x @ w[1].astype(x.dtype))


def scaled(w, x, scale):
    return (x @ w[0].astype(x.dtype)) * scale


@pytest.mark.parametrize(("layer", "is_frozen"), [(gated, False), (gated, True), (scaled, True)])
def test_default_does_not_scale_large_weights_by_what_each_call_brings(layer, is_frozen):
    weights, inputs = [normal((16, 32), "float32")] * 2, (normal((1, 16)), normal((32,)))
    if is_frozen:
        report = shp.freeze(layer, weights, target="cuda:sm_90").report(*inputs)
    else:
        report = shp.optimize(layer, target="cuda:sm_90").report(weights, *inputs)
    assert not report.rewrites(PASS)
    assert "no-gain" in [entry.cause for entry in report.declines(PASS)]
    assert "freeze" not in report.verdict


def test_default_does_not_scale_the_cotangent_of_a_filter_gradient():
    def loss(w, x, scale):
        return jnp.sin(conv(x, w * scale).astype(jnp.float32)).sum()

    text = lower(jax.grad(loss), *abstract((3, 3, 8, 8), (4, 16, 16, 8), (8,)))
    assert shp.rewrite(text, PASS).report.rewrites(PASS)
    assert not shp.rewrite(text, target="cuda:sm_90").report.rewrites(PASS)


def filters_over_bright_pixels(centred, dtype):
    """Weights, statistics, pixels of 128 +- 8 and the float64 result, for `normalized`."""
    w = normal((3, 3, 3, 16), "float64")
    x = 8 * normal((2, 12, 12, 3), "float64", 1)
    if centred == "one input":
        w[:, :, 0] -= w[:, :, 0].mean((0, 1))
        x[..., 0] += 128
    else:
        w -= w.mean((0, 1, 2)) * (centred == "all inputs")
        x += 128
    w, x = w.astype(dtype), x.astype(dtype)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype("f8"), (3, 3), (1, 2))
    y = np.einsum("nhwcij,ijco->nhwo", windows, w.astype("f8"))
    mean, scale = y.mean((0, 1, 2)).astype("f4"), (1 / y.std((0, 1, 2))).astype("f4")
    unfolded = ((y.astype(dtype).astype("f8") - mean) * scale).astype(dtype)
    expected = (y - mean) * scale
    return (w, mean, scale), x, expected, relative_error(unfolded, expected)


def normalized(params, x):
    w, mean, scale = params
    layout = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, w.astype(x.dtype), (1, 1), "VALID", dimension_numbers=layout)
    return ((y.astype(jnp.float32) - mean) * scale).astype(x.dtype)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("centred", ["no input", "one input", "all inputs"])
def test_frozen_half_weights_fold_only_if_an_offset_does_no_harm(centred, dtype):
    params, x, expected, unfolded_error = filters_over_bright_pixels(centred, dtype)
    serve = shp.freeze(normalized, params, target="cuda:sm_90")
    assert bool(serve.report(x).rewrites(PASS)) == (centred == "no input")
    assert relative_error(serve(x), expected) < 2 * unfolded_error


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_unknown_half_weights_stay_and_the_remark_names_both_ways(dtype):
    params, x, expected, unfolded_error = filters_over_bright_pixels("all inputs", dtype)
    fast = shp.optimize(normalized, target="cuda:sm_90")
    [remark] = fast.report(params, x).declines(PASS)
    assert "freeze" in remark.message and "round-twice=true" in remark.message
    assert ("assume-f16-range" in remark.message) == (dtype == jnp.float16)
    assert relative_error(fast(params, x), expected) < 2 * unfolded_error


@pytest.mark.parametrize("pipeline", [PASS, "default{round-twice=true}"])
def test_unknown_half_weights_fold_on_request(pipeline):
    params, x, expected, unfolded_error = filters_over_bright_pixels("no input", jnp.bfloat16)
    fast = shp.optimize(normalized, pipeline=pipeline, target="cuda:sm_90")
    assert fast.report(params, x).rewrites(PASS)
    assert relative_error(fast(params, x), expected) < 2 * unfolded_error


@pytest.mark.parametrize(
    ("prepare", "stored", "scale", "folds"),
    [
        (lambda w: w.astype(jnp.float32).T, jnp.bfloat16, 3.0, False),
        (lambda w: w, jnp.float16, 3.0, False),
        (lambda w: w.T, jnp.float32, 3.0, True),
        (lambda w: w, jnp.bfloat16, -4.0, True),
    ],
)
@pytest.mark.usefixtures("every_rewrite_pays")
def test_default_knows_which_weights_a_scale_rounds_again(prepare, stored, scale, folds):
    def model(x, w):
        return (x @ prepare(w).astype(x.dtype)) * np.array([1, 2, 0, scale], x.dtype)

    text = lower(model, *abstract((64, 4)), *abstract((4, 4), dtype=stored))
    report = shp.rewrite(text, target="cuda:sm_90").report
    assert bool(report.rewrites(PASS)) == folds != bool(report.declines(PASS))


def test_an_input_channel_that_is_switched_off_does_not_prevent_folding():
    (w, *statistics), x, _, _ = filters_over_bright_pixels("no input", jnp.float16)
    w[:, :, 0] = 1e-7  # Scaled, these underflow.
    serve = shp.freeze(normalized, (w, *statistics), target="cuda:sm_90")
    assert serve.report(x).rewrites(PASS)


def test_a_frozen_resnet_with_bf16_weights_folds():
    model, x = ResNet.tiny(), normal((2, 16, 16, 3), "float32")
    variables = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), random_variables(model, x))
    report = shp.freeze(model.apply, variables, target="cuda:sm_90").report(x)
    assert len(report.rewrites(PASS)) == 12


INFINITE_SCALES = {
    "returned": (lambda y, s: (y - 0.5) * s + 1, np.inf),
    "tanh": (lambda y, s: jnp.tanh((y - 0.5) * s + 1), -np.inf),
    "relu6": (lambda y, s: jax.nn.relu6(y * s), np.inf),
    "bounded on one side": (lambda y, s: jnp.minimum(y * s, 6), np.inf),
    "replaced": (lambda y, s: jnp.nan_to_num(y / s, posinf=7, neginf=-7), -0.0),
    "relu after a division": (lambda y, s: jax.nn.relu((y + 1) / s), 0.0),
    "relu after a norm with no epsilon": (lambda y, s: jax.nn.relu(y * lax.rsqrt(s)), 0.0),
}


@pytest.mark.parametrize("product", [conv, lambda x, w: x @ w[0, 0]], ids=["conv", "matmul"])
@pytest.mark.parametrize("name", INFINITE_SCALES)
@pytest.mark.usefixtures("every_rewrite_pays")
def test_default_keeps_the_meaning_of_an_infinite_scale(name, product):
    after, number = INFINITE_SCALES[name]
    x, w = normal((2, 6, 6, 4), "float32"), normal((1, 1, 4, 3), "float32", 1)
    scale = np.array([2, number, 0.5], np.float32)
    text = lower(lambda x, w, scale: after(product(x, w), scale), x, w, scale)
    result = shp.rewrite(text, target="cuda:sm_90")
    assert result.report.rewrites(PASS)
    assert not shp.rewrite(result.text, target="cuda:sm_90").report.rewrites(PASS)
    expected = in_float64(after, x.astype("f8") @ w[0, 0], scale)
    np.testing.assert_allclose(run(result.text, x, w, scale)[0], expected, atol=1e-5)


def divided_before_a_loop(x, w, s):
    factor = 1 / s
    return lax.map(lambda x: jax.nn.relu(conv(x[None], w) * factor)[0], x)


FAR_FROM_THE_PRODUCT = {
    "before a loop": (divided_before_a_loop, 0.0),
    "an overflow": (lambda x, w, s: jax.nn.relu(conv(x, w) * jnp.exp(s)), 1000.0),
    "a reduction reads it": (lambda x, w, s: (conv(x, w) * s).max(-1), np.inf),
    "small data, bounded": (lambda x, w, s: jnp.tanh(conv(x * 1e-10, w) / s), 0.0),
    "small data, shifted": (lambda x, w, s: jnp.sign(conv(x * 1e-10, w) / s + 1), 0.0),
}


@pytest.mark.parametrize("name", FAR_FROM_THE_PRODUCT)
def test_an_infinite_scale_wherever_it_arises_and_goes(name):
    function, number = FAR_FROM_THE_PRODUCT[name]
    x, w = normal((2, 6, 6, 4), "float32"), normal((1, 1, 4, 3), "float32", 1)
    given = x, w, np.array([2, number, 0.5], np.float32)
    result = shp.rewrite(lower(function, *given), target="cuda:sm_90")
    assert result.report.rewrites(PASS)
    np.testing.assert_allclose(run(result.text, *given)[0], in_float64(function, *given), atol=1e-5)


@pytest.mark.parametrize("family", [ResNet, MobileNetV2])
def test_nothing_stands_between_convolutions_and_their_relus(family):
    model, x = family.tiny(), normal((2, 16, 16, 3), "float32")
    text = lower(model.apply, random_variables(model, x), x)
    folded = shp.rewrite(text, f"{PASS}{{only-profitable}}").text
    assert not re.search(r"stablehlo\.select .*tensor<(\d+x){4}", folded)
