"""Verdicts on disk: one JSON file for each program, device and set of versions."""

import contextlib
import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax

from stablehlo_passes.cache_folder import cache_folder
from stablehlo_passes.errors import PipelineError
from stablehlo_passes.ir import Module, writing
from stablehlo_passes.passes import pipeline_text
from stablehlo_passes.target import Target
from stablehlo_passes.whole_files import draft_of

FORMAT_VERSION = 1


class Finding(NamedTuple):
    kept: bool
    message: str


class Verdict(NamedTuple):
    pipeline: str
    findings: list[Finding]


def key(module: Module, platform: str, *settings: str) -> str:
    device = jax.devices(platform)[0]
    parts = [device.device_kind, device.client.platform_version, *_versions(), *settings]
    return hashlib.sha256(json.dumps([*parts, writing.to_text(module)]).encode()).hexdigest()


def load(key: str) -> Verdict | None:
    """None also for a damaged file, which the next `store` replaces."""
    try:
        document = json.loads(_path(key).read_bytes())
        pipeline_text.parse(document["pipeline"], Target("cpu"))
        findings = [Finding(bool(f["kept"]), str(f["message"])) for f in document["findings"]]
        is_current = document["version"] == FORMAT_VERSION
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, PipelineError):
        return None
    return Verdict(document["pipeline"], findings) if is_current else None


def store(key: str, verdict: Verdict) -> None:
    """A reader sees one writer's whole file or none. A cache that can't be written is skipped."""
    findings = [finding._asdict() for finding in verdict.findings]
    document = {"version": FORMAT_VERSION, "pipeline": verdict.pipeline, "findings": findings}
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft_of(path) as draft:
            draft.write_text(json.dumps(document, indent=2))


def _path(key: str) -> Path:
    return cache_folder() / f"{key}.json"


def _versions() -> list[str]:
    """Of JAX, of this package, and of any cuDNN and cuBLAS that pip installed."""
    prefixes = ("jax", "stablehlo", "nvidia-cudnn", "nvidia-cublas")
    found = ((d.name or "", d) for d in metadata.distributions())
    return sorted({f"{name}=={d.version}" for name, d in found if name.startswith(prefixes)})
