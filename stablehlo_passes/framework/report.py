"""What a pipeline changed, and what it declined."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from stablehlo_passes.errors import InputError
from stablehlo_passes.ir import Source
from stablehlo_passes.ir.precision import Rounding

FORMAT_VERSION = 2
"""Adds `lowers_precision` to an entry. A report that has no use for it is written as version 1."""


@dataclass(frozen=True)
class Entry:
    """One rewrite, or one near miss with its reason."""

    pass_name: str
    outcome: Literal["rewritten", "declined"]
    message: str
    source: Source | None = None
    exact: bool = True
    """False for a rewrite that changes rounding."""
    count: int = 1
    """Above one where a clean-up is reported as a total."""
    rounding: Rounding | None = field(default=None, compare=False, repr=False)
    """What it rounds more coarsely than the original does. For `check`, and not stored."""
    lowers_precision: bool = False


@dataclass
class Report:
    """Prints as a table; `to_json` gives every entry."""

    pipeline: str
    target: str
    entries: list[Entry] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    """The time spent in each pass."""

    def rewrites(self, pass_name: str | None = None) -> list[Entry]:
        return self._select("rewritten", pass_name)

    def declines(self, pass_name: str | None = None) -> list[Entry]:
        return self._select("declined", pass_name)

    def extend(self, other: "Report") -> None:
        self.entries += other.entries
        for name, seconds in other.seconds.items():
            self.seconds[name] = self.seconds.get(name, 0.0) + seconds

    def _select(self, outcome: str, pass_name: str | None) -> list[Entry]:
        return [
            entry
            for entry in self.entries
            if entry.outcome == outcome and pass_name in (None, entry.pass_name)
        ]

    def __str__(self) -> str:
        title = f"pipeline '{self.pipeline}' for {self.target}"
        if not self.entries:
            return f"{title}: nothing to rewrite"
        totals: Counter[tuple[str, ...]] = Counter()
        for entry in self.entries:
            totals[entry.pass_name, _outcome(entry), _place(entry), entry.message] += entry.count
        rows = [("pass", "outcome", "count", "source", "what or why")]
        rows += [(row[0], row[1], str(count), row[2], row[3]) for row, count in totals.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([title, *lines])

    def to_json(self) -> str:
        document = {
            "version": 2 if any(entry.lowers_precision for entry in self.entries) else 1,
            "pipeline": self.pipeline,
            "target": self.target,
            "entries": [_entry_to_json(entry) for entry in self.entries],
            "seconds": self.seconds,
        }
        return json.dumps(document, indent=2)

    @staticmethod
    def from_json(text: str) -> "Report":
        try:
            document = json.loads(text)
            if document["version"] not in range(1, FORMAT_VERSION + 1):
                raise InputError(
                    f"the report has format version {document['version']}, "
                    f"and this release reads up to version {FORMAT_VERSION}"
                )
            entries = [_entry_from_json(entry) for entry in document["entries"]]
            return Report(document["pipeline"], document["target"], entries, document["seconds"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"not a report: {error!r}") from error


def _outcome(entry: Entry) -> str:
    if entry.outcome == "declined":
        return "declined"
    if entry.lowers_precision:
        return "rewritten, lowers precision"
    return "rewritten, exact" if entry.exact else "rewritten, changes rounding"


def _place(entry: Entry) -> str:
    return entry.source.brief() if entry.source else "-"


def _entry_to_json(entry: Entry) -> dict[str, Any]:
    return {
        "pass": entry.pass_name,
        "outcome": entry.outcome,
        "message": entry.message,
        "source": entry.source and entry.source._asdict(),
        "exact": entry.exact,
        "count": entry.count,
    } | ({"lowers_precision": True} if entry.lowers_precision else {})


def _entry_from_json(entry: dict[str, Any]) -> Entry:
    source = entry["source"] and Source(**entry["source"])
    return Entry(
        entry["pass"],
        entry["outcome"],
        entry["message"],
        source,
        entry["exact"],
        entry["count"],
        lowers_precision=entry.get("lowers_precision", False),
    )
