"""Whole models under the pipeline `mixed`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from tests.checking import steps
from tests.passes.mixed_precision.support import PASS, Mixed, batch, matrix
from tests.support import relative_error

workloads = pytest.importorskip("benchmarks.workloads")

AT_ANY_SIZE = "min-multiplications=0"
ROWS = ["gpt2-train-16x1024", "llama-train-4x2048", "bert-padded-train-64x512", "vit-train-128"]
ROWS += ["resnet50-train-256", "resnet50-infer-256", "efficientnetb0-infer-256", "unet-infer-32"]


def output_and_gradient(workload, dtype):
    model, is_training = workload.model.clone(dtype=dtype), workload.labels is not None

    def function(variables, *inputs):
        def loss(params):
            current = {**variables, "params": params}
            if is_training and "batch_stats" in variables:
                y, _ = model.apply(current, *inputs, train=True, mutable="batch_stats")
            else:
                y = model.apply(current, *inputs)
            y = y.astype(jnp.float32)
            return -jax.nn.log_softmax(y)[..., 0].mean(), y

        if not is_training:
            return loss(variables["params"])[1:]
        gradient, y = jax.grad(loss, has_aux=True)(variables["params"])
        return y, jnp.concatenate([x.ravel() for x in jax.tree.leaves(gradient)])

    return function


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS)
def test_it_is_as_accurate_as_the_models_own_bf16_form(row):
    workload = workloads.WORKLOADS[row](True)
    inputs = [x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in workload.inputs]
    arguments = dataclasses.replace(workload, inputs=inputs).variables, *inputs
    in_f32, in_bf16 = (output_and_gradient(workload, t) for t in (jnp.float32, jnp.bfloat16))
    mixed = Mixed(in_f32, *arguments, options=AT_ANY_SIZE, pipeline="mixed")
    assert mixed.report.rewrites(PASS)
    results = (jax.jit(in_f32)(*arguments), jax.jit(in_bf16)(*arguments), mixed.run())
    for precise, own, ours in zip(*results, strict=True):
        assert 0 < relative_error(ours, precise) <= 1.2 * relative_error(own, precise)


@pytest.mark.parametrize("program", ["SGD", "scan"])
@pytest.mark.usefixtures("every_rewrite_pays")
def test_attention_is_fused_as_in_bf16(program):
    def step(weights, tokens):
        return steps.PROGRAMS[program](weights, tokens, "float32")

    mixed = Mixed(step, *steps.arguments(program, 0), options=AT_ANY_SIZE, pipeline="mixed")
    assert not mixed.report.declines("raise-attention")
    raised = [entry.message for entry in mixed.report.rewrites("raise-attention")]
    assert "its gradient" in raised[-1]
    assert not any("f32" in message for message in raised)


def test_a_convolutional_network_is_folded_as_in_bf16():
    workload = workloads.WORKLOADS["resnet50-infer-256"](True)
    images = jax.ShapeDtypeStruct((64, 224, 224, 3), jnp.float32)

    def rewrites(dtype, pipeline):
        fast = shp.optimize(
            workload.model.clone(dtype=dtype).apply, pipeline=pipeline, target="cuda"
        )
        report = fast.report(workload.variables, images)
        return [len(report.rewrites(name)) for name in ("fold-into-weights", "space-to-depth")]

    assert rewrites(jnp.float32, "mixed") == rewrites(jnp.bfloat16, "default") == [12, 1]


def test_a_resnets_sums_are_in_bf16_so_that_cudnn_can_fuse_them():
    workload = workloads.WORKLOADS["resnet50-infer-256"](True)
    apply, images = workload.model.clone(dtype=jnp.float32).apply, np.float32(workload.inputs[0])
    mixed = Mixed(apply, workload.variables, images, options=AT_ANY_SIZE)
    assert mixed.stored("the residual stream") == 3


def test_the_report_says_that_it_lowers_precision():
    report = Mixed(jnp.matmul, batch(), matrix(1), pipeline="mixed").report
    assert "rewritten, lowers precision" in str(report)
    assert shp.Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("pipeline", ["default", "exact"])
def test_no_other_pipeline_has_it(pipeline):
    assert Mixed(jnp.matmul, batch(), matrix(1), pipeline=pipeline).products == ["f32>f32"]


@pytest.mark.usefixtures("every_rewrite_pays")
def test_after_attention_is_fused():
    def model(x, w, is_real):
        x = (x @ w).reshape(1, 64, 2, 64)
        bias = jnp.where(jnp.tri(64, dtype=bool) & is_real, 0, -1e9)
        return jax.nn.dot_product_attention(x, x, x, bias[None, None]).reshape(64, 128) @ w

    arguments = batch(), matrix(1), np.arange(64) > 3
    for first in ("raise-attention", "default"):
        mixed = Mixed(model, *arguments, pipeline=f"{first},mixed")
        assert mixed.report.rewrites("raise-attention")
        assert mixed.report.rewrites(PASS)
        assert relative_error(mixed.run(), model(*arguments)) < 1e-2
