"""What each pass says that its entries mean to a user.

A report looks these up by name when it is printed, so a stored one reads like a new one.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stablehlo_passes.framework.reporting.entries import Entry


@dataclass(frozen=True)
class Gain:
    """How a report speaks of one pass. The patterns are searched for in an entry's message."""

    summary: str
    """For the verdict, as in `{count} of {tried} layer{s} fused`. If empty, it claims no gain."""
    minor: str | None = None
    """The pattern of the rewrites that only tidy up."""
    inevitable: str | None = None
    """The pattern of the declines about which the model's author can do nothing."""
    remedies: Mapping[str, str] = field(default_factory=dict)
    """By the pattern of a decline, what to change: an imperative, without a full stop."""
    saves: Literal["time", "memory"] = "time"


CLEAN_UP = Gain("", minor=".", inevitable=".")
"""For a pass that prepares for others, or does what XLA would do anyway."""

_gains: dict[str, Gain | None] = {}
_raisers: dict[str, str | None] = {}


def declare(name: str, gain: Gain | None, lowers: str | None = None) -> None:
    _gains[name], _raisers[name] = gain, lowers


def declared(name: str) -> Gain | None:
    return _gains.get(name)


def lowerings_of(raiser: str) -> list[str]:
    return [name for name, lowered in _raisers.items() if lowered == raiser]


def is_negligible(entry: Entry) -> bool:
    """Whether it is a clean-up, or a decline that calls for no action."""
    gain = declared(entry.pass_name)
    pattern = gain and (gain.minor if entry.outcome == "rewritten" else gain.inevitable)
    return bool(pattern and re.search(pattern, entry.message))


def remedy_for(decline: Entry) -> str | None:
    gain = declared(decline.pass_name)
    remedies = gain.remedies if gain else {}
    return next((remedies[x] for x in remedies if re.search(x, decline.message)), None)
