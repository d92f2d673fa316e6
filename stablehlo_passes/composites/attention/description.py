"""What one attention computes.

    scores = cap(scale * q·kᵀ)      lse = log(Σ exp(scores + bias) + exp(sink))
    out = (exp(scores + bias - lse) where `keep`, else 0)·v

Each key head serves consecutive heads. The gradients are the ones of this formula.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stablehlo_passes.analysis.axes import Labelled, Layout
from stablehlo_passes.composites.attention.roles import Roles, Sizes
from stablehlo_passes.ir.types import F16, F32, DType

HIDING = -9000.0
"""A fill or bias at or below this hides a key. The mildest in use is -1e4, rounded to bf16."""


class EmptyRows(enum.StrEnum):
    """What a query that sees no key gives. Its scores get no gradient."""

    ZERO = "zero"
    MEAN = "mean"
    """Equal weights for all keys, also for those outside the band."""
    NAN = "nan"
    """So is then the gradient of v."""


@dataclass(frozen=True)
class Options:
    """The composite's attributes. `causal` and `window` together are called the band."""

    scale: float
    causal: bool = False
    """Query i sees no key after i."""
    window: int = 0
    """If positive, query i sees no key before i - window + 1."""
    cap: float = 0.0
    """If positive, a score x becomes cap * tanh(x / cap)."""
    empty_rows: EmptyRows = EmptyRows.ZERO


@dataclass(frozen=True)
class Attention:
    """The operands and the options. An optional operand may lack any axis of its layout."""

    roles: Roles
    options: Options
    q: Labelled
    k: Labelled
    v: Labelled
    bias: Labelled | None = None
    """-inf hides a key. It may be rounded to half precision, so a row's largest should be zero."""
    keep: Labelled | None = None
    """Dropout's mask, on the weights."""
    sink: Labelled | None = None
    """For each row, the logit of one more key, whose value is zero."""
    empty: Labelled | None = None
    """The rows that count as seeing no key. Every other row must see one."""

    @property
    def dtype(self) -> DType:
        return self.q.value.dtype

    def mapped(self, function: Callable[[Labelled], Labelled]) -> "Attention":
        """With the function applied to each operand."""
        fields = vars(self).items()
        new: dict[str, Any] = {name: function(x) for name, x in fields if isinstance(x, Labelled)}
        return replace(self, **new)


def operand_layouts(roles: Roles) -> dict[str, Layout]:
    """By the field of `Attention`, in the order of the composite's operands."""
    optional = {"bias": roles.scores, "keep": roles.scores, "sink": roles.rows, "empty": roles.rows}
    return {"q": roles.q, "k": roles.k, "v": roles.v, **optional}


class Outputs(NamedTuple):
    out: Labelled
    lse: Labelled


class Residuals(NamedTuple):
    """What the gradients need beside the operands. `lse` is f32, and zero in an empty row."""

    out: Labelled
    lse: Labelled
    d_out: Labelled


class Gradients(NamedTuple):
    """`bias` is there if it was asked for. `sink` is there if there is one, for each row."""

    q: Labelled
    k: Labelled
    v: Labelled
    bias: Labelled | None = None
    sink: Labelled | None = None


@dataclass(frozen=True)
class Form:
    """What a back end must know to say whether it runs an attention, and gains by it."""

    sizes: Sizes
    dtype: DType
    options: Options
    is_training: bool
    has_bias: bool = False
    has_bias_gradient: bool = False
    has_sink: bool = False
    dropout_size: int = 0
    """The number of elements in dropout's mask."""

    @property
    def product_type(self) -> DType:
        """Has the digits that the products keep of their operands. TF32 has those of f16."""
        return F16 if self.dtype == F32 else self.dtype
