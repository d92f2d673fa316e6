"""What `default` does for a CPU, and that other platforms get none of it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from tests.support import in_float64, normal, relative_error

pytestmark = pytest.mark.each_jax

CPU_PASSES = {"unroll-depthwise", "canonicalize-convolutions"}
OTHERS = [("rocm",), ("tpu",), ("cuda", "cpu"), ("cpu", "tpu")]
WEIGHTS = normal((16, 1, 3, 3), "float32") / 3, normal((16, 16, 3, 3), "float32", 1) / 12
X = normal((2, 16, 12, 12), "float32", 2)


def model(weights, x):
    """A depthwise convolution, and then a channels-first one in a loop."""
    x = jax.lax.conv_general_dilated(x, weights[0], (1, 1), "SAME", feature_group_count=16)

    def step(x, _):
        return jnp.tanh(jax.lax.conv(x, weights[1], (1, 1), "SAME")), None

    return jax.lax.scan(step, x, length=3)[0]


def fired(report):
    return {entry.pass_name for entry in report.rewrites()} & CPU_PASSES


def through_optimize(function):
    fast = shp.optimize(function, fallback=False)
    return fast(WEIGHTS, X), fast.report(WEIGHTS, X)


def through_freeze(function):
    frozen = shp.freeze(function, WEIGHTS, fallback=False)
    return frozen(X), frozen.report(X)


def through_enable(function):
    with shp.enable(fallback=False) as enabled:
        results = jax.jit(function)(WEIGHTS, X)
    return results, enabled.reports[-1]


@pytest.mark.parametrize("run", [through_optimize, through_freeze, through_enable])
@pytest.mark.parametrize(
    "function",
    [model, jax.grad(lambda weights, x: (model(weights, x) ** 2).sum())],
    ids=["inference", "gradient"],
)
def test_a_cpu_gets_both_passes(run, function):
    with jax.default_device("cpu"):
        results, report = run(function)
    assert fired(report) == CPU_PASSES
    assert re.match(r"About \S+x faster .*: .*depthwise.* given a faster form", report.verdict)
    expected = jax.tree.leaves(in_float64(function, WEIGHTS, X))
    assert max(map(relative_error, jax.tree.leaves(results), expected)) < 2e-6


def test_enable_finds_a_loop_s_convolution_in_a_called_function():
    step = jax.jit(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"))

    def function(weights, x):
        return jax.lax.fori_loop(0, 3, lambda _, x: step(x, weights[1]), x)

    with jax.default_device("cpu"):
        assert fired(through_enable(function)[1]) == {"canonicalize-convolutions"}


@pytest.mark.parametrize("platforms", [("cpu",), *OTHERS], ids=",".join)
def test_only_a_cpu_gets_them(platforms):
    expected = CPU_PASSES if platforms == ("cpu",) else set()
    lowered = jax.jit(model).trace(WEIGHTS, X).lower(lowering_platforms=platforms)
    exported = jax.export.export(jax.jit(model), platforms=platforms)(WEIGHTS, X)
    assert fired(shp.rewrite(lowered).report) == fired(shp.rewrite(exported).report) == expected
    text = jax.export.export(jax.jit(shp.optimize(model)), platforms=platforms)(WEIGHTS, X)
    layouts = re.findall(r"dim_numbers = \[(.*?)\]", text.mlir_module())
    guarded = ["b, 0, 1, f", "b, f, 0, 1"]  # The second runs only if a weight is not finite.
    assert layouts == (guarded if expected else ["b, f, 0, 1"] * 2 * len(platforms))


def test_the_text_of_an_export_for_several_platforms_is_portable():
    exported = jax.export.export(jax.jit(model), platforms=("cuda", "cpu"))(WEIGHTS, X)
    assert shp.rewrite(exported.mlir_module()).report.target == "portable"


@pytest.mark.parametrize("platforms", OTHERS, ids=",".join)
def test_other_platforms_keep_their_associative_scans(platforms):
    def kinds(function):
        traced = jax.jit(function).trace(np.ones(5000, np.float32))
        text = traced.lower(lowering_platforms=platforms).as_text()
        return re.findall(r"is_associative = \w+|stablehlo.reduce_window", text)

    assert kinds(shp.optimize(jnp.cumsum)) == kinds(jnp.cumsum) != []


@pytest.mark.parametrize("platforms", [("rocm",), ("tpu",)], ids=",".join)
def test_other_devices_get_neither_cudnn_calls_nor_barriers(platforms):
    def function(x, w):
        x = jax.lax.conv(x, w, (1, 1), "SAME")
        return jax.nn.dot_product_attention(x, x, x)

    pipeline = "simplify,raise-attention,cudnn-attention"
    fast = jax.jit(shp.optimize(function, pipeline=pipeline, target="cuda:sm_90", fallback=False))
    traced = fast.trace(normal((1, 16, 2, 64)), normal((16, 16, 1, 1)))
    text = traced.lower(lowering_platforms=platforms).as_text()
    assert "__cudnn" not in text and "optimization_barrier" not in text
