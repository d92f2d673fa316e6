"""Every model of the benchmark, at its real sizes, through XLA:GPU's compiler."""

import dataclasses

import jax
import pytest

import stablehlo_passes as shp
from benchmarks.offline_gpu import compile_for_h100
from benchmarks.workloads import WORKLOADS
from tests.support import lowered_for_cuda

pytestmark = pytest.mark.xla_gpu

LAYERS = 2
"""A transformer's further layers would only repeat these."""

FORWARD, BACKWARD = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"
BIASED, BIASED_BACKWARD = "__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"
FUSED_CONVOLUTION = "__cudnn$convBiasActivationForward"

EXPECTED_CALLS = {
    "gpt2-infer-8x1024": {FORWARD: LAYERS},
    "gpt2-train-16x1024": {FORWARD: LAYERS, BACKWARD: LAYERS},
    "gpt2-train-2x4096": {FORWARD: LAYERS, BACKWARD: LAYERS},
    "llama-train-4x2048": {FORWARD: 2, BACKWARD: 1},  # In two loops, of which one recomputes.
    "bert-infer-64x512": {FORWARD: LAYERS},
    "bert-padded-infer-64x512": {BIASED: LAYERS},
    "bert-padded-train-64x512": {BIASED: LAYERS, BIASED_BACKWARD: LAYERS},
    "vit-train-128": {FORWARD: LAYERS, BACKWARD: LAYERS},
    "resnet50-infer-256": {FUSED_CONVOLUTION: 53},
    "resnet50-train-256": {"__cudnn$convBackwardFilter": 53},
    "mobilenetv2-infer-256": {},
    "efficientnetb0-infer-256": {},
    "unet-infer-32": {FUSED_CONVOLUTION: 8, "__cudnn$convForward": 7},
    "conv250-64": {"__cudnn$convForward": 1},
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_calls_are_there_and_memory_does_not_grow(name):
    workload = WORKLOADS[name](tiny=False)
    if hasattr(workload.model, "layers"):
        workload = dataclasses.replace(workload, model=workload.model.clone(layers=LAYERS))
    function, arguments = workload.program()
    original = lowered_for_cuda(jax.jit(function), *arguments)
    rewritten = shp.rewrite(original, target="cuda:sm_90").text

    before, after = compile_for_h100(original), compile_for_h100(rewritten)
    assert {call: after.calls[call] for call in EXPECTED_CALLS[name]} == EXPECTED_CALLS[name]
    assert ("50304" in rewritten) == name.startswith("gpt2")
    # A padded product that ends the program needs a padded copy of its result, and of its input.
    copies = 0
    if name in ("gpt2-infer-8x1024", "conv250-64"):
        result = jax.eval_shape(function, *arguments)
        copies = result.size * result.dtype.itemsize + workload.inputs[0].nbytes
    assert after.temporary_bytes <= 1.25 * (before.temporary_bytes + copies)
