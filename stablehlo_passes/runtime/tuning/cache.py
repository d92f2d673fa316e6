"""Verdicts on disk: one JSON file for each program, device and set of versions."""

import hashlib
import json
from typing import NamedTuple

import jax

from stablehlo_passes import pipelines
from stablehlo_passes.errors import PipelineError
from stablehlo_passes.framework.target import Target
from stablehlo_passes.framework.xla_flags import CompilerOptions
from stablehlo_passes.io import writing
from stablehlo_passes.ir import Module
from stablehlo_passes.runtime import cache_files

FORMAT_VERSION = 2
"""Version 1 has no `compiler_options`."""


class Finding(NamedTuple):
    kept: bool
    message: str


class TuningResult(NamedTuple):
    pipeline: str
    findings: list[Finding]
    compiler_options: CompilerOptions


def key(module: Module, platform: str, *settings: str) -> str:
    parts = [*cache_files.environment(jax.devices(platform)[0]), *settings]
    return hashlib.sha256(json.dumps([*parts, writing.to_text(module)]).encode()).hexdigest()


def load(key: str) -> TuningResult | None:
    """None also for a damaged file, which the next `store` replaces."""
    document = cache_files.read(key, FORMAT_VERSION) or cache_files.read(key, 1)
    try:
        pipelines.parse(document["pipeline"], Target("cpu"))
        findings = [Finding(bool(f["kept"]), str(f["message"])) for f in document["findings"]]
        options = {name: bool(x) for name, x in document.get("compiler_options", {}).items()}
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError, PipelineError):
        return None
    return TuningResult(document["pipeline"], findings, options)


def store(key: str, verdict: TuningResult) -> None:
    findings = [finding._asdict() for finding in verdict.findings]
    cache_files.write(key, FORMAT_VERSION, verdict._asdict() | {"findings": findings})
