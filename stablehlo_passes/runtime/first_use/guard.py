"""Answers the passes' question whether a form of call may be used."""

import dataclasses

from stablehlo_passes.framework.report import Entry
from stablehlo_passes.framework.target import Target
from stablehlo_passes.framework.trials import Sample, Trials
from stablehlo_passes.runtime.first_use import agreement
from stablehlo_passes.runtime.first_use.device import device_for
from stablehlo_passes.runtime.first_use.trial import verdict_on
from stablehlo_passes.runtime.first_use.verdicts import Outcome, Verdict

NAME = "trial"

_REASONS = {
    Outcome.REFUSED: "a small call of this form was refused on the GPU",
    Outcome.WRONG: "a small call of this form gave wrong results on the GPU",
}


class Guard:
    """The trials for one module, which is to run on those platforms."""

    def __init__(
        self, target: Target, platforms: tuple[str, ...], device: object = None, *, on: bool = True
    ) -> None:
        self._platforms, self._preferred_device = platforms, device
        self._verdicts: dict[Sample, Verdict] = {}
        self.target = dataclasses.replace(
            target, trials=Trials(self._refusal if on else lambda sample: None)
        )
        """Through this, the passes ask for the trials."""

    def remarks(self) -> list[Entry]:
        """On the trials that came to no verdict. A lowering reports those that failed."""
        return [
            Entry(NAME, "declined", f"{sample} is used untried, since {verdict.detail}")
            for sample, verdict in self._verdicts.items()
            if verdict.outcome is Outcome.UNDECIDED
        ]

    def notes(self) -> list[str]:
        """On each trial that did not pass, for a command that prints no report."""
        failures = (sample for sample, verdict in self._verdicts.items() if verdict.is_failure)
        unused = [f"{sample} is not used, since {self._refusal(sample)}" for sample in failures]
        return unused + [remark.message for remark in self.remarks()]

    def _refusal(self, sample: Sample) -> str | None:
        """An undecided trial refuses nothing: without the call, the program may not even fit."""
        if sample not in self._verdicts:
            device = device_for(self.target, self._platforms, self._preferred_device)
            own = verdict_on(sample, self.target, device) if device else Verdict(Outcome.NOT_TRIED)
            self._verdicts[sample] = agreement.of_the_job(own, sample, self.target, self._platforms)
        verdict = self._verdicts[sample]
        if not verdict.is_failure:
            return None
        return f"{_REASONS[verdict.outcome]} ({verdict.detail}); see `stablehlo-passes doctor`"
