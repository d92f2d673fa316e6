"""What the commands that execute a module share: the module, its arguments and its device."""

import argparse
import contextlib
import sys
from dataclasses import dataclass

import jax

from stablehlo_passes.cli import files
from stablehlo_passes.framework.report import Report
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io import reading
from stablehlo_passes.ir import Module
from stablehlo_passes.ir.types import Array
from stablehlo_passes.runtime import arguments, execution, progress
from stablehlo_passes.runtime.first_use.guard import Guard
from stablehlo_passes.runtime.for_cpu import adapt_for_cpu
from stablehlo_passes.runtime.loading import load
from stablehlo_passes.runtime.runnable import check_runnable
from stablehlo_passes.runtime.session import Session

_MAX_CPU_DEVICES = 256


@dataclass(frozen=True)
class Job:
    name: str
    original: Module
    pipeline: str
    target: Target
    platform: str
    arguments: list[Array]
    trial: bool = True

    def rewrite(self, max_rewrites: int | None, quiet: bool = False) -> tuple[Module, Report]:
        """A rewritten copy of the module that runs on the platform."""
        guard = Guard(self.target, (self.platform,), on=self.trial)
        session = Session(self.pipeline, guard.target, max_rewrites=max_rewrites, estimates=False)
        with progress.step("rewriting"):
            module, report = session.rewrite(lambda: reading.read(self.original))
        for note in [] if quiet else guard.notes():
            print(f"{self.name}: note: {note}", file=sys.stderr)
        if self.platform == "cpu":
            expanded = adapt_for_cpu(module, fence_convolutions=self.target.is_cuda)
            if expanded and not quiet:
                note = f"running on the CPU, with expand-cudnn-calls for {expanded} cuDNN call(s)"
                print(f"{self.name}: note: {note}", file=sys.stderr)
        return module, report


def read_jobs(options: argparse.Namespace) -> list[Job]:
    """One job for each part of the input."""
    parts = files.read_parts(options.input, options.split_input_file)
    inputs = [load(part.content, part.name) for part in parts]
    partitions = max(loaded.module.partitions for loaded in inputs)
    if max(jax.config.jax_num_cpu_devices, 1) < partitions <= _MAX_CPU_DEVICES:
        with contextlib.suppress(RuntimeError):  # Too late, if JAX has already started.
            jax.config.update("jax_num_cpu_devices", partitions)
    jobs = []
    for part, loaded in zip(parts, inputs, strict=True):
        module, target = loaded.module, loaded.target(options.target)
        check_runnable(module)
        signature = execution.signature(module)
        if options.arguments:
            values = arguments.load(options.arguments, signature)
        else:
            values = arguments.generate(signature, options.seed)
        platform = execution.platform_for(module, target)
        jobs.append(
            Job(str(part), module, options.pipeline, target, platform, values, options.trial)
        )
    return jobs
