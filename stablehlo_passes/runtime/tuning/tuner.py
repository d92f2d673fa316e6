"""`tune=True`: choose the pipeline by timing the whole program on its device.

Each choice is settled in turn, with the earlier ones fixed. The program runs on generated
arguments, so the caller's are never read, changed or consumed.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from stablehlo_passes import pipelines
from stablehlo_passes.errors import Declined, InputError
from stablehlo_passes.framework.passes import Pass
from stablehlo_passes.framework.report import Entry, Report
from stablehlo_passes.framework.reporting import gains
from stablehlo_passes.framework.reporting.gains import Gain
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io import writing
from stablehlo_passes.ir import Module
from stablehlo_passes.pipelines import run_on_a_copy
from stablehlo_passes.runtime import arguments, execution, progress, timing
from stablehlo_passes.runtime.checking import Baseline
from stablehlo_passes.runtime.for_cpu import adapt_for_cpu
from stablehlo_passes.runtime.tuning import cache, choices, eligibility
from stablehlo_passes.runtime.tuning.cache import Finding, Verdict

NAME = "tune"
gains.declare(NAME, Gain(""))

_LEAST_GAIN = 0.01
_WHOLE = "the whole pipeline"


def tune(
    copy_module: Callable[[], Module], pipeline: str, target: Target, required: Sequence[str]
) -> tuple[str, list[Entry]]:
    """The pipeline to run, and the report's entries on how it was chosen."""
    original = copy_module()
    try:
        platform = eligibility.platform_to_tune_on(original, target)
    except Declined as reason:
        return pipeline, [Entry(NAME, "declined", f"not tuned, since {reason}")]
    steps = pipelines.parse(pipeline, target)
    key = cache.key(original, platform, _text(steps), str(target), *sorted(required))
    verdict, note = cache.load(key), " (cached)"
    if verdict is None:
        with progress.step("tuning"):
            verdict, note = _Tuner(copy_module, target, platform).run(steps, required), ""
        cache.store(key, verdict)
    return verdict.pipeline, [
        Entry(NAME, "rewritten" if finding.kept else "declined", finding.message + note)
        for finding in verdict.findings
    ]


@dataclass
class _Candidate:
    steps: Sequence[Pass]
    module: Module
    report: Report

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(writing.to_text(self.module).encode()).hexdigest()


class _Tuner:
    def __init__(self, copy_module: Callable[[], Module], target: Target, platform: str) -> None:
        self._copy_module, self._target, self._platform = copy_module, target, platform
        self._arguments = arguments.generate_like_weights(execution.signature(copy_module()))
        self._programs: dict[str, execution.Program] = {}
        self._findings: list[Finding] = []

    def run(self, steps: Sequence[Pass], required: Sequence[str]) -> Verdict:
        best = self._candidate(steps)
        for choice in choices.every_choice():
            for label, alternative in choice.alternatives(best.steps, self._target):
                best = self._better(self._candidate(alternative), best, label)
            if (reduced := choice.without(best.steps, required)) is not None:
                plainer = self._candidate(reduced)
                # A pass that changes nothing stays, since the report should have its remarks.
                if plainer.fingerprint != best.fingerprint:
                    best = self._better(best, plainer, choice.name)
        return Verdict(_text(self._confirmed(best, must_win=not required).steps), self._findings)

    def _confirmed(self, best: _Candidate, must_win: bool) -> _Candidate:
        """The original, unless `best` gives its results and, if it must, beats its time."""
        original = self._candidate([])
        if best.fingerprint == original.fingerprint:
            return best
        try:
            with progress.step("checking the results"):
                baseline = Baseline(original.module, self._arguments, self._platform)
                comparison = baseline.compare(self._program(best), best.report)
        except InputError as error:  # The original may not even fit in memory.
            self._findings.append(Finding(True, f"{_WHOLE} could not be confirmed: {error}"))
            return best
        if not comparison.agrees:
            self._findings.append(Finding(False, f"{_WHOLE}: {comparison}"))
            return original
        self._programs[original.fingerprint] = baseline.program
        return self._better(best, original, _WHOLE) if must_win else best

    def _candidate(self, steps: Sequence[Pass]) -> _Candidate:
        with progress.step("rewriting"):
            module, report = run_on_a_copy(self._copy_module, _text(steps), self._target)
        if self._platform == "cpu":
            adapt_for_cpu(module)
        return _Candidate(steps, module, report)

    def _better(self, challenger: _Candidate, holder: _Candidate, label: str) -> _Candidate:
        """The challenger must win by more than the noise."""
        if challenger.fingerprint == holder.fingerprint:
            return holder
        pair = {"challenger": challenger, "holder": holder}
        calls = {}
        for role, candidate in pair.items():
            try:
                with progress.step(label):
                    calls[role] = self._program(candidate)
            except InputError as error:  # Such as an original that does not fit in memory.
                self._findings.append(Finding(role == "holder", f"{label}: {error}"))
                return holder if role == "challenger" else challenger
        with progress.step(label):
            times = timing.time_interleaved(calls)
        new, old = times["challenger"], times["holder"]
        wins = new.median * (1 + max(_LEAST_GAIN, new.spread + old.spread)) < old.median
        self._findings.append(Finding(wins, f"{label}: {new} against {old}"))
        winner = challenger if wins else holder
        self._programs = {winner.fingerprint: self._programs[winner.fingerprint]}
        return winner

    def _program(self, candidate: _Candidate) -> execution.Program:
        if candidate.fingerprint not in self._programs:
            program = execution.Program(candidate.module, self._arguments, self._platform)
            program.warm_up()
            self._programs[candidate.fingerprint] = program
        return self._programs[candidate.fingerprint]


def _text(steps: Sequence[Pass]) -> str:
    return ",".join(map(str, steps))
