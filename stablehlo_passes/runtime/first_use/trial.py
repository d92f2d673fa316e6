"""Runs a sample's calls and their expansion on one device, and compares the results."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from stablehlo_passes.framework.target import Target
from stablehlo_passes.framework.trials import Sample
from stablehlo_passes.io import reading
from stablehlo_passes.ir import Builder, Module, TensorType
from stablehlo_passes.ir.ops import main_of
from stablehlo_passes.ir.types import BF16, F16, F32, Array
from stablehlo_passes.passes.expand_cudnn_calls import ExpandCudnnCalls
from stablehlo_passes.pipelines import run_pipeline
from stablehlo_passes.runtime import progress
from stablehlo_passes.runtime.first_use import verdicts
from stablehlo_passes.runtime.first_use.device import Device
from stablehlo_passes.runtime.first_use.verdicts import Outcome, Verdict

BOUNDS = {BF16: 2.0**-5, F16: 2.0**-8, F32: 2.0**-12}
"""For a result's error over its size, by the norm. Four epsilons in half precision."""
_ROOM_FOR_ONE_ELEMENT = 2
"""The largest error over the largest element may be this many bounds."""

_TRANSIENT = re.compile(
    r"RESOURCE_EXHAUSTED|out.of.memory|ALLOC(ATION)?_FAILED|^(CANCELLED|DEADLINE_EXCEEDED|ABORTED)",
    re.IGNORECASE,
)
_MENDABLE = re.compile(r"FAILED_PRECONDITION|NOT_INITIALIZED|STATUS_INTERNAL_ERROR|SUBLIBRARY")
"""A missing compiler or library, for one. No version need change when that is put right."""
_LONGEST_DETAIL = 400

_of_this_process: dict[str, Verdict] = {}
"""So that no trial is repeated, even if its verdict can't be stored."""


def verdict_on(sample: Sample, target: Target, device: Device, *, again: bool = False) -> Verdict:
    """The stored one, unless there is none or `again` is set. It never raises.

    A trial starts while JAX traces and lowers. A new thread has none of that state: no trace, no
    mesh, no configuration contexts and no MLIR insertion point.
    """
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_stored_or_new, sample, target, device, again).result()
    except Exception as error:
        return Verdict(Outcome.UNDECIDED, _brief(f"{type(error).__name__}: {error}"))


def module_of(sample: Sample, target: Target) -> Module:
    module = reading.read("module {}")
    builder = Builder(module)
    types = [TensorType(x.shape, x.dtype) for x in sample.arguments()]
    builder.function("main", types, lambda *values: sample.emit(builder, target, *values))
    main_of(module).make_public()
    return module


def _stored_or_new(sample: Sample, target: Target, device: Device, again: bool) -> Verdict:
    calls = module_of(sample, target)
    key = verdicts.key(calls, target, device)
    if not again and (known := _of_this_process.get(key) or verdicts.load(key)):
        return known
    with progress.step(f"trying {sample} on the GPU"):
        verdict, lasts = _tried(calls, sample, target, device)
    _of_this_process[key] = verdict
    if lasts:
        verdicts.store(key, sample, verdict)
    return verdict


def _tried(calls: Module, sample: Sample, target: Target, device: Device) -> tuple[Verdict, bool]:
    """Also gives whether the verdict will hold until the GPU or a version changes."""
    arguments = sample.arguments()
    # First, so that a device which runs nothing at all is not taken for a refusal.
    expected = device.run(_expanded(calls), arguments, target)
    try:
        actual = device.run(calls, arguments, target)
    except Exception as error:
        if _TRANSIENT.search(str(error)):
            raise
        lasts = isinstance(error, jax.errors.JaxRuntimeError) and not _MENDABLE.search(str(error))
        return Verdict(Outcome.REFUSED, _brief(str(error) or repr(error))), lasts
    return _compared(actual, expected, BOUNDS[sample.dtype]), True


def _expanded(calls: Module) -> Module:
    module = reading.read(calls)
    if declines := run_pipeline(module, ExpandCudnnCalls.name, Target("cpu")).declines():
        raise ValueError(f"the sample has no expansion: {declines[0].message}")
    return module


def _compared(actual: list[Array], expected: list[Array], bound: float) -> Verdict:
    """The norm shows a small error everywhere, and the largest element a large one somewhere."""
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        found, wanted = (np.ravel(x).astype(np.float64) for x in pair)
        if not np.isfinite(wanted).all():
            raise ValueError(f"the expansion's result {index} is not finite")
        if not np.isfinite(found).all():
            return Verdict(Outcome.WRONG, f"result {index} is not finite")
        for order, limit in (2, bound), (np.inf, bound * _ROOM_FOR_ONE_ELEMENT):
            error = np.linalg.norm(found - wanted, order) / (np.linalg.norm(wanted, order) or 1)
            if error > limit:
                detail = f"result {index} is off by {error:.2%}, and rounding explains {limit:.2%}"
                return Verdict(Outcome.WRONG, detail)
    return Verdict(Outcome.PASSED)


def _brief(message: str) -> str:
    line = " ".join(message.partition("Suspected Python Code Location")[0].split())
    return line if len(line) <= _LONGEST_DETAIL else f"{line[:_LONGEST_DETAIL]}..."
