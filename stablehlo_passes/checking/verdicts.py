"""The outcome of a comparison, in words."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ResultVerdict:
    """The outcome of the comparison for one of the program's results."""

    name: str
    agrees: bool
    detail: str = "identical"
    error: float = 0.0
    """The relative error, as a root mean square."""
    is_all_nan: bool = False
    """Whether the result is all NaN, in which case nearly any rewrite agrees."""
    is_mostly_noise: bool = False
    """Whether rounding leaves it no correct digit, and the rewrite is not to blame."""
    in_bulk: bool = False
    """Whether the error is that of the many small elements, which a few large ones would hide."""


@dataclass(frozen=True)
class Comparison:
    verdicts: list[ResultVerdict]
    lowered_to: str | None = None
    """The type in which the rewritten program computes, if a pass has lowered its precision."""
    cause: str | None = None
    """A line of text that says where the lower precision has changed a result."""

    @property
    def agrees(self) -> bool:
        return all(verdict.agrees for verdict in self.verdicts)

    def __str__(self) -> str:
        count = len(self.verdicts)
        if failures := [f"  {v.name}: {v.detail}" for v in self.verdicts if not v.agrees]:
            cause = [self.cause] if self.cause else []
            return "\n".join([f"{len(failures)} of {count} results differ", *failures, *cause])
        rounding = f"{self.lowered_to}'s rounding" if self.lowered_to else "rounding"
        noisy = [v for v in self.verdicts if v.is_mostly_noise]
        rounded = [v for v in self.verdicts if v.detail != "identical" and not v.is_mostly_noise]
        summary = "the results agree" if rounded or noisy else "the results are identical"
        if worst := max(rounded, key=lambda verdict: verdict.error, default=None):
            summary += f" within {rounding}; the farthest is {worst.name}, with {worst.detail}"
        if noisy:
            where = "" if self.lowered_to else ", in the original too"
            summary += (
                f"; {len(noisy)} of {count} can't tell, since {rounding} alone decides much of "
                f"their values{where}: {noisy[0].name}{', ...' * (len(noisy) > 1)}"
            )
        if blank := sum(verdict.is_all_nan for verdict in self.verdicts):
            summary += f"; but {blank} of {count} are all NaN: try other arguments"
        return summary


def in_percent(share: float) -> str:
    """Two digits, as in 120%, 0.31% and 0.000012%."""
    digits = np.format_float_positional(100 * share, precision=2, fractional=False, trim="-")
    return f"{digits}%"
