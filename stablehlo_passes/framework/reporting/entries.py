"""The data of a report. Nothing is ever concluded from the wording of its messages."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stablehlo_passes.errors import Cause
from stablehlo_passes.ir import Source
from stablehlo_passes.ir.locations import Layer
from stablehlo_passes.ir.precision import Rounding

WHOLE_PROGRAM = "optimize"
"""In place of a pass's name, in the entry that says why no pass ran."""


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
    layer: Layer | None = None
    """Where in the model it is, if `source` is only the line that calls the model."""
    is_clean_up: bool = False
    """True for a rewrite that prepares for others, or does what XLA would do anyway."""
    cause: Cause = Cause.OBSTACLE
    """Why it was declined, if it was."""
    remedy: str | None = None
    """What the model's author could change, so that it is no longer declined."""
    remedy_seconds: float = 0
    """The time that this would save in each call, as the cost model estimates it."""

    @property
    def place(self) -> str:
        return _place(self.source, self.layer)

    @property
    def is_negligible(self) -> bool:
        """Whether it is a clean-up, or a decline that calls for no action."""
        return self.is_clean_up or self.cause is not Cause.OBSTACLE


class HotSpot(NamedTuple):
    """A line of the model, and the share of the rewritten program's time that it takes."""

    share: float
    what: str
    """Its costliest kernel."""
    source: Source | None
    layer: Layer | None

    @property
    def place(self) -> str:
        scope = self.layer.scope if self.layer else ""
        return " in ".join(filter(None, (_place(self.source, self.layer), scope)))


class Advice(NamedTuple):
    text: str
    speed_up: float | None
    """The estimated gain over the rewritten program."""


@dataclass
class Findings:
    pipeline: str
    target: str
    entries: list[Entry] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    """The time spent in each pass."""
    program: str | None = None
    """Under `enable`, JAX's name for the program, such as `jit(train_step)`."""
    is_target_assumed: bool = False
    """Whether the GPU's capability is a guess, since none was stated and the machine has no GPU."""
    summary: list[str] = field(default_factory=list)
    """A phrase for each pass that has changed more than the program's spelling."""
    estimated_speed_up: float | None = None
    """Over `jax.jit` on the target. None if the shapes or the device are unknown."""
    hot_spots: list[HotSpot] = field(default_factory=list)
    """The three places where most of the time will still go."""
    advice: list[Advice] = field(default_factory=list)
    """The changes that would gain over 5%, the best first."""

    @property
    def suggestion(self) -> str | None:
        """The text of the best advice."""
        return self.advice[0].text if self.advice else None

    def rewrites(self, pass_name: str | None = None) -> list[Entry]:
        return self._select("rewritten", pass_name)

    def declines(self, pass_name: str | None = None) -> list[Entry]:
        return self._select("declined", pass_name)

    def _select(self, outcome: str, pass_name: str | None) -> list[Entry]:
        return [
            x for x in self.entries if x.outcome == outcome and pass_name in (None, x.pass_name)
        ]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def total(entries: Iterable[Entry]) -> int:
    return sum(entry.count for entry in entries)


def _place(source: Source | None, layer: Layer | None) -> str:
    """The line that tells most, in brief."""
    line = (layer and layer.source) or source
    return line.brief() if line else ""
