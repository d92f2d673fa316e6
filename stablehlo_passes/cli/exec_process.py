"""The part of `exec` that runs in the script's process: `enable`, the reports and the summary."""

import contextlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stablehlo_passes.cli import files
from stablehlo_passes.cli.diagnostics import print_error
from stablehlo_passes.errors import Error
from stablehlo_passes.framework import plugins
from stablehlo_passes.framework.report import Report
from stablehlo_passes.framework.reporting import storage
from stablehlo_passes.framework.reporting.entries import counted
from stablehlo_passes.framework.reporting.printing import wrapped
from stablehlo_passes.framework.reporting.rows import rows
from stablehlo_passes.framework.reporting.verdict import next_step
from stablehlo_passes.pipelines import register
from stablehlo_passes.runtime import progress
from stablehlo_passes.runtime.enabling.switch import Enabled
from stablehlo_passes.runtime.policy import Policy


class Settings(NamedTuple):
    pipeline: str
    target: str | None
    tune: bool
    fallback: bool
    trial: bool
    verbose: bool
    plugins: list[str]
    report: str | None

    def policy(self) -> Policy:
        return Policy(self.pipeline, self.target, (), self.fallback, self.tune, trial=self.trial)


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._process = settings, os.getpid()
        for path in settings.plugins:
            plugins.load_file(path, register)
        if settings.verbose:
            progress.log_to_stderr()
        self._enabled = Enabled(settings.policy(), self._on_report)

    def finish(self) -> None:
        self._save()
        with contextlib.suppress(OSError, ValueError):  # The script may have closed it.
            sys.stdout.flush()
        print(*_summary(self._enabled.reports, self._settings.verbose), sep="\n", file=sys.stderr)

    def _on_report(self, report: Report) -> None:
        """A job that is killed, as a scheduler does, still leaves the reports that matter."""
        if report.entries and os.getpid() == self._process:
            self._save()

    def _save(self) -> None:
        """A full disk must not end the training."""
        try:
            if self._settings.report:
                save(self._enabled.reports, self._settings.report)
        except Error as error:
            print_error(error)


def save(reports: Sequence[Report], path: str) -> None:
    with files.writing_whole(path) as file:
        documents = [storage.to_document(report) for report in reports]
        file.write(f"{json.dumps(documents, indent=2)}\n".encode())


def _summary(reports: Sequence[Report], verbose: bool) -> Iterator[str]:
    """Most programs are single ops, and are only counted."""
    notable = [x for x in reports if rows(x, verbose) or x.advice]
    others = len(reports) - len(notable)
    rest = f"{others if notable else 'all'} with nothing to gain" if others else ""
    heading = ", ".join(filter(None, (f"JAX compiled {counted(len(reports), 'program')}", rest)))
    yield f"stablehlo-passes: {heading}."
    if verbose:
        yield from (f"\n{report.format(verbose=True)}" for report in notable)
        return
    for (program, verdict), times in Counter((x.program, x.verdict) for x in notable).items():
        name = f"{program}, {times} times" if times > 1 else program
        yield from wrapped(f"{name}: {verdict}", "  ", "    ")
    if notable:
        yield "--verbose prints each report, and --report FILE saves them."
    elif reports and (hint := next_step(reports[-1])):
        yield from wrapped(hint)
