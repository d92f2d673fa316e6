"""Recognizes the tests with which programs keep NaN out of the rows whose logits are all -inf.

where(all(logits == -inf), 0, p)        where(isnan(p), 0, p)        nan_to_num(p)
"""

import enum
import math
from collections.abc import Callable

from stablehlo_passes.analysis import axes
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Compare, Convert, Reduce
from stablehlo_passes.ir.types import BOOL
from stablehlo_passes.recognition.sources import Sources

_MAX_REACH = 16


class Subject(enum.Enum):
    """What a tensor that is tested holds."""

    LOGITS = enum.auto()
    ROW_MAXIMUM = enum.auto()
    PROBABILITIES = enum.auto()


class Fact(enum.Enum):
    """What a boolean tensor says."""

    KEY_IS_HIDDEN = enum.auto()
    ROW_IS_EMPTY = enum.auto()
    NEVER = enum.auto()


class SafeSoftmax:
    """Reads the boolean ops that are computed from the scores."""

    def __init__(
        self,
        sources: Sources,
        subject_of: Callable[[Value], Subject | None],
        reduces_keys: Callable[[Reduce], bool],
    ) -> None:
        self._sources, self._subject_of, self._reduces_keys = sources, subject_of, reduces_keys

    def fact(self, x: Value, reach: int = _MAX_REACH) -> tuple[Fact, bool] | None:
        """A fact, and whether `x` is true where that holds or where it doesn't."""
        op = x.producer
        if op is None or not op.is_static or x.dtype != BOOL or not reach:
            return None
        if isinstance(op, Compare):
            return self._compared(op)
        inner = self.fact(op.operand, reach - 1) if op.operands else None
        if inner is None or isinstance(op, Convert) or axes.moves_data_only(op):
            return inner
        fact, holds = inner
        if op.short_name == "not":
            return fact, not holds
        # A row is empty if all(hidden), and not empty if any(not hidden).
        if isinstance(op, Reduce) and fact is Fact.KEY_IS_HIDDEN and self._reduces_keys(op):
            starts_true = self._sources.constants.splat(op.init)
            if (self._combiner(op), starts_true) == (("and", 1) if holds else ("or", 0)):
                return Fact.ROW_IS_EMPTY, holds
        return None

    def _compared(self, op: Compare) -> tuple[Fact, bool] | None:
        x, y = op.operands
        subject, number = self._subject_of(x), self._sources.number(y)
        if subject is Subject.PROBABILITIES and op.direction in ("EQ", "NE"):
            if x is y and op.attribute("compare_type") != "TOTALORDER":
                return Fact.ROW_IS_EMPTY, op.direction == "NE"
            if number is not None and math.isinf(number):
                return Fact.NEVER, op.direction == "EQ"
        elif subject and number == -math.inf and op.direction in ("EQ", "LE", "NE", "GT"):
            facts = {Subject.LOGITS: Fact.KEY_IS_HIDDEN, Subject.ROW_MAXIMUM: Fact.ROW_IS_EMPTY}
            return (facts[subject], op.direction in ("EQ", "LE")) if subject in facts else None
        return None

    def _combiner(self, op: Reduce) -> str | None:
        """PyTorch's exports wrap the combiner in `select(x, true, false)`."""
        body = op.regions[0]
        inner: Op | None = body.returned[0].producer
        if inner is not None and inner.short_name == "select":
            branches = [self._sources.constants.splat(x) for x in inner.operands[1:]]
            inner = inner.operand.producer if branches == [1, 0] else None
        return inner.short_name if inner and set(inner.operands) == set(body.arguments) else None
