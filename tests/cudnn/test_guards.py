"""What cuDNN or XLA refuse or get wrong is declined or avoided, by the target alone."""

import functools

import jax
import pytest

import stablehlo_passes as shp
from tests.cudnn.layers import attend, calls_in, in_float64, tokens, training
from tests.support import lower, normal, relative_error, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("every_rewrite_pays")]

BIAS = normal((1, 2, 32, 32), "float32", 1)
MODELS = {
    "inference": (attend, tokens()),
    "biased inference": (attend, tokens(), BIAS),
    "training": (training(), tokens()),
    "biased training": (training(), tokens(), BIAS),
    "learned bias": (training(argnums=(0, 1)), tokens(), BIAS),
    "wide training": (training(), tokens(depth=256)),
    "wide inference": (attend, tokens(depth=256)),
}


@functools.cache
def text_of(model):
    return lower(*MODELS[model])


@pytest.mark.parametrize(
    ("target", "model", "reason"),
    [
        ("sm_90,cudnn=9.10.0", "inference", "known faults"),
        ("sm_90,cudnn=9.10.1", "training", "known faults"),
        ("sm_90,cudnn=9.10.2", "training", None),
        ("sm_103,cudnn=9.10.2", "inference", "needs cuDNN 9.11"),
        ("sm_103,cudnn=9.11", "inference", None),
        ("sm_120,cudnn=9.18.0", "inference", "needs cuDNN 9.18.1"),
        ("sm_120,cudnn=9.18.1", "training", None),
        ("sm_120,cudnn=9.24,deterministic", "training", "no deterministic gradient on sm_120"),
        ("sm_120,cudnn=9.24,deterministic", "inference", None),
        ("sm_100,cudnn=9.17,deterministic", "training", "on sm_100 before 9.18.1"),
        ("sm_100,cudnn=9.17", "learned bias", None),
        ("sm_100,cudnn=9.24,deterministic", "learned bias", "gradient of a bias on sm_100"),
        ("sm_100,cudnn=9.24,deterministic", "biased training", None),
        ("sm_90,cudnn=9.24,deterministic", "learned bias", None),
        ("sm_80,cudnn=9.24,deterministic", "biased training", "beside a bias"),
        ("sm_80,cudnn=9.24,deterministic", "biased inference", None),
        ("sm_80,cudnn=9.24,deterministic", "training", None),
    ],
)
def test_default_raises_only_what_the_target_runs(target, model, reason):
    result = shp.rewrite(text_of(model), target=f"cuda:{target}")
    declines = [entry.message for entry in result.report.declines("raise-attention")]
    assert [reason in message for message in declines] == [True] * bool(reason)
    assert bool(calls_in(result.text)) == (reason is None)
    assert "stablehlo.composite" not in result.text


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="the GPU is then no guess")
def test_wide_heads_are_trained_only_on_a_gpu_that_is_named():
    guessed = shp.rewrite(text_of("wide training"), target="cuda")
    assert "sm_90 is only assumed" in guessed.report.declines("raise-attention")[0].message
    assert calls_in(shp.rewrite(text_of("wide training"), target="cuda:sm_90").text)
    assert calls_in(shp.rewrite(text_of("wide inference"), target="cuda").text)
    # On a CPU the calls are expanded, so the guess does no harm.
    function, x = MODELS["wide training"]
    assert shp.optimize(function, target="cuda").report(x).rewrites("cudnn-attention")


@pytest.mark.parametrize(
    ("cudnn", "length", "has_bias", "mask", "keys"),
    [
        ("9.15.0", 32, False, "PADDING_CAUSAL", 32),
        ("9.15.0", 32, True, "CAUSAL", 128),
        ("9.15.0", 128, False, "CAUSAL", 128),
        ("9.15.1", 32, False, "CAUSAL", 32),
        ("9.15.1", 32, True, "CAUSAL", 32),
    ],
)
def test_an_old_backward_kernel_gets_lengths_or_whole_tiles(cudnn, length, has_bias, mask, keys):
    step = training(functools.partial(attend, causal=True))
    arguments = [tokens(length), *[BIAS] * has_bias]
    text = shp.rewrite(lower(step, *arguments), target=f"cuda:sm_90,cudnn={cudnn}").text
    _, operands, config = calls_in(text)[-1]
    assert (config["mask_type"], operands[1].shape[1]) == (mask, keys)
    [gradient] = run(shp.rewrite(text, "expand-cudnn-calls").text, arguments)
    assert relative_error(gradient, in_float64(step, *arguments)) < 0.02


def test_equal_backward_calls_are_kept_apart_only_for_determinism():
    text = lower(training(lambda x: attend(attend(attend(x)))), tokens())

    def settings(target):
        calls = calls_in(shp.rewrite(text, target=target).text)
        pairs = [(name, (c.get("force_deterministic"), c.get("seed"))) for name, _, c in calls]
        assert {each for name, each in pairs if "Backward" not in name} == {(None, None)}
        return [each for name, each in pairs if "Backward" in name]

    assert settings("cuda:sm_90") == [(None, None)] * 3
    flags, seeds = zip(*settings("cuda:sm_90,deterministic"), strict=True)
    assert all(flags) and len(set(seeds)) == 3


def test_optimize_reads_determinism_from_its_compiler_options():
    options = {"xla_gpu_deterministic_ops": True}
    fast = shp.optimize(training(), target="cuda:sm_90", compiler_options=options)
    assert fast.report(tokens()).target == "cuda:sm_90,deterministic"
    assert calls_in(fast.lower(tokens()).as_text())[-1][2]["force_deterministic"]


@pytest.mark.parametrize(
    ("gpu", "depth", "rows"), [("sm_100", 256, 32), ("sm_100", 128, 1), ("sm_90", 256, 1)]
)
def test_blackwell_s_wide_kernel_gets_a_row_of_bias_for_each_query(gpu, depth, rows):
    arguments = [tokens(depth=depth), BIAS[:, :, :1]]
    text = shp.rewrite(lower(training(), *arguments), target=f"cuda:{gpu},cudnn=9.24").text
    assert calls_in(text)[-1][1][5].shape == (1, 2, rows, 32)
    [gradient] = run(shp.rewrite(text, "expand-cudnn-calls").text, arguments)
    assert relative_error(gradient, in_float64(training(), *arguments)) < 0.02


@pytest.mark.parametrize(("length", "is_fused"), [(1 << 15, True), ((1 << 15) + 2, False)])
def test_a_bias_has_at_most_2_to_the_31_elements(length, is_fused):
    shapes = (1, length, 2, 16), (1, 2, length, length)
    arguments = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    report = shp.optimize(attend, target="cuda:sm_90", trial=False).report(*arguments)
    assert bool(report.rewrites("raise-attention")) == is_fused
    assert ("2^31 elements" in str(report)) != is_fused
