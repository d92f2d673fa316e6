"""What a pass records in a report."""

from dataclasses import dataclass, field
from typing import Literal

from stablehlo_passes.ir import Source
from stablehlo_passes.ir.locations import Layer
from stablehlo_passes.ir.precision import Rounding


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

    @property
    def place(self) -> str:
        """The line that tells most, in brief."""
        if self.layer and self.layer.source:
            return self.layer.source.brief()
        return self.source.brief() if self.source else ""
