import copy
import gc
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stablehlo_passes as shp
from benchmarks.models.resnet import ResNet
from tests.passes.products import conv
from tests.support import in_float64, normal, random_variables, relative_error

pytestmark = pytest.mark.each_jax

BF16 = jnp.bfloat16
PARAMS = {"w": normal((16, 32), "float32"), "scale": normal((32,), "float32", 1)}
X = normal((8, 16), "float32", 2)


def layer(params, x):
    return (x @ jnp.tanh(params["w"])) * jnp.exp(params["scale"])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_work_on_the_weights_leaves_the_call_and_no_literal_enters_it():
    serve = shp.freeze(layer, PARAMS)
    assert_close(serve(X), layer(PARAMS, X))
    text = serve.lower(X).as_text()
    assert "tanh" not in text and "exponential" not in text
    assert not re.search(r'dense<["\[]', text)
    assert "moved 2 ops" in str(serve.report(jax.ShapeDtypeStruct(X.shape, X.dtype)))


def test_resnet_is_left_with_convolutions_biases_and_relus():
    model, x = ResNet.tiny(), normal((2, 16, 16, 3), "float32")
    variables = random_variables(model, x)
    serve = shp.freeze(model.apply, variables, target="cuda:sm_90", require=["fold-into-weights"])
    assert serve.check(x).agrees
    text = serve.lower(x).as_text()
    assert "rsqrt" not in text and "multiply" not in text
    assert text.count("x[o, 0, 1, i]") == text.count("stablehlo.convolution") == 12


def test_biased_convolutions_in_a_row_are_not_miscompiled_on_the_cpu():
    def network(params, x):
        for w in params["kernels"]:
            x = jax.nn.relu(conv(x, (w / 32).astype(BF16)) + params["bias"].astype(BF16))
        return x.mean((1, 2)) @ params["head"].astype(BF16)

    kernels = [normal((size, size, 256, 256), "float32") for size in (1, 3)]
    params = {"kernels": kernels, "bias": normal(256, "float32"), "head": normal((256, 1000))}
    x = normal((2, 7, 7, 256))
    assert relative_error(shp.freeze(network, params)(x), network(params, x)) < 1e-2


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_convolutions_that_share_a_kernel_share_its_stored_copy(target):
    def network(w, x):
        x = jnp.tanh(conv(jnp.tanh(conv(x, w)), w))
        return lax.fori_loop(0, 2, lambda _, x: jnp.tanh(conv(x, w)), x)

    w, x = normal((3, 3, 16, 16)) / 12, normal((2, 8, 8, 16), seed=1)
    serve = shp.freeze(network, w, pipeline="simplify", target=target)
    kernels = re.findall(r"stablehlo.convolution\(%\w+, (%\w+)\)", serve.lower(x).as_text())
    assert len(kernels) == 3 and len(set(kernels)) == 1
    assert relative_error(serve(x), in_float64(network, w, x)) < 2e-2


def test_check_raises_on_a_mismatch():
    serve = shp.freeze(lambda params, x: layer(params, x) + len(calls), PARAMS)
    calls = []
    serve(X)
    calls.append("the function changes")
    with pytest.raises(shp.Error):
        serve.check(X)


def test_a_signature_is_traced_once_and_batch_sizes_share_the_stored_weights():
    traces = []
    serve = shp.freeze(lambda params, x: traces.append(x.shape) or layer(params, x), PARAMS)
    serve(X)
    stored = [x for x in jax.live_arrays() if x.shape == (16, 32)]
    for x in (X, X[:3], X[:3]):
        assert_close(serve(x), layer(PARAMS, x))
    assert traces == [(8, 16), (3, 16)]
    assert sum(x.shape == (16, 32) for x in jax.live_arrays()) <= len(stored)


def test_signatures_that_prepare_the_weights_differently_do_not_share_them():
    def function(params, x, power):
        return x @ params["w"] ** power

    serve = shp.freeze(function, PARAMS, static_argnums=2)
    for power in (2, 3):
        assert_close(serve(X, power), function(PARAMS, X, power))


def test_a_barrier_keeps_work_in_the_call():
    serve = shp.freeze(lambda params, x: layer(lax.optimization_barrier(params), x), PARAMS)
    assert "tanh" in serve.lower(X).as_text()


def test_static_keyword_and_donated_arguments_and_any_results():
    def function(params, x, power, *, shift):
        return {"y": (layer(params, x) ** power + shift["by"])[:, :16], "w": -params["w"]}

    serve = shp.freeze(function, PARAMS, static_argnames="power", donate_argnums=1)
    for power in (1, 2, 1):
        x = jnp.array(X)
        expected = function(PARAMS, X, power, shift={"by": 3.0})
        jax.tree.map(assert_close, serve(x, power, shift={"by": 3.0}), expected)
        assert x.is_deleted()


def test_later_changes_to_the_weights_are_not_seen():
    params = jax.tree.map(np.copy, PARAMS)
    serve = shp.freeze(layer, params)
    params["w"][:], params["scale"] = 0, None
    assert_close(serve(X), layer(PARAMS, X))


def test_jax_transformations_see_the_function_itself():
    serve = shp.freeze(layer, PARAMS)
    expected = layer(PARAMS, X)
    assert_close(jax.jit(lambda: serve(X))(), expected)
    assert_close(serve(X), expected)
    assert_close(jax.vmap(serve)(X), expected)
    gradients = (
        jax.grad(lambda x, f=f: f(x).sum())(X) for f in (serve, lambda x: layer(PARAMS, x))
    )
    assert_close(*gradients)


def test_traced_weights():
    def apply(params):
        return shp.freeze(layer, params)(X)

    stacked = jax.tree.map(lambda w: np.stack([w, -w]), PARAMS)
    assert_close(jax.jit(apply)(PARAMS), layer(PARAMS, X))
    assert_close(jax.vmap(apply)(stacked), jax.vmap(layer, (0, None))(stacked, X))
    gradients = (
        jax.grad(lambda p, f=f: f(p).sum())(PARAMS) for f in (apply, lambda p: layer(p, X))
    )
    jax.tree.map(assert_close, *gradients)


def test_a_function_that_closes_over_a_tracer():
    def scaled(scale):
        return shp.freeze(lambda params, x: layer(params, x) * scale, PARAMS)(X)

    assert_close(jax.jacfwd(scaled)(2.0), layer(PARAMS, X))


def test_a_function_frozen_inside_a_trace_can_be_used_after_it():
    made = []

    def first_use(x):
        made.append(shp.freeze(layer, {**PARAMS, "scale": PARAMS["scale"].astype("float64")}))
        return made[0](x)

    assert_close(jax.jit(first_use)(X), layer(PARAMS, X))
    assert_close(made[0](X), layer(PARAMS, X))


def test_mutable_weights_run_as_under_jit():
    weights = jax.new_ref(jnp.ones(16))
    serve = shp.freeze(lambda w, x: x * w[...], weights)
    weights[...] *= 2
    assert_close(serve(X), 2 * X)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_the_weights_and_what_is_stored_are_freed(target):
    def count():
        gc.collect()
        return sum(123 in x.shape for x in jax.live_arrays())

    before = count()
    params = {"w": jnp.asarray(normal((16, 123), "float32")), "scale": np.zeros(123)}
    serve = shp.freeze(layer, params, target=target)
    serve(X), serve.lower(X), serve.check(X), jax.vmap(serve)(X)
    assert count() > before
    del serve, params
    assert count() == before


def test_effects_on_the_weights_happen_in_every_call():
    seen = []

    def function(params, x):
        jax.debug.callback(seen.append, params["scale"].sum(), ordered=True)
        return layer(params, x) + constant

    constant = jnp.arange(32.0)
    serve = shp.freeze(function, PARAMS)
    for _ in range(2):
        assert_close(serve(X), layer(PARAMS, X) + constant)
    jax.effects_barrier()
    assert_close(seen, [PARAMS["scale"].sum()] * 2)


def test_loops_and_branches_give_up_their_invariant_work():
    def function(params, x):
        def step(carry, w):
            x, changing = carry
            y = jnp.tanh(x.astype(BF16) @ w.astype(BF16)) * jnp.cos(params["gain"]) + changing
            return (y, changing * 2), None

        (x, _), _ = lax.scan(step, (x, params["gain"]), params["stack"])
        return lax.cond(x.sum() > 0, lambda: x * jnp.sin(params["gain"]), lambda: x)

    params = {"stack": normal((3, 16, 16), "float32"), "gain": normal((16,), "float32", 1)}
    serve = shp.freeze(function, params)
    assert serve.check(X).agrees and serve.check(-X).agrees
    text = serve.lower(X).as_text()
    assert "sine" not in text
    assert not re.search(r"convert .*16x16xf32", text)


def test_a_constant_table_is_not_converted_whole_in_each_call():
    def function(params, x, row):
        return layer(params, x) + jnp.sin(jnp.arange(96.0)).reshape(3, 32)[row].astype(BF16)

    assert "3x32xbf16" not in shp.freeze(function, PARAMS).lower(X, 1).as_text()


def test_quantized_and_broadcast_weights_are_not_stored_expanded():
    def function(params, x):
        return x @ (params["w"].astype(x.dtype) * params["scale"]) + 2 * params["scale"][None]

    params = {"w": np.ones((16, 32), np.int8), "scale": PARAMS["scale"], "key": jax.random.key(0)}
    serve = shp.freeze(function, params)
    assert_close(serve(X), function(params, X))
    (kept, stored), _ = serve.lower(X).args_info[0]
    assert [x.shape for x in stored] == [(1, 32)]
    assert [x.dtype for x in kept if x.shape == (16, 32)] == [np.int8]


@pytest.mark.parametrize(("weight", "outcome"), [(0.5, "folded"), (300.0, "overflow f16")])
def test_f16_weights_are_checked_by_their_values(weight, outcome):
    params = jnp.full((16, 32), weight, "float16"), jnp.linspace(1, 300, 32, dtype="float16")
    serve = shp.freeze(lambda p, x: (x @ p[0]) * p[1], params, target="cuda:sm_90")
    x = (X / 256).astype("float16")
    assert outcome in str(serve.report(x))
    assert np.isfinite(serve(x)).all() and serve.check(x).agrees


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_stay_sharded(axis_type):
    mesh = jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    specs = {"w": P(None, "model"), "scale": P("model")}, P("data")
    params, x = jax.device_put((PARAMS, X), jax.tree.map(lambda s: NamedSharding(mesh, s), specs))
    serve = shp.freeze(layer, params)
    assert_close(serve(x), layer(PARAMS, X))
    assert serve(x).sharding.is_equivalent_to(NamedSharding(mesh, P("data", "model")), 2)
    compiled = serve.lower(x).compile().as_text()
    assert "tanh" not in compiled and "all-gather" not in compiled and "f32[16,8]" in compiled


def test_the_passes_see_each_sharding_of_the_arguments():
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    serve = shp.freeze(
        lambda w, x: x @ w, normal((8, 8)), pipeline="pad-for-tensor-cores", fallback=False
    )
    for spec, is_padded in ((P(), True), (P("rows"), False)):
        x = jax.device_put(normal((30, 8)), NamedSharding(mesh, spec))
        assert bool(serve.report(x).rewrites("pad-for-tensor-cores")) == is_padded


def test_a_shard_map_over_weights_that_are_on_one_device():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    per_shard = jax.shard_map(
        lambda w: w - w.mean(), mesh=mesh, in_specs=P("model"), out_specs=P("model")
    )
    assert shp.freeze(lambda w, x: x @ per_shard(jnp.sin(w)), PARAMS["w"]).check(X).agrees


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((PARAMS, layer), {}, "takes a function"),
        ((layer, {"w": "text"}), {}, r"params\['w'\] is a str"),
        ((layer, PARAMS), {"donate_argnums": 0}, "holds the frozen weights"),
        ((layer, PARAMS), {"static_argnames": ["params"]}, "holds the frozen weights"),
        ((layer, PARAMS), {"in_shardings": None}, "device_put"),
    ],
)
def test_bad_input_is_explained(arguments, options, message):
    with pytest.raises(shp.Error, match=message):
        shp.freeze(*arguments, **options)


@pytest.mark.gpu
def test_every_convolution_of_a_frozen_resnet_is_fused_on_the_gpu():
    model, x = ResNet(blocks=(1,), width=32), normal((8, 32, 32, 3), "float32")
    variables = random_variables(model, x)
    serve = shp.freeze(model.apply, variables)
    assert relative_error(serve(x), jax.jit(model.apply)(variables, x)) < 2e-2
    compiled = serve.lower(x).compile().as_text()
    assert compiled.count('custom_call_target="__cudnn$convBiasActivationForward"') == 5


def doubled_product(w, x):
    return x @ (2 * w)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_works_and_keeps_the_options(duplicate):
    w, x = np.eye(4, dtype=np.float32), np.arange(8, dtype=np.float32).reshape(2, 4)
    frozen = shp.freeze(doubled_product, w, pipeline="simplify")
    frozen(x)
    twin = duplicate(frozen)
    np.testing.assert_array_equal(twin(x), 2 * x)
    assert twin.report(x).pipeline == "simplify" and twin.report(x).rewrites("freeze")


@pytest.mark.parametrize("function", [jax.nn.softmax, lambda z: z == z.max(-1, keepdims=True)])
def test_a_stored_value_agrees_with_its_stored_maximum(function):
    """The call finishes the function, since that reads fewer bytes than storing its result."""

    def model(params, x):
        logits = (params[0] * 8 + params[1]).astype(jnp.float32)
        return function(logits) * x + logits

    random = np.random.default_rng(0)
    params = [jnp.asarray(random.standard_normal((64, 32)), jnp.bfloat16) for _ in range(2)]
    x = jnp.full((64, 32), 1000.0)
    shares = shp.freeze(model, params)(x) - shp.freeze(model, params)(0 * x)
    assert np.allclose(shares.sum(-1), 1000, atol=0.01)


def two_convolutions(ws, x):
    channels_first = ("NCHW", "OIHW", "NCHW")
    return conv(jax.nn.relu(conv(x, ws[0], channels_first) + 1), ws[1], channels_first)


@pytest.mark.parametrize(
    ("function", "weights", "x", "stored"),
    [
        (two_convolutions, (2, 16, 16, 3, 3), (1, 16, 8, 8), "tensor<3x3x16x16xf32>"),
        (lambda ws, x: x @ ws[0].T, (1, 48, 32), (4, 32), "tensor<32x48xbf16>"),
    ],
)
def test_a_cpu_gets_half_precision_weights_in_its_own_layout(function, weights, x, stored):
    ws, x = list(normal(weights)), normal(x, seed=1)
    serve = shp.freeze(function, ws, target="cpu", fallback=False)
    assert serve(x).dtype == BF16
    assert relative_error(serve(x), in_float64(function, ws, x)) < 2**-7
    assert stored in re.search(r"@main\(.*", serve.lower(x).as_text())[0]
