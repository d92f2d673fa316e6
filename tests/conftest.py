import os

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from stablehlo_passes.backends.cudnn.handler.registration import has_cuda_plugin

jax.config.update("jax_num_cpu_devices", 8)
if jax.config.jax_platforms == "cpu":
    # The tests' programs are small, so LLVM would take longer to optimize them than they run.
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("xla_gpu") and not has_cuda_plugin():
        pytest.skip("needs JAX's CUDA plugin")


@pytest.fixture
def fake_passes(monkeypatch):
    """Registers the fake passes, and gives the one that records."""
    from stablehlo_passes.pipelines import PASSES
    from tests.fake_passes import Crash, Record, SineToCosine

    for cls in (Crash, Record, SineToCosine):
        monkeypatch.setitem(PASSES, cls.name, cls)
    Record.recorded.clear()
    return Record
