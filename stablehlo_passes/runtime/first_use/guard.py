"""Answers the passes' question whether a form of call may be used."""

import dataclasses
import warnings

from stablehlo_passes.framework.target import Target, Trials
from stablehlo_passes.framework.trials import Sample
from stablehlo_passes.runtime.first_use import agreement
from stablehlo_passes.runtime.first_use.device import device_for
from stablehlo_passes.runtime.first_use.trial import verdict_on
from stablehlo_passes.runtime.first_use.verdicts import Outcome, TrialResult

_REASONS = {
    Outcome.REFUSED: "a small call of this form was refused on the GPU",
    Outcome.WRONG: "a small call of this form gave wrong results on the GPU",
    Outcome.CRASHED: "a small call of this form crashed the GPU",
    Outcome.UNFINISHED: "a process ended while it tried a small call of this form",
    Outcome.UNDECIDED: "a small call of this form could not be tried on the GPU",
}


class Guard:
    """The trials for one module, which is to run on those platforms."""

    def __init__(
        self, target: Target, platforms: tuple[str, ...], device: object = None, *, on: bool = True
    ) -> None:
        self._platforms, self._preferred_device = platforms, device
        self._verdicts: dict[Sample, TrialResult] = {}
        self.target = dataclasses.replace(
            target, trials=Trials(self._refusal if on else lambda sample: None)
        )
        """Through this, the passes ask for the trials."""

    def notes(self) -> list[str]:
        """A note on each trial that failed, for a command that prints no report."""
        return [
            f"{sample} is not used, since {_reason(verdict)}"
            for sample, verdict in self._verdicts.items()
            if verdict.is_failure
        ]

    def _refusal(self, sample: Sample) -> str | None:
        if sample not in self._verdicts:
            own = self._own_verdict(sample)
            verdict = agreement.of_the_job(own, sample, self.target, self._platforms)
            self._verdicts[sample] = verdict
            if not verdict.allows_use and not verdict.is_failure:
                # The calls may be fine, and the user can get the speed back.
                message = f"{sample} is not used, since {_reason(verdict)}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        verdict = self._verdicts[sample]
        return None if verdict.allows_use else _reason(verdict)

    def _own_verdict(self, sample: Sample) -> TrialResult:
        """The calls must work on each kind of GPU on which the program may run."""
        verdict = self._verdict_on(self.target, sample)
        for capability in self.target.other_gpus if verdict.outcome is Outcome.PASSED else ():
            gpu = dataclasses.replace(self.target, capability=capability)
            if obstacles := sample.obstacles(gpu):
                outcome, detail = Outcome.REFUSED, "; ".join(obstacles)
            else:
                outcome, detail = self._verdict_on(gpu, sample)
            if outcome is not Outcome.PASSED:
                advice = f"if the program never runs there, set the target to {self.target}"
                return TrialResult(
                    outcome, f"on this machine's sm_{capability}: {detail}; {advice}"
                )
        return verdict

    def _verdict_on(self, gpu: Target, sample: Sample) -> TrialResult:
        device = device_for(gpu, self._platforms, self._preferred_device)
        return verdict_on(sample, self.target, device) if device else TrialResult(Outcome.NOT_TRIED)


def _reason(verdict: TrialResult) -> str:
    return f"{_REASONS[verdict.outcome]} ({verdict.detail}); see `stablehlo-passes doctor`"
