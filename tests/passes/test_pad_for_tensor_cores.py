import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import stablehlo_passes as shp
from benchmarks import offline_gpu
from stablehlo_passes.passes.pad_for_tensor_cores import returned
from tests.passes.products import abstract, conv, integers, rewrite_exactly
from tests.support import lower, normal, relative_error, run

PASS = "pad-for-tensor-cores"
BF16 = jnp.bfloat16


def product_types(text):
    lines = [line for line in text.splitlines() if re.search("dot_general|convolution", line)]
    return [re.findall(r"tensor<(\S+)x\w+>", line) for line in lines if " = stablehlo." in line]


@pytest.mark.parametrize(
    ("layout", "x", "w", "stride"),
    [
        (("NHWC", "HWIO", "NHWC"), (3, 9, 9, 15), (3, 3, 15, 23), 1),
        (("NHWC", "HWIO", "NHWC"), (3, 2, 2, 15), (3, 3, 15, 23), 1),
        (("NCHW", "OIHW", "NCHW"), (3, 15, 9, 10), (23, 15, 3, 2), 2),
        (("CHWN", "HWOI", "HNCW"), (15, 9, 9, 3), (3, 3, 23, 15), 1),
        (("NWC", "WIO", "NWC"), (3, 11, 15), (3, 15, 23), 2),
        (("NCDHW", "OIDHW", "NCDHW"), (3, 15, 3, 4, 5), (23, 15, 2, 2, 2), 1),
    ],
)
def test_a_convolution_and_its_gradients_get_padded_channels(layout, x, w, stride):
    def with_gradients(x, w):
        y, backward = jax.vjp(lambda x, w: conv(x, w, layout, stride), x, w)
        return y, backward(jnp.sign(y))

    result = rewrite_exactly(with_gradients, integers(x), integers(w, seed=1), pipeline=PASS)
    assert len(result.report.rewrites(PASS)) == 3
    sizes = {n for types in product_types(result.text) for t in types for n in t.split("x")}
    assert {"16", "24"} <= sizes
    assert not {"15", "23"} & sizes


@pytest.mark.parametrize(
    ("dtype", "sum_type", "padded"),
    [
        (jnp.float16, jnp.float32, ["2x56x88", "2x88x120", "2x56x120"]),
        (jnp.int8, jnp.int32, ["2x64x96", "2x96x128", "2x64x128"]),
        (jnp.float8_e4m3fn, jnp.float32, ["2x64x96", "2x96x128", "2x64x128"]),
    ],
)
def test_every_side_of_a_product_is_padded_for_its_type(dtype, sum_type, padded):
    result = rewrite_exactly(
        lambda x, w: jnp.matmul(x, w, preferred_element_type=sum_type),
        integers((2, 55, 87), dtype),
        integers((2, 87, 119), dtype, seed=1),
        pipeline=f"{PASS}{{max-growth=1.3}}",
    )
    assert product_types(result.text) == [padded]


def test_data_stays_padded_between_products_and_a_second_run_changes_nothing():
    def block(x, w, b):
        y = jnp.maximum(conv(x, w) + b, 0)
        return conv(jnp.minimum(y, 1), w), y

    arguments = integers((1, 4, 4, 15)), integers((3, 3, 15, 15), seed=1), integers((15,), seed=2)
    result = rewrite_exactly(block, *arguments, pipeline=PASS)
    assert len(re.findall(r"stablehlo.pad .*1x4x4x16", result.text)) == 1
    assert not shp.rewrite(result.text, PASS).report.entries


@pytest.mark.parametrize("between", [lambda y: jnp.maximum(y, 0), lambda y: 1 / y, lambda y: y])
def test_infinities_do_not_leak_through_the_padding(between):
    x = np.ones((8, 8), BF16)
    x[0, 0] = -np.inf
    w1, w2 = np.ones((8, 15), BF16), np.ones((15, 8), BF16)
    result = rewrite_exactly(lambda x, w1, w2: between(x @ w1) @ w2, x, w1, w2, pipeline=PASS)
    assert len(result.report.rewrites(PASS)) == 2


def relu(y):
    return jnp.maximum(y, 0)


def upsample(x, w, **options):
    return lax.conv_transpose(x, w, (2, 2), "SAME", **options)


@pytest.mark.parametrize(
    ("before", "in_place"),
    [
        (lambda x, w, b: conv(x, w), True),
        (lambda x, w, b: relu(conv(x, w) + b), True),
        (lambda x, w, b: jnp.maximum(0, conv(-x, -w) + (b + conv(x, w))), True),
        (lambda x, w, b: jnp.maximum(conv(x, w) + b, 1), False),
        (lambda x, w, b: relu(conv(x, w) * b), False),
        (lambda x, w, b: relu(y := conv(x, w)) + y, False),
        (lambda x, w, b: upsample(x, w[:1, :1]), True),
        (lambda x, w, b: relu(upsample(x, w) + b), True),
        (lambda x, w, b: relu(upsample(x, w[:1, :1]) + b), False),
        (lambda x, w, b: relu(upsample(x, np.ones(w.shape, BF16)) + b), False),
        (lambda x, w, b: relu(conv(x, lax.rev(w, (0, 1))) + b), False),
        (lambda x, w, b: relu(upsample(x, w.mT, transpose_kernel=True) + b), False),
    ],
    ids=[
        "bare",
        "relu",
        "residual",
        "no relu",
        "scaled",
        "second use",
        "bare backward",
        "dilated forward",
        "pointwise backward",
        "constant backward",
        "reversed backward",
        "transposed backward",
    ],
)
def test_padding_is_zeroed_in_place_only_after_what_cudnn_fuses(before, in_place):
    def model(x, v, b, w):
        y = before(x, v, b)
        return conv(y, w), y

    x = np.ones((1, 4, 4, 8), BF16)
    x[0, 0, 0, 0], x[0, 3, 3, 0] = -np.inf, np.inf
    v, b, w = np.ones((2, 2, 8, 15), BF16), np.ones(15, BF16), np.ones((1, 1, 15, 8), BF16)
    text = rewrite_exactly(model, x, v, b, w, pipeline=PASS).text
    assert text.count("stablehlo.dynamic_update_slice") == in_place
    assert text.count("stablehlo.select") == (not in_place)


def test_a_residual_network_zeroes_each_activation_once_and_reads_no_stale_copy():
    def model(x, stem, w):
        x = relu(conv(x, stem))
        for _ in range(2):
            x = relu(conv(relu(conv(x, w)), w) + x)
        return conv(x, w), conv(x, -w)

    arguments = integers((1, 4, 4, 8)), integers((1, 1, 8, 15)), integers((1, 1, 15, 15), seed=1)
    text = rewrite_exactly(model, *arguments, pipeline=PASS).text
    overwritten = re.findall(r"dynamic_update_slice (%\w+),", text)
    assert [len(re.findall(rf"{name}\b", text)) for name in overwritten] == [2] * 5
    assert "stablehlo.select" not in text


@pytest.mark.parametrize(
    "between",
    [
        lambda y, x: y[:, :, ::-1],
        lambda y, x: y.transpose(2, 0, 1).clip(-1, 1).transpose(1, 2, 0),
        lambda y, x: jnp.tile(x, 2)[:, :, :15],
        lambda y, x: jnp.tile(x, 2)[:, :, 1:],
    ],
    ids=["reversed", "rotated", "the start of real data", "the end of real data"],
)
def test_only_padding_is_taken_for_padding(between):
    arguments = integers((2, 4, 8)), integers((8, 15), seed=1), integers((15, 8), seed=2)
    result = rewrite_exactly(lambda x, v, w: between(x @ v, x) @ w, *arguments, pipeline=PASS)
    assert product_types(result.text)[-1] == ["2x4x16", "16x8", "2x4x8"]


def test_a_strided_slice_is_no_padding():
    pipeline = f"{PASS}{{multiple=16 max-growth=4}}"
    result = rewrite_exactly(
        lambda x, w: lax.slice(x, (0, 0), (16, 16), (1, 2)) @ w,
        integers((16, 16)),
        integers((8, 16), seed=1),
        pipeline=pipeline,
    )
    assert result.report.rewrites(PASS)


def test_an_operand_that_is_padded_in_a_branch_is_padded_again_after_it():
    def model(x, w):
        return lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w) + x @ w

    rewrite_exactly(model, integers((8, 15)), integers((15, 8)), pipeline=f"simplify,{PASS}")


def language_model_loss(embedding, x, labels):
    logits = x @ embedding.astype(BF16).T
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels).mean()


def test_default_pads_the_vocabulary_product_and_both_gradients_to_64():
    text = lower(
        jax.value_and_grad(language_model_loss, (0, 1)),
        *abstract((50257, 768), dtype=jnp.float32),
        *abstract((3, 1023, 768)),
        *abstract((3, 1023), dtype=jnp.int32),
    )
    result = shp.rewrite(text, target="cuda:sm_90")
    products = product_types(result.text)
    assert len(products) == 3
    assert all("3x1023x50304" in types for types in products)
    assert result.text.count("stablehlo.pad") == 2  # The embedding, and the logits' gradient.


@pytest.mark.usefixtures("every_rewrite_pays")
def test_default_pads_a_long_side_of_a_product_in_f32():
    arguments = integers((1024, 1024), "float32"), integers((1024, 1001), "float32", seed=1)
    result = rewrite_exactly(jnp.matmul, *arguments, pipeline=f"{PASS}{{only-profitable}}")
    assert product_types(result.text) == [["1024x1024", "1024x1024", "1024x1024"]]


@pytest.mark.parametrize(("precision", "override"), [("highest", "1"), (None, "0")])
def test_f32_is_not_padded_where_it_gets_no_tensor_cores(precision, override, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    arguments = abstract((1024, 1024), (1024, 1001), dtype=jnp.float32)
    text = lower(lambda x, w: jnp.matmul(x, w, precision=precision), *arguments)
    assert not shp.rewrite(text, target="cuda:sm_90").report.rewrites(PASS)


@pytest.mark.parametrize(
    ("function", "arguments", "reason"),
    [
        (conv, abstract((64, 56, 56, 250), (3, 3, 250, 250), dtype=jnp.float16), "left to XLA"),
        (conv, abstract((1, 8, 8, 250), (3, 3, 250, 250)), "would not pay"),
        (conv, abstract((256, 224, 224, 3), (7, 7, 3, 48)), "max-growth"),
        (jnp.matmul, abstract((32, 768), (768, 50257)), "would not pay"),
        (jnp.matmul, abstract((128, 12, 197, 64), (128, 12, 64, 197)), "would not pay"),
    ],
)
def test_default_says_why_padding_would_not_pay(function, arguments, reason):
    report = shp.rewrite(lower(function, *arguments), target="cuda:sm_90").report
    assert not report.rewrites(PASS)
    assert [reason in entry.message for entry in report.declines(PASS)] == [True]


def segmenter(x, first, middle, last, bias, *, before=relu, after=relu):
    """Three input channels and two classes, so neither end can be aligned."""
    return conv(after(conv(before(conv(x, first) + bias), middle) + bias), last)


SEGMENTER_SHAPES = (2, 128, 128, 3), (1, 1, 3, 45), (3, 3, 45, 45), (1, 1, 45, 2), (45,)
PROFITABLE = f"simplify,{PASS}{{only-profitable}}"


def padded_activations(text):
    return [sum(x.endswith("128x48") for x in types) for types in product_types(text)]


@pytest.mark.usefixtures("every_rewrite_pays")
def test_a_convolution_that_cannot_be_aligned_takes_the_padding_of_its_neighbor():
    x, *weights = (integers(shape, seed=n) for n, shape in enumerate(SEGMENTER_SHAPES))
    x[0, 0, 0, 0] = np.inf
    text = rewrite_exactly(segmenter, x, *weights, pipeline=PROFITABLE).text
    assert padded_activations(text) == [1, 2, 1]
    assert "128x128x45" not in text
    assert not shp.rewrite(text, PROFITABLE, target="cuda:sm_90").report.rewrites(PASS)


@pytest.mark.parametrize(("layers", "padded"), [(1, 0), (3, 3), (7, 7)])
def test_convolutions_that_pay_only_together_are_padded(layers, padded):
    def stack(x, weights):
        for w in weights:
            x = jax.nn.relu(conv(x, w))
        return x

    x, *weights = abstract((32, 256, 256, 45), *[(3, 3, 45, 45)] * layers)
    result = shp.rewrite(lower(stack, x, weights), PROFITABLE, target="cuda:sm_90")
    assert len(result.report.rewrites(PASS)) == padded
    assert result.text.count("stablehlo.slice") == bool(padded)


def test_a_loss_s_gradient_is_computed_on_the_padded_logits():
    """A `pad` of the gradient would keep XLA from writing that over the logits."""

    def loss(x, w, labels):
        return optax.softmax_cross_entropy(x @ w, jax.nn.one_hot(labels, 30522)).sum()

    labels = jax.ShapeDtypeStruct((4096,), jnp.int32)
    text = lower(jax.grad(loss, (0, 1)), *abstract((4096, 768), (768, 30522)), labels)
    text = shp.rewrite(text, PROFITABLE, target="cuda:sm_90").text
    assert all("30528" in " ".join(types) for types in product_types(text))
    assert re.search(r"stablehlo.exponential .* tensor<4096x30528xbf16>", text)


def test_default_needs_tensor_cores_for_the_type():
    text = lower(jnp.matmul, *abstract((4096, 768), (768, 50257)))
    (decline,) = shp.rewrite(text, target="cuda:sm_75").report.declines(PASS)
    assert decline.cause == "no-gain"


def test_the_decomposition_of_raised_attention_is_left_alone():
    text = lower(jax.nn.dot_product_attention, *abstract(*[(1, 63, 2, 16)] * 3))
    assert shp.rewrite(text, PASS).report.rewrites(PASS)
    report = shp.rewrite(text, f"raise-attention,{PASS}").report
    assert report.rewrites("raise-attention") and not report.rewrites(PASS)


@pytest.mark.gpu
def test_padded_products_agree_on_the_gpu():
    def step(x, w, embedding):
        y = conv(jax.nn.relu(conv(x, w)), w)
        return jnp.mean(jnp.square((y @ embedding).astype(jnp.float32)))

    arguments = normal((8, 16, 16, 250)), normal((3, 3, 250, 250), seed=1), normal((250, 1001))
    text = lower(jax.grad(step, (0, 1, 2)), *arguments)
    padded = shp.rewrite(text, PASS, target="cuda").text
    results = [run(module, *arguments, platform="cuda") for module in (padded, text)]
    for after, before in zip(*results, strict=True):
        assert relative_error(after, before) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_returned_f32_logits_are_computed_in_aligned_pieces(is_tied):
    def logits(x, w, bias):
        return x @ (w.T if is_tied else w) + bias

    shapes = (2048, 512), (16411, 512) if is_tied else (512, 16411), (16411,)
    given = [integers(shape, np.float32, seed) for seed, shape in enumerate(shapes)]
    fast = shp.optimize(logits, target="cuda", require=[PASS])
    assert "computed 16411 columns 1088 at a time" in str(fast.report(*given))
    assert np.array_equal(fast(*given), logits(*given))


RETURNED = {
    "logits": lambda y: y,
    "widened": lambda y: y.astype(jnp.float32),
    "with the best word": lambda y: (y, y.argmax(-1)),
    "shifted by the maximum": lambda y: y - y.max(-1, keepdims=True),
    "with the last token's": lambda y: (y, y[:, -1] * 2),
    "with a mean": lambda y: (y, y.max(-1).astype(jnp.float32).mean()),
}


def head(name):
    return lambda x, w: RETURNED[name](x @ w.astype(x.dtype).T)


@pytest.mark.parametrize("name", RETURNED)
@pytest.mark.usefixtures("every_rewrite_pays")
def test_a_returned_result_in_pieces_is_the_same(name, monkeypatch):
    monkeypatch.setattr(returned, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(returned, "_NARROWEST_PIECE", 8)
    given = integers((2, 37, 16), jnp.bfloat16, 0), integers((1031, 16), np.float32, 1)
    pipeline = f"simplify,{PASS}{{only-profitable}}"
    text = shp.rewrite(lower(head(name), *given), pipeline, target="cuda").text
    assert "stablehlo.while" in text
    expected = jax.tree.leaves(jax.jit(head(name))(*given))
    assert all(map(np.array_equal, run(text, *given), expected))
    assert not shp.rewrite(text, pipeline, target="cuda").report.rewrites(PASS)


@pytest.mark.parametrize("name", ["logits", "with the best word"])
@pytest.mark.parametrize("devices", [1, 2])
def test_a_returned_result_is_not_held_twice(name, devices):
    """XLA:CPU's figure serves, since in f32 it holds the same tensors as a GPU."""
    mesh = jax.make_mesh(
        (devices,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    by_batch = jax.NamedSharding(mesh, jax.P("data"))
    x = jax.ShapeDtypeStruct((8, 1024, 768), jnp.float32, sharding=by_batch)
    fast = shp.optimize(head(name), target="cuda", require=[PASS])
    compiled = fast.lower(x, jax.ShapeDtypeStruct((50257, 768), jnp.float32)).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 0.6 * 8 * 1024 * 50257 * 4 / devices
    assert not offline_gpu.count_collectives(compiled.as_text())
