"""The outcomes of trials, and their files: one for each sample, GPU and set of versions."""

import hashlib
import json
from enum import StrEnum
from typing import NamedTuple

from stablehlo_passes.backends.cudnn import versions
from stablehlo_passes.framework.target import Target
from stablehlo_passes.framework.trials import Sample
from stablehlo_passes.io import writing
from stablehlo_passes.ir import Module
from stablehlo_passes.runtime import cache_files
from stablehlo_passes.runtime.first_use.device import Device

FORMAT_VERSION = 1
FOLDER = "trials"


class Outcome(StrEnum):
    PASSED = "passed"
    REFUSED = "refused"
    """XLA or cuDNN raised an error for the calls, and none for their expansion."""
    WRONG = "wrong"
    UNDECIDED = "undecided"
    """The trial itself failed, which says nothing about the calls."""
    NOT_TRIED = "not tried"
    """This machine lacks the GPU or the cuDNN for which the calls are meant."""


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""

    @property
    def is_failure(self) -> bool:
        return self.outcome in (Outcome.REFUSED, Outcome.WRONG)


def key(calls: Module, target: Target, device: Device) -> str:
    parts = [*cache_files.environment(device.raw), versions.cudnn(), str(target)]
    return hashlib.sha256(json.dumps([*parts, writing.to_text(calls)]).encode()).hexdigest()


def load(key: str) -> Verdict | None:
    """None also for a damaged file, which the next `store` replaces."""
    try:
        document = cache_files.read(f"{FOLDER}/{key}", FORMAT_VERSION)
        return Verdict(Outcome(document["outcome"]), str(document["detail"]))
    except (LookupError, ValueError):
        return None


def store(key: str, sample: Sample, verdict: Verdict) -> None:
    """The form is there for people who read the file."""
    cache_files.write(f"{FOLDER}/{key}", FORMAT_VERSION, {"form": str(sample), **verdict._asdict()})


def count_failures() -> int:
    """Among the stored verdicts, for any GPU and versions."""
    found = map(load, cache_files.names_in(FOLDER))
    return sum(verdict.is_failure for verdict in found if verdict)
