"""A form of call is tried before its first use, and what fails stays out of the program."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.backends.cudnn import versions
from stablehlo_passes.backends.cudnn.attention.calls import BACKWARD_WITH_BIAS
from stablehlo_passes.backends.cudnn.attention.samples import AttentionSample
from stablehlo_passes.backends.lowerings import SAMPLES
from stablehlo_passes.composites.attention.description import HIDING
from stablehlo_passes.composites.attention.formula import Formula
from stablehlo_passes.composites.attention.roles import Sizes
from stablehlo_passes.framework import target as targets
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io import writing
from stablehlo_passes.runtime.first_use import device, guard, trial
from stablehlo_passes.runtime.first_use.verdicts import Outcome, TrialResult
from tests.cudnn.fake_gpu import FakeGpu, changing, raising
from tests.cudnn.layers import attend, calls_in, tokens, training
from tests.support import normal, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("every_rewrite_pays")]

H100 = "cuda:sm_90"
REFUSAL = "INTERNAL: [cudnn_frontend] Error: No valid execution plans built."
SAMPLE = AttentionSample(Sizes(1, 2, 2, 40, 40, 16, 16))
MASKED = dataclasses.replace(SAMPLE, causal=True, bias=(1, 2, 40, 40))
DROPPING = dataclasses.replace(MASKED, has_dropout=True)
OUT, LSE, D_Q, D_K, D_V = range(5)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    return FakeGpu().install(monkeypatch, tmp_path)


def lowered(function, *arguments, target=H100, **options):
    """The report and the text, from a function that JAX has not seen."""
    fast = shp.optimize(functools.partial(function), target=target, fallback=False, **options)
    return fast.report(*arguments), fast.lower(*arguments).as_text()


def verdict(gpu, target=H100, sample=SAMPLE):
    return trial.verdict_on(sample, Target.parse(target), gpu)


def test_layers_and_shapes_share_a_trial_and_a_warm_start_has_none(gpu):
    step = training(lambda x: attend(attend(x)))
    for shape in (2, 32, 2, 16), (5, 32, 6, 16):
        assert len(calls_in(lowered(step, normal(shape, jnp.bfloat16))[1])) == 4
    assert len(gpu.tried) == 1
    gpu.restart()
    assert len(calls_in(lowered(step, normal(shape, jnp.bfloat16))[1])) == 4
    assert not gpu.tried


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(raising(REFUSAL), "No valid execution plans"), (changing(D_K, np.negative), "off by 200")],
)
def test_a_failed_form_keeps_its_own_code_also_after_a_restart(gpu, kernel, reason):
    gpu.kernel = kernel
    for trials in 1, 0:
        report, text = lowered(training(), tokens())
        [decline] = report.declines()
        assert reason in decline.message and decline.source.file.endswith("layers.py")
        assert not report.rewrites("raise-attention") and not calls_in(text)
        assert len(gpu.tried) == trials
        gpu.restart()


def test_the_program_runs_after_a_real_refusal(gpu, monkeypatch):
    cpu = device.Device(jax.local_devices(backend="cpu")[0])
    monkeypatch.setattr(guard, "device_for", lambda *_: cpu)
    fast, x = shp.optimize(training(), target=H100, fallback=False), tokens()
    assert "was refused" in fast.report(x).declines()[0].message
    assert relative_error(fast(x), jax.jit(training())(x)) < 2**-7


def test_only_the_failed_form_is_declined_and_with_both_its_calls(gpu):
    gpu.kernel = raising(REFUSAL, if_it_has=BACKWARD_WITH_BIAS)
    step = training(lambda x, bias: attend(attend(x, bias)), argnums=(0, 1))
    for pipeline in "default", "raise-attention,cudnn-attention":
        _, text = lowered(step, tokens(), normal((1, 2, 32, 32)), pipeline=pipeline)
        assert [name.removeprefix("__cudnn$fmha") for name, _, _ in calls_in(text)] == [
            "Softmax",
            "SoftmaxBackward",
        ]


def test_a_required_pass_raises(gpu):
    gpu.kernel = raising(REFUSAL)
    with pytest.raises(shp.Error, match="No valid execution plans"):
        lowered(attend, tokens(), require="cudnn-attention")


def test_trials_can_be_switched_off(gpu):
    gpu.kernel = raising(REFUSAL)
    assert calls_in(lowered(attend, tokens(), trial=False)[1])
    assert not gpu.tried


def test_freeze_tries_too(gpu):
    gpu.kernel = raising(REFUSAL)
    frozen = shp.freeze(lambda w, x: attend(x * w), tokens(), target=H100)
    assert "was refused" in frozen.report(tokens()).declines("raise-attention")[0].message


def test_batch_norm_is_declined_with_its_gradient(gpu):
    step = training(lambda x: jax.nn.relu(jax.nn.standardize(x, (0, 1, 2))))
    x, pipeline = normal((2, 4, 2, 8), "float32"), "raise-batch-norm,cudnn-batch-norm"
    assert lowered(step, x, pipeline=pipeline)[1].count("cudnn_batch_norm_") == 2
    gpu.raw.device_kind, gpu.kernel = "another", raising(REFUSAL, if_it_has='"relu"')
    report, text = lowered(step, x, pipeline=pipeline)
    assert "cudnn_batch_norm_" not in text
    assert ["was refused" in entry.message for entry in report.declines()] == [True, True]


@pytest.mark.parametrize(
    "context",
    [jax.enable_x64, jax.checking_leaks, functools.partial(jax.transfer_guard, "disallow")],
)
def test_the_caller_s_modes_do_not_reach_the_trial(gpu, monkeypatch, context):
    monkeypatch.setattr("tests.cudnn.fake_gpu._executables", {})
    x = jax.ShapeDtypeStruct((1, 32, 2, 16), jnp.bfloat16)
    with context():
        report, _ = lowered(attend, x)
    assert len(gpu.tried) == 1 and not report.declines()


def with_one(value):
    def change(x):
        x[0, -1, -1, -1] += value
        return x

    return change


@pytest.mark.parametrize(
    ("index", "change"),
    [
        (D_Q, lambda x: x * 1.05),
        (LSE, lambda x: x + np.log(2)),
        (OUT, lambda x: x[:, :, ::-1]),
        (D_V, np.zeros_like),
        (OUT, with_one(0.2)),
        (D_K, with_one(np.nan)),
    ],
)
def test_a_planted_fault_is_found(gpu, index, change):
    gpu.kernel = changing(index, change)
    outcome, detail = verdict(gpu)
    assert outcome is Outcome.WRONG and f"result {index} " in detail


def in_float64(sample, _, q, k, v, d_out, other_out, other_lse, skipped, bias=0.0):
    """What a sample computes, for as many key heads as heads."""
    q, k, v, d_out, bias = (np.asarray(x, np.float64) for x in (q, k, v, d_out, bias))
    scale, band = q.shape[-1] ** -0.5, np.tri(q.shape[1], k.shape[1]) if sample.causal else 1
    exponentials = np.exp(np.einsum("bthd,bshd->bhts", q, k) * scale + bias) * band
    total = exponentials.sum(-1) + np.exp(other_lse)
    weights = exponentials / total[..., None] * ~skipped[..., None]
    out = np.einsum("bhts,bshd->bthd", weights, v) + other_out
    row_sums = np.einsum("bthd,bthd->bht", out, d_out)[..., None]
    d_scores = weights * (np.einsum("bthd,bshd->bhts", d_out, v) - row_sums) * scale
    return [
        out,
        np.log(total) * ~skipped,
        np.einsum("bhts,bshd->bthd", d_scores, k),
        np.einsum("bhts,bthd->bshd", d_scores, q),
        np.einsum("bhts,bthd->bshd", weights, d_out),
    ]


@pytest.mark.parametrize("sample", [SAMPLE, MASKED, DROPPING], ids=str)
def test_a_kernel_that_only_rounds_otherwise_passes(gpu, sample):
    given = []
    gpu.before_running = lambda arguments: given.append(arguments) or arguments
    gpu.kernel = lambda text, results: in_float64(sample, *given[-1])
    assert verdict(gpu, sample=sample) == TrialResult(Outcome.PASSED)


def plant(monkeypatch, method, fault):
    """`fault` gets a builder, what the expansion's formula was given, and its results."""
    right = getattr(Formula, method)

    def wrong(formula, *given):
        return fault(formula.b, formula, *given, right(formula, *given))

    def compile_with_fault(self, module, target):
        with monkeypatch.context() as patch:
            patch.setattr(Formula, method, wrong)
            return compile_as_usual(self, module, target)

    compile_as_usual = FakeGpu.compile
    monkeypatch.setattr(FakeGpu, "compile", compile_with_fault)


def test_nan_in_a_row_that_sees_no_key_fails_only_dropout(gpu, monkeypatch):
    """Other programs discard such a row."""

    def nan_in_hidden_rows(b, formula, results):
        out, lse = results
        return b.select(b.compare("LT", lse, HIDING), np.nan, out), lse

    plant(monkeypatch, "forward", nan_in_hidden_rows)
    assert verdict(gpu, sample=DROPPING) == (Outcome.WRONG, "result 0 is not finite")
    assert verdict(gpu, sample=MASKED).outcome is Outcome.PASSED


@pytest.mark.parametrize("fault", ["own log-sum-exp", "own output", "overflow"])
def test_a_backward_kernel_must_take_the_residuals_that_it_is_given(gpu, monkeypatch, fault):
    right = Formula.backward

    def backward(b, formula, given, gradients):
        is_weightless = b.compare("GT", given.lse, 1e30)
        if fault == "overflow":
            return gradients._replace(q=b.select(is_weightless, np.nan, gradients.q))
        out, lse = formula.forward()
        own = {"out": out} if fault == "own output" else {"lse": b.select(is_weightless, 1e37, lse)}
        return right(formula, given._replace(**own))

    plant(monkeypatch, "backward", backward)
    outcome, detail = verdict(gpu)
    assert outcome is Outcome.WRONG and f"result {D_Q} " in detail


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize(("number", "is_lost"), [("nan", np.isnan), ("inf", np.isinf)])
def test_a_kernel_that_loses_a_nan_or_an_infinity_is_wrong(gpu, name, number, is_lost):
    def cleaned(arguments):
        x = arguments[index := 1 + "qkv".index(name)]
        return [
            *arguments[:index],
            np.where(is_lost(x), x.dtype.type(0), x),
            *arguments[index + 1 :],
        ]

    gpu.before_running = cleaned
    detail = f"result {OUT if name == 'v' else LSE} is finite in spite of {number} in {name}"
    assert verdict(gpu, sample=MASKED) == (Outcome.WRONG, detail)


@pytest.mark.parametrize(("index", "name"), [(LSE, "q"), (D_Q, "the cotangent")])
def test_a_nan_must_show_where_the_guard_looks_for_it(gpu, index, name):
    gpu.kernel = changing(index, np.nan_to_num)
    detail = f"result {index} is finite in spite of nan in {name}"
    assert verdict(gpu, sample=MASKED) == (Outcome.WRONG, detail)


@pytest.mark.parametrize("bias", [None, (8, 1, 1, 256)])
def test_inference_asks_for_the_log_sum_exp_if_it_has_a_bias(bias):
    real = AttentionSample(Sizes(8, 12, 12, 256, 256, 64, 64), is_training=False)
    assert AttentionSample.like(real.form, bias).has_lse == bool(bias)


@pytest.mark.parametrize("length", [2, 50, 100, 198, 1000, 4096])
def test_a_sample_s_last_tile_is_as_full_as_the_program_s(length):
    real = AttentionSample(Sizes(8, 12, 12, length, length, 64, 64))
    keys = AttentionSample.like(real.form, None).sizes.keys
    assert keys % 128 == length % 128 and keys <= min(length, 3 * 128)


def test_even_the_smallest_sample_has_a_score_to_poison():
    """Otherwise its trial would be undecided, and the call lost."""
    lengths = [(1, 2), (1, 9), (2, 2), (3, 2), (3, 3), (6, 4), (40, 3)]
    for (queries, keys), causal, window in itertools.product(lengths, [False, True], [0, 1]):
        real = AttentionSample(Sizes(1, 1, 1, queries, keys, 8, 8), causal=causal, window=window)
        for bias in None, (1, 1, 1, keys), (1, 1, queries, keys):
            assert len(list(AttentionSample.like(real.form, bias).poisoned())) >= 6


def test_an_undecided_call_is_not_used_and_is_tried_again(gpu):
    healthy, gpu.kernel = gpu.kernel, raising("RESOURCE_EXHAUSTED: Out of memory")
    with pytest.warns(RuntimeWarning, match="is not used, since .* Out of memory"):
        report, text = lowered(training(), tokens())
    assert not calls_in(text) and not report.rewrites("raise-attention")
    assert "could not be tried" in report.declines()[0].message
    gpu.kernel = healthy
    assert calls_in(lowered(training(), tokens())[1])


@pytest.mark.parametrize(
    "message",
    [
        "INTERNAL: CUDNN_STATUS_EXECUTION_FAILED",
        "RESOURCE_EXHAUSTED: failed to allocate: CUDA_ERROR_ILLEGAL_ADDRESS",
    ],
)
def test_a_crash_of_the_gpu_is_an_error_and_the_next_start_declines(gpu, message):
    def crash(text, results):
        gpu.is_dead = True
        raise jax.errors.JaxRuntimeError(message)

    healthy, gpu.kernel = gpu.kernel, crash
    with pytest.raises(shp.Error, match=r"trial of attention inference .* crashed") as error:
        shp.optimize(functools.partial(attend), target=H100, fallback=True).lower(tokens())
    gpu.restart()
    gpu.kernel = healthy
    report, text = lowered(attend, tokens())
    assert not calls_in(text) and not gpu.tried and message in report.declines()[0].message
    Path(re.search(r"delete (\S+\.json)", str(error.value))[1]).unlink()
    assert calls_in(lowered(attend, tokens())[1])


@contextlib.contextmanager
def process_in_a_trial():
    """Another process, which waits in its kernel for a line of input."""
    command = [sys.executable, "-m", "tests.cudnn.trial_process"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        try:
            assert process.stdout.readline() == b"in the kernel\n"
            yield process
        finally:
            process.kill()


def test_a_process_that_dies_in_a_trial_bans_the_form_but_only_once_it_is_dead(gpu, tmp_path):
    with process_in_a_trial():
        assert calls_in(lowered(attend, tokens())[1])
        [passed] = tmp_path.glob("trials/*.json")
        passed.unlink()
    gpu.restart()
    with pytest.warns(RuntimeWarning, match="a process ended while it tried") as caught:
        assert not calls_in(lowered(attend, tokens())[1]) and not gpu.tried
    Path(re.search(r"delete (\S+)\)", str(caught[0].message))[1]).unlink()
    assert calls_in(lowered(attend, tokens())[1])


def test_ctrl_c_lets_the_trial_end(gpu):
    with process_in_a_trial() as process:
        process.send_signal(signal.SIGINT)
        process.communicate(b"go on\n", timeout=100)
        assert process.returncode != 0
    assert calls_in(lowered(attend, tokens())[1]) and not gpu.tried


@pytest.mark.parametrize(
    "kernel", [raising("FAILED_PRECONDITION: no C++ compiler"), raising("odd", error=ValueError)]
)
def test_a_refusal_that_may_be_mended_lasts_for_the_process(gpu, kernel):
    healthy, gpu.kernel = gpu.kernel, kernel
    assert verdict(gpu).outcome is Outcome.REFUSED
    gpu.kernel = healthy
    assert verdict(gpu).outcome is Outcome.REFUSED
    gpu.restart()
    assert verdict(gpu).outcome is Outcome.PASSED


def test_a_verdict_is_for_one_gpu_and_one_set_of_versions(gpu, monkeypatch):
    verdict(gpu)
    verdict(gpu, f"{H100},deterministic")
    gpu.raw.device_kind = "NVIDIA H200"
    verdict(gpu)
    gpu.raw.client.platform_version = "cuda 13010"
    verdict(gpu)
    monkeypatch.setattr(versions, "cudnn", lambda: (9, 99, 0))
    verdict(gpu)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    verdict(gpu)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer= --xla_dump_to=elsewhere")
    verdict(gpu)
    assert len(gpu.tried) == 6


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"version": 2, "outcome": 7}',
        '{"version": 3, "outcome": "wrong", "detail": ""}',
        '{"version": 1, "outcome": "passed", "detail": ""}',
    ],
)
def test_a_damaged_file_a_newer_one_and_a_pass_of_the_weaker_trial_are_replaced(
    gpu, tmp_path, content
):
    verdict(gpu)
    [path] = tmp_path.glob("trials/*.json")
    path.write_text(content)
    gpu.restart()
    assert verdict(gpu) == TrialResult(Outcome.PASSED) and gpu.tried
    assert json.loads(path.read_text())["form"] == str(SAMPLE)


def test_without_a_cache_each_process_tries_once(gpu, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STABLEHLO_PASSES_CACHE", str(tmp_path / "file"))
    assert [verdict(gpu), verdict(gpu)] == [TrialResult(Outcome.PASSED)] * 2
    assert len(gpu.tried) == 1


def test_only_a_gpu_like_the_target_is_asked(monkeypatch):
    gpus = [
        SimpleNamespace(compute_capability=c, id=i) for i, c in enumerate(["8.0", "9.0", "9.0"])
    ]
    monkeypatch.setattr(device, "local_gpus", lambda: gpus)

    def chosen(target, platform="cuda", preferred=None):
        found = device.device_for(Target.parse(target), (platform,), preferred)
        return found and found.raw.id

    assert [chosen(H100), chosen(H100, preferred=gpus[2]), chosen("cuda:sm_80")] == [1, 2, 0]
    assert chosen("cuda:sm_100") is chosen(H100, "cpu") is chosen(f"{H100},cudnn=9.1") is None


def test_with_several_kinds_of_gpu_the_calls_must_work_on_each(gpu, monkeypatch):
    gpus = {capability: FakeGpu() for capability in (90, 80)}
    for capability, each in gpus.items():
        each.raw.device_kind, each.raw.compute_capability = capability, str(capability / 10)
    monkeypatch.setattr(targets, "local_gpus", lambda: [each.raw for each in gpus.values()])
    monkeypatch.setattr(guard, "device_for", lambda target, *_: gpus[target.capability])
    gpus[80].kernel = changing(OUT, np.negative)
    report, text = lowered(attend, tokens(), target="cuda")
    assert not calls_in(text) and "set the target to cuda:sm_90" in report.declines()[0].message
    assert calls_in(lowered(attend, tokens(), target=H100)[1])
    known = Target.parse("cuda", device=gpus[80].raw)
    assert (known.capability, known.other_gpus) == (80, ())
    monkeypatch.setattr(targets, "_default_device", lambda: gpus[80].raw)
    assert (Target.parse("cuda").capability, Target.parse("cuda").other_gpus) == (80, (90,))


def dropping(x, keep):
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", x, x) / 8)
    return jnp.einsum("bhts,bshd->bthd", jnp.where(keep, weights, 0), x)


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def windowed(window, is_causal):
    return lambda q, k: jax.nn.dot_product_attention(
        q, k, k, is_causal=is_causal, local_window_size=window
    )


def masked(q, k, mask):
    return jax.nn.dot_product_attention(q, k, k, mask=mask)


Q, WIDE = shaped(3, 640, 8, 64), shaped(3, 256, 4, 160)
PROGRAMS = {
    "f32": (training(), shaped(3, 197, 4, 32, dtype=jnp.float32)),
    "half a tile": (training(), shaped(3, 576, 4, 64)),
    "learned bias": (training(argnums=(0, 1)), Q, shaped(1, 8, 1, 640)),
    "dropout": (training(dropping), shaped(3, 512, 4, 32), shaped(512, 512, dtype=bool)),
    "grouped window": (training(windowed((99, 0), True)), Q, shaped(3, 640, 2, 64)),
    "two-sided window": (windowed((99, 9), False), Q, Q),
    "cross": (training(masked), Q, shaped(3, 77, 8, 64), shaped(3, 1, 1, 77, dtype=bool)),
    "wide": (training(masked), WIDE, WIDE, shaped(3, 1, 1, 256, dtype=bool)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_sample_has_the_program_s_calls_and_its_failure_undoes_them(gpu, monkeypatch, name):
    def forms(text):
        return {
            (
                target,
                config["mask_type"],
                bool(config["sliding_window_length"]),
                operands[0].shape[-1],
                tuple((x.dtype, *(size > 1 for size in x.shape)) for x in operands),
            )
            for target, operands, config in calls_in(text)
        }

    def lowered_if(outcome):
        def verdict_on(sample, target, _):
            tried.update(forms(writing.to_text(trial.module_of(sample, target))))
            return TrialResult(outcome)

        monkeypatch.setattr(guard, "verdict_on", verdict_on)
        return lowered(*PROGRAMS[name], target="cuda:sm_100,cudnn=9.24")

    tried = set()
    assert set() < forms(lowered_if(Outcome.PASSED)[1]) <= tried
    report, text = lowered_if(Outcome.REFUSED)
    assert not calls_in(text) and not report.rewrites("raise-attention")


def test_all_processes_of_a_job_follow_the_first_verdict(tmp_path):
    with socket.socket() as free:
        free.bind(("localhost", 0))
        address = f"localhost:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.cudnn.job_process", address]
    with contextlib.ExitStack() as stack:
        processes = [
            subprocess.Popen(
                [*command, str(index)], cwd=Path(__file__).parents[2], stdout=subprocess.PIPE
            )
            for index in range(2)
        ]
        for process in processes:
            stack.callback(process.kill)
        first, second = (
            json.loads(process.communicate(timeout=200)[0].splitlines()[-1])
            for process in processes
        )
    assert first == [False, True]
    assert second[0] is False and "failed its trial in this process" in second[1]


@pytest.mark.gpu
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_each_kind_passes_on_this_gpu(sample, tmp_path, monkeypatch):
    monkeypatch.setenv("STABLEHLO_PASSES_CACHE", str(tmp_path))
    target = Target.parse("cuda")
    if obstacles := sample.obstacles(target):
        pytest.skip(obstacles[0])
    found = trial.verdict_on(sample, target, device.device_for(target, ("cuda",)), again=True)
    assert found == TrialResult(Outcome.PASSED)
