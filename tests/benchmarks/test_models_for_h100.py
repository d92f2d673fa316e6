"""Every model of the benchmark, shortened but at its real widths, through XLA:GPU's compiler."""

import json

import jax
import pytest

from benchmarks import results_file, run
from benchmarks.estimate import guard
from benchmarks.estimate.guard import LAYERS
from benchmarks.results_file import OURS
from benchmarks.workloads import WORKLOADS
from tests.benchmarks import documents

pytestmark = pytest.mark.xla_gpu

FORWARD, BACKWARD = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"
BIASED, BIASED_BACKWARD = "__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"
CONVOLUTION, FUSED_CONVOLUTION = "__cudnn$convForward", "__cudnn$convBiasActivationForward"
FILTER_GRADIENT = "__cudnn$convBackwardFilter"

TRAINING = {FORWARD: LAYERS, BACKWARD: LAYERS}
CHECKPOINTED = {FORWARD: 2 * LAYERS, BACKWARD: LAYERS}
WITH_DROPOUT = {BIASED: 2 * LAYERS}
RESNET_CONVOLUTIONS = 5

EXPECTED_CALLS = {
    "gpt2-infer-8x1024": {FORWARD: LAYERS},
    "gpt2-train-16x1024": TRAINING,
    "gpt2-train-2x4096": TRAINING,
    "llama-train-4x2048": CHECKPOINTED,
    "bert-infer-64x512": {FORWARD: LAYERS},
    "bert-padded-infer-64x512": {BIASED: LAYERS},
    "bert-padded-train-64x512": {BIASED: LAYERS, BIASED_BACKWARD: LAYERS},
    "vit-train-128": TRAINING,
    "resnet50-infer-256": {FUSED_CONVOLUTION: RESNET_CONVOLUTIONS},
    "resnet50-train-256": {FILTER_GRADIENT: RESNET_CONVOLUTIONS},
    "mobilenetv2-infer-256": {},
    "efficientnetb0-infer-256": {},
    "unet-infer-32": {FUSED_CONVOLUTION: 5, CONVOLUTION: 2},
    "conv250-64": {CONVOLUTION: 1},
    "gpt2-f32-train-8x1024": WITH_DROPOUT,
    "bert-f32-train-32x512": WITH_DROPOUT,
    "vit-f32-train-64": {FORWARD: LAYERS},
    "resnet50-f32-infer-128": {FUSED_CONVOLUTION: RESNET_CONVOLUTIONS},
    "resnet50-f32-train-128": {FILTER_GRADIENT: RESNET_CONVOLUTIONS},
    "llama128k-f32-train-4x2048": {FORWARD: 2 * LAYERS},
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_speed_up_holds_the_calls_are_there_and_memory_does_not_grow(name):
    workload, recorded = guard.shortened(WORKLOADS[name](tiny=False)), guard.read_records()[name]
    now, compiled = guard.assess(workload, recorded)
    assert not list(guard.regressions(now, recorded))

    after = compiled[OURS]
    assert {call: after.calls[call] for call in EXPECTED_CALLS[name]} == EXPECTED_CALLS[name]
    # GPT-2's vocabulary is padded, or returned in aligned pieces.
    assert ("50304]" in after.hlo) == (name.startswith("gpt2") and "train" in name)
    if name == "gpt2-infer-8x1024":
        assert "3200]" in after.hlo
    # A padded convolution that ends the program needs padded copies of its result and its input.
    copies = 0
    if name == "conv250-64":
        function, arguments = workload.abstract_program()
        result = jax.eval_shape(function, *arguments)
        copies = result.size * result.dtype.itemsize + workload.inputs[0].nbytes
    assert after.temporary_bytes <= 1.25 * (now["stock"]["temporary_bytes"] + copies)


def test_the_command_saves_an_estimate_and_gives_its_error(tmp_path, capsys):
    name, estimated, measured = "conv250-64", tmp_path / "e.json", tmp_path / "m.json"
    measured.write_text(json.dumps(documents.document(**{name: documents.row()})))
    files = ["--output", str(estimated), "--against", str(measured)]
    assert run.main([name, "--estimate", "--tiny", *files]) == 0

    document = results_file.read(estimated)
    assert document["kind"] == "estimated"
    variant = document["rows"][name][OURS]
    in_kernels = sum(group["estimated_ms"] for group in variant["kernels"])
    assert in_kernels == pytest.approx(variant["estimated_ms"], rel=1e-3)
    out = capsys.readouterr().out
    assert f"1 x {CONVOLUTION}" in out
    assert f"| {name} | optimize | 50.00 | ~" in out
