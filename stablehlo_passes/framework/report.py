"""What a pipeline changed, and what it declined."""

import json
from dataclasses import dataclass, field

from stablehlo_passes.errors import InputError
from stablehlo_passes.framework.reporting import printing, storage, verdict
from stablehlo_passes.framework.reporting.entries import Entry

__all__ = ["Entry", "Report"]


@dataclass
class Report:
    """Prints as a verdict and the entries that matter; `to_json` gives every entry."""

    pipeline: str
    target: str
    entries: list[Entry] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    """The time spent in each pass."""
    program: str | None = None
    """Under `enable`, JAX's name for the program, such as `jit(train_step)`."""
    suggestion: str | None = None
    """Another setting from which the program would gain."""

    @property
    def verdict(self) -> str:
        """What will make the program faster, if anything, and the change that would help most."""
        return verdict.verdict(self)

    def rewrites(self, pass_name: str | None = None) -> list[Entry]:
        return self._select("rewritten", pass_name)

    def declines(self, pass_name: str | None = None) -> list[Entry]:
        return self._select("declined", pass_name)

    def extend(self, other: "Report") -> None:
        self.entries += other.entries
        self.suggestion = self.suggestion or other.suggestion
        for name, seconds in other.seconds.items():
            self.seconds[name] = self.seconds.get(name, 0.0) + seconds

    def _select(self, outcome: str, pass_name: str | None) -> list[Entry]:
        return [
            entry
            for entry in self.entries
            if entry.outcome == outcome and pass_name in (None, entry.pass_name)
        ]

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
