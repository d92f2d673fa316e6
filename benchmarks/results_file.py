"""The JSON file that holds the benchmark's results."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from stablehlo_passes.cli.files import writing_whole
from stablehlo_passes.errors import InputError

FORMAT_VERSION = 1
STOCK, OURS, FROZEN, BY_HAND = "jax.jit", "optimize", "freeze", "by hand"


class Verdict(TypedDict, total=False):
    agrees: bool
    check: str


class Measurement(Verdict):
    ms: float
    spread: float
    # Only JAX's variants have these.
    temporary_bytes: NotRequired[int]
    lowering_seconds: NotRequired[float]
    compile_seconds: NotRequired[float]


class Environment(TypedDict):
    device: str
    platform: str
    versions: dict[str, str]
    tiny: bool
    jobs: int


class Document(Environment):
    version: int
    rows: dict[str, dict[str, Measurement]]
    """By the row's name, then by the variant's label."""


def new(environment: Environment) -> Document:
    return {"version": FORMAT_VERSION, **environment, "rows": {}}


def read(path: Path) -> Document:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: error: can't read the file: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: error: the file is not valid JSON: {error}") from None
    if not isinstance(document, dict) or "version" not in document:
        raise InputError(f"{path}: error: the file holds no results of the benchmark")
    if document["version"] != FORMAT_VERSION:
        raise InputError(
            f"{path}: error: the file has format version {document['version']!r}, "
            f"and only version {FORMAT_VERSION} is supported"
        )
    if damage := next(_damage(document), None):
        raise InputError(f"{path}: error: the file is damaged: {damage}")
    return document


def open_to_extend(path: Path, environment: Environment) -> Document:
    """The file's rows, if it exists, for more from `environment` to join. Nothing is written."""
    if os.path.isdir(path):
        raise InputError(f"{path}: error: can't write the file: it is a folder")
    is_device = os.path.exists(path) and not os.path.isfile(path)
    folder = Path(os.path.realpath(path)).parent
    if not is_device and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise InputError(f"{path}: error: can't write the file: {folder} is no writable folder")
    if not os.path.isfile(path):
        return new(environment)

    document = read(path)
    saved, current = _identity(document), _identity(environment)
    # Only a run with --torch records torch's version, so either side may lack it.
    if differences := [
        f"{key} is {saved[key]!r} there and {value!r} here"
        for key, value in current.items()
        if saved.get(key, value) != value
    ]:
        raise InputError(
            f"{path}: error: the file is from another environment: {'; '.join(differences)}. "
            "Name another file, or remove this one."
        )
    document["versions"] |= environment["versions"]
    document["jobs"] = max(document["jobs"], environment["jobs"])
    return document


def write(path: Path, document: Document) -> None:
    with writing_whole(str(path.absolute())) as file:
        file.write(f"{json.dumps(document, indent=1)}\n".encode())


def _identity(environment: Environment) -> dict[str, str | bool]:
    """What must be equal for times to belong in one table."""
    return {key: environment[key] for key in ("device", "platform", "tiny")} | environment[
        "versions"
    ]


def _damage(document: dict[str, Any]) -> Iterator[str]:
    """Only the first is to be taken, since each check relies on those before it."""
    fields = {"device": str, "platform": str, "versions": dict, "tiny": bool, "jobs": int}
    for key, kind in (fields | {"rows": dict}).items():
        if type(document.get(key)) is not kind:
            yield f"'{key}' is missing or invalid"
    for name, row in document["rows"].items():
        for label in (STOCK, OURS):
            if not isinstance(row, dict) or label not in row:
                yield f"row '{name}' has no variant '{label}'"
        for label, measurement in row.items():
            for key in _invalid_fields(measurement if isinstance(measurement, dict) else {}):
                yield f"'{key}' of '{label}' in row '{name}' is missing or invalid"


def _invalid_fields(measurement: dict[str, Any]) -> Iterator[str]:
    amounts = ["ms", "spread"]
    if "temporary_bytes" in measurement:
        amounts += ["temporary_bytes", "lowering_seconds", "compile_seconds"]
    for key in amounts:
        value = measurement.get(key)
        if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
            yield key
    if measurement["ms"] == 0:
        yield "ms"
    if not isinstance(measurement.get("agrees", True), bool):
        yield "agrees"
