"""Time the `default` pipeline for CUDA against parsing, on modules or on GPT-2's training step.

python -m benchmarks.pass_time [FILE ...] [--layers N ...]
"""

import argparse
import ctypes
import dataclasses
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
from jaxlib.mlir import ir

from benchmarks.workloads import WORKLOADS
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io import reading
from stablehlo_passes.ir import Module
from stablehlo_passes.pipelines import run_pipeline


def training_step(layers: int) -> str:
    workload = WORKLOADS["gpt2-train-16x1024"](tiny=True)
    workload = dataclasses.replace(workload, model=workload.model.clone(layers=layers))
    function, arguments = workload.program()
    return jax.jit(function).lower(*arguments).as_text()


def peak_mebibytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(text: str) -> str:
    context = reading.new_context()
    ctypes.CDLL(None).malloc_trim(0)  # Or a small module would fit in what the imports freed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    memory = peak_mebibytes()
    start = time.process_time()
    module = Module(ir.Module.parse(text, context))
    parsed = time.process_time()
    report = run_pipeline(module, "default", Target.parse("cuda:sm_90"))
    seconds, parsing = time.process_time() - parsed, parsed - start
    shares = ", ".join(
        f"{name} {each / sum(report.seconds.values()):.0%}" for name, each in report.seconds.items()
    )
    return (
        f"{len(text.splitlines()):,} lines, {seconds:.2f} s of CPU, "
        f"{seconds / parsing:.0f} times parsing, {peak_mebibytes() - memory:.0f} MiB ({shares})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--layers", type=int, nargs="*", default=[])
    options = parser.parse_args()
    # A process for each job, so that none reuses the memory that another freed.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for path in options.files:
            print(f"{path.name}: {pool.submit(measure, path.read_text()).result()}")
        for layers in options.layers or ([] if options.files else [28, 280]):
            text = pool.submit(training_step, layers).result()
            print(f"{layers} layers: {pool.submit(measure, text).result()}")


if __name__ == "__main__":
    main()
