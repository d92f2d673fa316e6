import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stablehlo_passes.runtime import progress
from tests.cli.samples import WAVES
from tests.support import lower, lowered_for_cuda, normal

pytestmark = pytest.mark.each_jax


def test_check_passes(command):
    status, out, _ = command("check", "--split-input-file", stdin=f"{WAVES}// -----\n{WAVES}")
    assert status == 0 and out.count("after 1 rewrite(s), the results are identical") == 2


def test_check_names_the_first_rewrite_that_changes_a_result(command):
    text = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %unused = stablehlo.sine %x : tensor<4xf32>
      %0 = stablehlo.sine %x : tensor<4xf32>
      %1 = stablehlo.sine %0 : tensor<4xf32>
      return %1 : tensor<4xf32>
    }"""
    status, _, err = command("check", "-p", "record,sine-to-cosine,simplify", stdin=text)
    assert status == 1 and "1 of 1 results differ" in err
    assert "<stdin>:3:12: note: the first rewrite that changes a result is number 3" in err
    assert command("check", "--sine-to-cosine", "--max-rewrites", 1, stdin=text).status == 0


@pytest.mark.parametrize("pipeline", ["", "simplify"])
def test_a_cumulative_sum_that_is_lowered_for_a_gpu_runs_on_a_cpu(command, pipeline):
    count, x = jax.jit(lambda x: jnp.cumsum(jnp.ones_like(x))), np.zeros(5, "i4")
    exported = jax.export.export(count, platforms=["cuda"])(x)
    for source in (lowered_for_cuda(count, x), exported.serialize(), exported.mlir_module()):
        assert "[1 2 3 4 5]" in command("run", "-p", pipeline, "--target", "cpu", stdin=source).out


def test_the_budget_stops_constant_folding(command):
    text = lower(lambda x: (x + jnp.arange(4.0).sum(), x * jnp.arange(4.0).max()), normal(4))
    for count in range(3):
        out = command("opt", "--fold-constants", "--max-rewrites", count, stdin=text).out
        assert out.count("stablehlo.reduce") == 2 - count


def test_run_with_arguments_from_a_file(command):
    half, index = normal(4), np.int32(2)
    np.savez("in.npz", z=half, b=half.astype(np.float64), a=np.int64(2))
    text = lower(lambda x, y, i: (x[i], y.astype(jnp.float32)), half, half, index)
    assert command("run", "--arguments", "in.npz", "-o", "out.npz", stdin=text).status == 0
    with np.load("out.npz") as results:
        assert results["arr_0"].view(half.dtype) == half[2]
        np.testing.assert_array_equal(results["arr_1"], half.astype(np.float32))


def test_the_seed_picks_the_arguments(command):
    outputs = [command("run", "--seed", seed, stdin=WAVES).out for seed in (0, 0, 1)]
    assert outputs[0].startswith("result 0: 4xf32\n[") and outputs[0] == outputs[1] != outputs[2]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([], "takes 1 arguments, and the file has 0"),
        ([np.zeros(3, np.int8)], "is int8[3]"),
        ([np.array([1, 300])], "does not fit 2xi8"),
        ([np.array([1, 0.5])], "does not fit 2xi8"),
        ([np.array([None, 1])], "can't read the .npz file"),
    ],
)
def test_arguments_that_do_not_fit(refusal, arrays, message):
    np.savez("in.npz", *arrays)
    text = lower(jnp.negative, np.zeros(2, np.int8))
    assert message in refusal("run", "--arguments", "in.npz", stdin=text)


def test_a_partitioned_module(command):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:4], "rows"), jax.P("rows"))
    x = jax.device_put(np.arange(8, dtype=np.int32), rows)
    np.savez("in.npz", x)
    text = lower(lambda x: x.sum() + x, x)
    assert "[28 29 30 31 32 33 34 35]" in command("run", "--arguments", "in.npz", stdin=text).out


def test_the_only_public_function_stands_in_for_main(command, refusal):
    text = WAVES.replace("@main", "@waves")
    assert command("check", stdin=text).status == 0
    assert "2 public functions" in refusal("check", stdin=text + WAVES.replace("@main", "@more"))


def test_elided_constants_can_be_rewritten_and_not_run(command, refusal):
    text = WAVES.replace("stablehlo.tan %x", "stablehlo.constant dense_resource<__elided__>")
    assert "__elided__" in command("opt", "--default", "--target=cuda", stdin=text).out
    message = refusal("run", stdin=text)
    assert message.startswith("<stdin>:2:8: error:") and "elided" in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WAVES.replace("4x", "?x").replace("%1 = ", "// ").replace("%1", "%0"), "static tensors"),
        (WAVES.replace("4x", f"{10**13}x"), "GiB of memory"),
        (
            WAVES.replace("tan %x :", "custom_call @missing(%x) : (tensor<4xf32>) ->"),
            "XLA can't run the module",
        ),
        (
            WAVES.replace("stablehlo.tan %x :", "call @f(%x) : (tensor<4xf32>) ->")
            + "func.func private @f(tensor<4xf32>) -> tensor<4xf32>",
            "@f has no body",
        ),
        (
            """func.func @main() -> tensor<f32> {
              %t = stablehlo.after_all : !stablehlo.token
              %0:2 = "stablehlo.infeed"(%t) : (!stablehlo.token) -> (tensor<f32>, !stablehlo.token)
              return %0#0 : tensor<f32>
            }""",
            "would wait for the host",
        ),
        (
            WAVES.replace(
                "stablehlo.tan %x :",
                '"stablehlo.collective_permute"(%x) '
                "{source_target_pairs = dense<[[0, 1], [1, 0]]> : tensor<2x2xi64>} "
                ": (tensor<4xf32>) ->",
            ),
            "XLA can't run the module",
        ),
        (f"module attributes {{mhlo.num_replicas = 2}} {{{WAVES}}}", "several replicas"),
        (f"module attributes {{mhlo.num_partitions = 0}} {{{WAVES}}}", "positive integer"),
        (f'module attributes {{mhlo.num_partitions = "x"}} {{{WAVES}}}', "positive integer"),
    ],
)
def test_modules_that_can_t_run(refusal, text, message):
    assert message in refusal("run", stdin=text)


def test_bench_times_a_module_that_donates_its_argument(command):
    text = jax.jit(lambda x: x.T.T + 1, donate_argnums=0).lower(normal((4, 4))).as_text()
    status, out, _ = command("bench", "--rounds", 1, "--target", "cpu", stdin=text)
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[1:]] == ["before", "after", "speed-up"]


def test_bench_does_not_time_a_wrong_rewrite(refusal):
    assert "results differ" in refusal("bench", "--sine-to-cosine", stdin=WAVES)


def test_verbose_logs_the_progress_of_bench(command, monkeypatch, request):
    request.addfinalizer(functools.partial(progress.logger.setLevel, progress.logger.level))
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(progress.logger, name, getattr(progress.logger, name))
    module = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    status, _, err = command("bench", "--rounds", 1, "--verbose", stdin=module)
    assert status == 0 and "stablehlo-passes: the original: compiling\n" in err
    assert err.endswith("stablehlo-passes: timing, round 1 of 1\n")
