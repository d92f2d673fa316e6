"""What a pipeline changed, what it declined, and how much that is worth."""

import json

from stablehlo_passes.errors import InputError
from stablehlo_passes.framework.reporting import printing, storage, verdict
from stablehlo_passes.framework.reporting.entries import Entry, Findings

__all__ = ["Entry", "Report"]


class Report(Findings):
    """Prints as a verdict and the entries that matter; `to_json` gives every entry."""

    @property
    def verdict(self) -> str:
        """How much faster the program will be, and the change that would help most."""
        return verdict.verdict(self)

    def extend(self, other: "Report") -> None:
        """Add what was done to another module. No estimate holds for both."""
        self.entries += other.entries
        self.summary += other.summary
        self.estimated_speed_up, self.hot_spots, self.advice = None, [], []
        for name, seconds in other.seconds.items():
            self.seconds[name] = self.seconds.get(name, 0.0) + seconds

    def format(self, verbose: bool = False) -> str:
        """`verbose` adds the clean-ups, the declines that have no remedy, and every place."""
        return printing.as_text(self, verbose)

    def __str__(self) -> str:
        return self.format()

    def _repr_html_(self) -> str:
        return printing.as_html(self)

    def to_json(self) -> str:
        return json.dumps(storage.to_document(self), indent=2)

    @staticmethod
    def from_json(text: str) -> "Report":
        try:
            return Report(**storage.fields_of(json.loads(text)))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"not a report: {error!r}") from error
