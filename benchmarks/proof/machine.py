"""Prepares the processes to share one GPU, and finds out which that is."""

import contextlib
import os

import jax

from benchmarks.proof.items import Outcome, Result, Turn, lacking
from benchmarks.results_file import of_this_device
from stablehlo_passes.io.cache_folder import cache_folder

_SHARING = {
    # By default, each process would take three quarters of the memory at once, and never more.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
    # By default, each would start as many compilers as there are cores.
    "TORCHINDUCTOR_COMPILE_THREADS": "4",
}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def prepare() -> None:
    """Starts no device. What is compiled is kept, so an item that was stopped goes faster again."""
    os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses both of its names at once.
    os.environ.update(_SHARING)
    if not jax.config.jax_compilation_cache_dir:
        with contextlib.suppress(RuntimeError):  # There is no home for a cache.
            jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def survey(tiny: bool, jobs: int, turn: Turn) -> Result:
    """Its data is the environment."""
    turn.begin("starting the device")
    if jax.default_backend() != "gpu" and not tiny:
        return Result(
            Outcome.SKIPPED,
            "JAX finds no GPU; `stablehlo-passes doctor` says why, and --tiny needs none",
        )
    installed = [name for name in ("jax", "flax", "torch") if not lacking(name)]
    return Result(Outcome.PASSED, data=dict(of_this_device(tiny, jobs, installed)))
