"""The output folder. `proof.json` has every result, and the other files are made from it."""

import dataclasses
import fcntl
import json
import os
from pathlib import Path
from typing import Any

from benchmarks import results_file
from benchmarks.proof.items import Outcome, Result
from benchmarks.results_file import STOCK, Document, Environment
from stablehlo_passes.cli.files import writing_whole
from stablehlo_passes.errors import InputError

FORMAT_VERSION = 1
STATE, RESULTS, REPORT, CHART = "proof.json", "results.json", "report.md", "speed-up.svg"


class Folder:
    """Opening it changes no file."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.results: dict[str, Result] = {}
        """By the item's name."""
        self._header: Document | None = None
        """The benchmark's results without their rows, which `results` has."""
        self._lock()
        if (self.path / STATE).exists():
            self._read(self.path / STATE)
        elif taken := [name for name in (RESULTS, REPORT, CHART) if (self.path / name).exists()]:
            raise InputError(
                f"{path}: error: {taken[0]} would be overwritten, and there is no {STATE} to go on "
                "from. Name another folder."
            )

    def adopt(self, environment: Environment) -> None:
        """Refuses one that is not that of the earlier results."""
        if self._header:
            self._header = results_file.extended(self._header, environment, self.path / STATE)
        else:
            self._header = results_file.new(environment)

    def benchmark(self) -> Document:
        """PyTorch's times join a row once it has JAX's."""
        rows: dict[str, dict[str, Any]] = {}
        found = [result.data for result in self.results.values() if "row" in result.data]
        for data in sorted(found, key=lambda data: STOCK not in data["variants"]):
            if STOCK in data["variants"] or data["row"] in rows:
                rows.setdefault(data["row"], {}).update(data["variants"])
        return {**self._header, "rows": rows}

    def save(self, report: str) -> None:
        items = {name: dataclasses.asdict(result) for name, result in self.results.items()}
        state = {"version": FORMAT_VERSION, "environment": self._header, "items": items}
        for name, text in {STATE: json.dumps(state, indent=1), REPORT: report}.items():
            with writing_whole(str(self.path / name)) as file:
                file.write(f"{text}\n".encode())
        results_file.write(self.path / RESULTS, self.benchmark())

    def _lock(self) -> None:
        """Until the process ends. Two runs would lose each other's results."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            fcntl.flock(os.open(self.path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{self.path}: error: another run is using the folder") from None
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise InputError(f"{self.path}: error: can't use the folder: {reason}") from None

    def _read(self, path: Path) -> None:
        state = results_file.read_json(path)
        if isinstance(state, dict) and state.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(
                f"{path}: error: the file has format version {state['version']!r}, "
                f"and only version {FORMAT_VERSION} is supported"
            )
        try:
            self._header = results_file.validated(state["environment"], path)
            self.results = {name: _result(**fields) for name, fields in state["items"].items()}
            results_file.validated(self.benchmark(), path)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path}: error: the file is damaged: {error!r}") from None


def _result(outcome: str, detail: str, data: dict[str, Any], log: str) -> Result:
    if "speed_up" in data:
        data = data | {key: float(data[key]) for key in ("speed_up", "spread")}
        data["taken"] = bool(data["taken"])
    return Result(Outcome(outcome), str(detail), dict(data), str(log))
