"""`Pass.may_gain` must never rule out a pass that would have gained."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from stablehlo_passes import Error, pipelines
from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io import reading
from tests.support import lower

H100 = Target.parse("cuda:sm_90")
LIT_FILES = sorted((Path(__file__).parents[2] / "lit_tests").glob("*/*.mlir"))


def hopeful(module, pipeline):
    flow = Dataflow(module)
    return {step.name for step in pipelines.parse(pipeline, H100) if step.may_gain(flow)}


@pytest.mark.parametrize("pipeline", ["default", pytest.param("mixed", marks=pytest.mark.slow)])
def test_no_lit_case_that_is_ruled_out_gains(pipeline):
    ruled_out = 0
    for path in LIT_FILES:
        for text in re.split(r"(?m)^// -----$", path.read_text()):
            try:
                module = reading.read(text)
                if hopeful(module, pipeline):
                    continue
                rewrites = pipelines.run_pipeline(module, pipeline, H100).rewrites()
            except Error:  # Some cases are malformed on purpose.
                continue
            ruled_out += 1
            assert all(entry.is_clean_up for entry in rewrites), (path, rewrites)
    assert ruled_out


def in_scan(function):
    return lambda x: jax.lax.scan(lambda x, _: (function(x), None), x, length=2)[0]


def in_branch(function):
    return lambda x: jax.lax.cond(x[0, 0] > 0, function, jnp.negative, x)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, in_scan, in_branch])
def test_data_is_followed_into_and_out_of(wrap):
    x = jnp.ones((8, 8))
    attention = lower(lambda x: wrap(jax.nn.softmax)(x @ x.T) @ x, x)
    assert "raise-attention" in hopeful(reading.read(attention), "default")
    not_of_scores = lower(lambda x: wrap(jax.nn.softmax)(x) @ x, x)
    assert "raise-attention" not in hopeful(reading.read(not_of_scores), "default")


def test_a_function_may_have_constants_in_one_call_only():
    sort = jax.jit(jnp.sort)
    for other, expected in ((lambda x: jnp.arange(8.0), {"fold-constants"}), (jnp.sin, set())):
        text = lower(lambda x, other=other: sort(x) + sort(other(x)), jnp.ones(8))
        assert hopeful(reading.read(text), "default") == expected
