"""`fused_locally` checks that sharded attention is fused with no added collective."""

import jax
import pytest

import stablehlo_passes as shp
from benchmarks import offline_gpu
from tests.passes.attention.support import PIPELINE, Fused


def collectives(jitted, arguments):
    return offline_gpu.count_collectives(jitted.lower(*arguments).compile().as_text())


def run_without_new_collectives(function, *arguments):
    expanded = shp.optimize(function, pipeline=f"{PIPELINE},expand-cudnn-calls")
    assert collectives(expanded, arguments) <= collectives(jax.jit(function), arguments)
    return Fused(function, *arguments)


def compile_without_new_collectives(function, *arguments):
    fused = Fused(function, *arguments, compare=False)
    texts = (jax.jit(function).lower(*arguments).as_text(), fused.text)
    before, after = map(offline_gpu.compile_for_h100, texts)
    assert after.collectives <= before.collectives
    assert after.calls[f"__cudnn$fmha{fused.targets[0]}"]
    return fused


@pytest.fixture(
    params=[
        pytest.param(run_without_new_collectives, id="here"),
        pytest.param(compile_without_new_collectives, id="H100", marks=pytest.mark.xla_gpu),
    ]
)
def fused_locally(request):
    return request.param
