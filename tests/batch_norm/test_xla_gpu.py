"""XLA:GPU's compiler and cuDNN's planner on the calls. They need JAX's CUDA plugin, but no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

import stablehlo_passes as shp
from benchmarks import offline_gpu
from stablehlo_passes.backends.cudnn.batch_norm.calls import Kind
from stablehlo_passes.backends.cudnn.handler.registration import register
from tests.batch_norm import modules

pytestmark = pytest.mark.xla_gpu

MODULES = {
    "add_relu": (modules.training_step((4, 5, 7, 24), 3, "bf16", "add_relu"), Kind.TRAINING),
    "relu": (modules.training_step((4, 12, 7), 1, "f16", "relu"), Kind.TRAINING),
    "inference": (modules.frozen_step((6, 8), 1, "f32"), Kind.INFERENCE),
}


def test_the_handler_is_built_and_registered():
    assert register() is None


@pytest.mark.parametrize("name", MODULES)
def test_the_calls_compile(name):
    text, forward = MODULES[name]
    lowered = shp.rewrite(text, "cudnn-batch-norm", target="cuda").text
    assert offline_gpu.compile_for_h100(lowered).calls == {forward: 1, Kind.GRAD: 1}


@pytest.mark.parametrize("capability", ["80", "90", "100"])
def test_cudnn_has_an_engine_for_each_call(tmp_path, capability):
    command = [sys.executable, "-m", "tests.batch_norm.offline_cudnn", tmp_path, capability]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = dict(line.split(": ") for line in done.stdout.splitlines())
    assert counts.pop("a ReLU with the wrong test") == "0"
    assert counts and not [call for call, count in counts.items() if count == "0"]
