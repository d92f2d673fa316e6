"""Reads the scales, biases and masks that turn the scores into logits."""

import math

from stablehlo_passes.analysis.axes import Axes, Labelled, Layout, elementwise_operands
from stablehlo_passes.analysis.polynomials import Polynomial
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.passes.raise_attention import formulas, reasons
from stablehlo_passes.passes.raise_attention.logits import Bias, Mask, Path, Round, Scale, Step
from stablehlo_passes.passes.raise_attention.sources import Sources, is_rounding
from stablehlo_passes.passes.raise_attention.terms import Terms, opaque


class Chain:
    def __init__(self, path: Path, scores: Labelled, terms: Terms, sources: Sources) -> None:
        self.steps: list[Step] = [Round(scores.value.dtype)]
        self.logits = opaque(scores)
        """The term after the last step."""
        self.weights: Polynomial | None = None
        """The term of the exponential, once it is reached."""
        self._path, self._terms, self._sources = path, terms, sources
        self.grows_after_shift = False
        """If so, scaling before the shift instead could make a fill overflow."""
        self._shift: Polynomial | None = None

    @property
    def masks(self) -> list[Mask]:
        return [step for step in self.steps if isinstance(step, Mask)]

    @property
    def scale(self) -> float:
        return math.prod(step.factor for step in self.steps if isinstance(step, Scale))

    def shift_varies_along(self, keys: Axes) -> bool:
        return self._shift is not None and not self._shift.axes.isdisjoint(keys)

    def shift_is_maximum_along(self, keys: Axes) -> bool:
        peak = formulas.maximum(self.logits, keys)
        return self._shift is not None and peak is not None and (self._shift + peak).is_zero

    def advance(self, op: Op, layout: Layout, problems: list[str]) -> Polynomial:
        """Take in the next elementwise op of the path, and give its term."""
        x, result = self._path.inputs[op], Labelled(op.result, layout)
        self._terms.of(Labelled(x, layout))
        if op is self._path.exponential:
            self.weights = self._terms.elementwise(op, layout)
            if op.short_name == "exp2":
                self._scale(math.log(2))
        elif not self._take(op, x, layout):
            problems.append(reasons.unknown_step(op))
            self.logits, self._shift = opaque(result), None
        return self.weights or self.logits + (self._shift or Polynomial())

    def _take(self, op: Op, x: Value, layout: Layout) -> bool:
        others = [y for y in elementwise_operands(op, layout) if y.value is not x]
        if is_rounding(op):
            if self._shift is None:
                self.steps.append(Round(op.result.dtype))
        elif factor := self._sources.scaling(op, x):
            self._scale(factor)
        elif len(others) != len(op.operands) - 1:
            return False
        elif op.short_name in ("add", "subtract"):
            if op.short_name == "subtract" and op.operand is not x:
                self._scale(-1.0)
            sign = -1.0 if op.short_name == "subtract" and op.operand is x else 1.0
            if others[0].value in self._terms:
                self._shift = (self._shift or Polynomial()) + self._terms.of(others[0]) * sign
            else:
                return self._append(Bias(others[0], sign), Labelled(op.result, layout))
        elif op.short_name == "select" and others[0].value not in self._terms:
            condition, holds = self._terms.condition(others[0])
            fill = self._sources.number(others[1].value)
            keeps = holds == (op.operands[1] is x)
            result = Labelled(op.result, layout)
            return fill is not None and self._append(Mask(condition, keeps, fill), result)
        else:
            return False
        return True

    def _scale(self, factor: float) -> None:
        self.steps.append(Scale(factor))
        self.grows_after_shift |= self._shift is not None and abs(factor) > 1
        self.logits *= factor
        self._shift = self._shift and self._shift * factor

    def _append(self, step: Bias | Mask, result: Labelled) -> bool:
        self.steps.append(step)
        self.logits = opaque(result)
        return self._shift is None
