"""Decides, from the values that they can have, how the masks and biases enter the composite.

A row is *ordinary* if all of its weight lies on keys that the masks and the band leave it, and
*empty* if it has one of the results that the composite knows. Any other is *irregular*: with a fill
of -1e4 that is added, a query that sees no key takes an ordinary softmax over all of them. Where
such rows can't be ruled out here, `rows` finds them at run time, and the guard takes over.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes

from stablehlo_passes.analysis.axes import common
from stablehlo_passes.composites.attention.description import HIDING, EmptyRows
from stablehlo_passes.composites.attention.roles import Roles
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir.types import F64, Array, DType
from stablehlo_passes.passes.raise_attention.matching.known_masks import KnownMasks, known_masks
from stablehlo_passes.passes.raise_attention.matching.outcomes import Condition, Outcomes
from stablehlo_passes.passes.raise_attention.tracing.formulas import Softmax
from stablehlo_passes.passes.raise_attention.tracing.steps import (
    Bias,
    Mask,
    Multiply,
    Round,
    Step,
    after_step,
)
from stablehlo_passes.passes.raise_attention.tracing.trace import ScoreTrace
from stablehlo_passes.recognition.sources import Sources

_ABSORBING_SPACING = 4
_EXTREME_FILL = -(2.0**120)
"""Such as f32's lowest number, even when scaled. A score that outweighs it all but overflows."""


class BiasForm(enum.Enum):
    """What the composite's bias holds."""

    NONE = enum.auto()
    MASK = enum.auto()
    """Only zeros and -inf."""
    AS_GIVEN = enum.auto()
    """The program's own, which is in the type of q and so loses nothing by rounding."""
    SHIFTED = enum.auto()
    """The bias minus each row's largest logit, so that rounding spares the keys that matter."""


@dataclass(frozen=True)
class Masking:
    """How the composite says what the masks and biases do."""

    causal: bool = False
    window: int = 0
    bias: BiasForm = BiasForm.NONE
    implied: tuple[Condition, ...] = ()
    """Conditions that hold within the band of every ordinary row, so the bias can omit them."""
    empty_rows: EmptyRows | None = None
    """None if every row is ordinary."""
    has_irregular_rows: bool = False
    absorbing: float = -math.inf
    """An added fill at or below this rounds the scores away, but lets their gradient pass."""
    has_lone_keys: bool = False
    """Each query sees one key alone, so that no score has any effect."""
    guarded_fill: float | None = None
    """The highest fill that the composite takes for -inf, if scores could outweigh it."""
    band_values: tuple[float, float] | None = None
    """If the only mask or bias is the band and nothing else: its values inside and outside."""
    rounds_its_bias: bool = False
    """The bias is no mask, so it may lose digits when it is rounded to half precision."""
    steps: Sequence[Step] = ()
    """From the scores to the logits, with the fills that are in effect."""

    @property
    def has_band(self) -> bool:
        return self.causal or bool(self.window)


class MaskAnalysis:
    """Looks at the steps from the scores to the logits."""

    def __init__(self, trace: ScoreTrace, softmax: Softmax, roles: Roles) -> None:
        self._trace, self._softmax, self._roles = trace, softmax, roles
        self._zeroes_masked_rows = softmax.is_masked_again or bool(softmax.sink)
        """The probabilities are masked again, or a sink is likely to take all the weight."""
        # If the softmax's sum skips the masked keys, they have no weight whatever number the mask
        # puts there, so -inf stands for that number.
        self._steps = steps = [
            dataclasses.replace(step, fill=-math.inf)
            if isinstance(step, Mask) and softmax.sum_is_masked
            else step
            for step in trace.chain.steps
        ]
        self._expressions = trace.terms.expressions
        self._outcomes = Outcomes(self._expressions)
        self._masks = {i: step for i, step in enumerate(steps) if isinstance(step, Mask)}
        self._biases = {i: step for i, step in enumerate(steps) if isinstance(step, Bias)}
        first = min([*self._masks, *self._biases], default=len(steps))
        self._has_fixed_fills = not any(
            isinstance(step, Multiply)
            or (isinstance(step, Mask) and not isinstance(step.fill, float))
            for step in steps[first:]
        )
        self._fills = {
            after_step(mask.fill, steps, i)
            for i, mask in self._masks.items()
            if isinstance(mask.fill, float)
        }
        self._known = self._evaluated(steps)
        self._added = self._added_values(self._outcomes)
        self._has_constant_biases = not any(isinstance(x, Bias) for x in self._known.unknown)

    def plan(self, dtype: DType, assume_visible_key: bool, guards_extreme_fills: bool) -> Masking:
        masking, trace = self._rows_and_bias(dtype, assume_visible_key), self._trace
        shifts_simply = trace.chain.shift_is_maximum_along(self._roles.keys) and not (
            trace.chain.grows_after_shift or trace.terms.has_second_shift
        )
        may_fail = masking.empty_rows and not (self._zeroes_masked_rows or shifts_simply)
        if may_fail and not assume_visible_key and not trace.problems:
            raise Declined(
                "a query may see no key, and its result could not be reproduced because the "
                "softmax does not simply subtract the row's maximum; if every query sees one, set "
                "the option assume-visible-key"
            )
        mildest = max(self._fills_taken_for_infinite(masking), default=-math.inf)
        is_guarded = mildest > (-math.inf if guards_extreme_fills else _EXTREME_FILL)
        return dataclasses.replace(
            masking,
            steps=self._steps,
            guarded_fill=mildest if is_guarded else None,
            band_values=self._band_values(masking),
            rounds_its_bias=masking.bias is BiasForm.SHIFTED and not self._only_masks(),
        )

    def _fills_taken_for_infinite(self, masking: Masking) -> set[float]:
        """`HIDING` stands for any that is not known here."""
        fills = self._fills | (set() if self._has_fixed_fills or not self._masks else {HIDING})
        if masking.bias in (BiasForm.NONE, BiasForm.MASK) or self._may_add_the_band(masking):
            fills |= {HIDING} if self._added is None else {x for x in self._added if x <= HIDING}
        return fills

    def _may_add_the_band(self, masking: Masking) -> bool:
        """Whether a bias, and not only a mask, may be what hides the keys outside the band."""
        is_constant = self._expressions.constants.is_from_constants
        parts = (c.tensor.value for index in self._biases for c in self._conditions(index))
        return masking.has_band and (self._known.bias_hides() or any(map(is_constant, parts)))

    def _band_values(self, masking: Masking) -> tuple[float, float] | None:
        if not masking.has_band or masking.bias is not BiasForm.NONE or masking.empty_rows:
            return None
        match [*self._masks.values(), *self._biases.values()]:
            case [Mask(keeps=keeps)]:
                return keeps, not keeps
            case [Bias(tensor)] if (outcome := self._outcomes.of(tensor)).is_certain:
                fills = set(outcome.values.astype(F64).tolist()) - {0}
                return (0, fills.pop()) if len(fills) == 1 else None
        return None

    def _rows_and_bias(self, dtype: DType, assume_visible_key: bool) -> Masking:
        known = self._known
        for fill in sorted(self._fills):
            if not fill <= HIDING:
                raise Declined(f"the mask's fill, {fill:g}, does not hide a key: use -1e4 or less")
        if known.bias_lifts_a_fill():
            raise Declined(
                "a bias outweighs the mask's fill: add the bias first, or fill with -inf"
            )
        if not known.unknown and self._has_fixed_fills and known.every_row_sees_a_key():
            causal, window, is_exact = known.band()
            bias = BiasForm.NONE if is_exact else BiasForm.MASK
            if known.has_visible_bias() or self._trace.has_bias_gradient:
                bias = BiasForm.SHIFTED
            return Masking(causal, window, bias, has_lone_keys=known.no_row_sees_two_keys())
        return self._plan_at_run_time(dtype, assume_visible_key)

    def _plan_at_run_time(self, dtype: DType, assume_visible_key: bool) -> Masking:
        expressions, keys = self._expressions, self._roles.keys
        conditions = [c for i in sorted([*self._masks, *self._biases]) for c in self._conditions(i)]
        fixed = [c for c in conditions if expressions.constants.is_from_constants(c.tensor.value)]
        causal, window, _ = self._evaluated([*self._steps, *fixed]).band()
        implied = [c for c in fixed if self._evaluated([c]).hides_nothing_within(causal, window)]
        is_certain = self._has_fixed_fills and all(c.is_certain for c in fixed)

        absorbing = self._absorbing_bias()
        # If all that hides keys is a small added number, such as -1e4, a row in which it hides
        # every key still has an ordinary softmax.
        cuts_keys = causal or bool(window) or bool(self._masks)
        empty_rows, is_irregular = None, False
        if not is_certain or (not assume_visible_key and (cuts_keys or absorbing > -math.inf)):
            empty_rows = self._only_kind_of_empty_row(absorbing) if is_certain else None
            is_irregular = empty_rows is None
        if is_irregular:
            empty_rows = EmptyRows.ZERO if self._zeroes_masked_rows else EmptyRows.MEAN
        elif empty_rows and not self._trace.has_bias_gradient:
            per_query = (c for c in conditions if not common(expressions.varying(c.tensor), keys))
            implied += [c for c in per_query if c.is_certain]

        can_be_a_mask = cuts_keys or (empty_rows and not is_irregular)
        if self._only_masks() and not self._trace.has_bias_gradient and can_be_a_mask:
            bias = BiasForm.NONE if self._does_nothing_given(implied) else BiasForm.MASK
        elif (causal or window) and self._loses_nothing_in(dtype):
            bias = BiasForm.AS_GIVEN
        else:
            bias = BiasForm.SHIFTED
        return Masking(causal, window, bias, tuple(implied), empty_rows, is_irregular, absorbing)

    def _only_masks(self) -> bool:
        """Whether the biases either hide a key or leave its score alone."""
        # A factor that is known only at run time may make an added fill too mild to hide a key.
        after_bias = self._steps[min(self._biases, default=len(self._steps)) :]
        is_scaled = any(isinstance(step, Multiply) for step in after_bias)
        added = self._added
        return added is not None and all(x == 0 or x <= HIDING for x in added) and not is_scaled

    def _does_nothing_given(self, conditions: Sequence[Condition]) -> bool:
        outcomes = Outcomes(self._expressions, {c.tensor: c.value for c in conditions})
        masks = [(outcomes.of(mask.tensor), mask.keeps) for mask in self._masks.values()]
        keep_all = all(x.is_certain and (x.values == keeps).all() for x, keeps in masks)
        return keep_all and self._added_values(outcomes) == {0}

    def _conditions(self, index: int) -> list[Condition]:
        step = self._masks.get(index) or self._biases[index]

        def hides(values: Array) -> bool:
            if isinstance(step, Mask):
                return bool((values != step.keeps).all())
            return all(x <= HIDING for x in self._as_logits(values, index))

        return list(self._outcomes.conditions(step.tensor, hides, self._roles.keys))

    def _added_values(self, outcomes: Outcomes) -> set[float] | None:
        """What the biases can add to a logit between them. None unless that is a few numbers."""
        sums = {0.0}
        for index, bias in self._biases.items():
            outcome = outcomes.of(bias.tensor)
            if not outcome.is_certain:
                return None
            sums = {x + y for x in sums for y in self._as_logits(outcome.values, index)}
        return sums

    def _as_logits(self, values: Array, index: int) -> list[float]:
        sign = self._biases[index].sign
        return [after_step(sign * x, self._steps, index) for x in values.astype(F64).tolist()]

    def _absorbing_bias(self) -> float:
        """-inf if no bias can be low enough to round a score away."""
        if self._has_constant_biases and not self._known.bias_hides():
            return -math.inf
        first = min(self._biases)
        start = max(i for i, step in enumerate(self._steps[:first]) if isinstance(step, Round))
        dtypes = [step.dtype for step in self._steps[start:] if isinstance(step, Round)]
        mantissa = min(int(ml_dtypes.finfo(dtype).nmant) for dtype in dtypes)
        limit = min(HIDING, -_ABSORBING_SPACING * 2.0**mantissa)
        is_above = self._added and min(self._added) > limit
        return -math.inf if is_above and self._has_fixed_fills else limit

    def _only_kind_of_empty_row(self, absorbing: float) -> EmptyRows | None:
        """What every row that is not ordinary gives, if that is known."""
        softmax = self._softmax
        # A sink's logit is not known here. If it is below the fill, hidden keys take the weight.
        if softmax.sink:
            return None
        if self._masks:
            # A constant bias is harmless if the masks replace it along with the scores.
            is_replaced = max(self._biases, default=-1) < min(self._masks)
            if not (is_replaced and self._has_constant_biases) or self._known.bias_hides():
                return None
            if self._zeroes_masked_rows:
                return EmptyRows.ZERO
            fills = self._fills
        else:
            fills = (self._added or {math.nan}) - {0.0}
            if not all(fill <= absorbing for fill in fills):
                return None
        if len(fills) != 1:
            return None
        if -math.inf not in fills:
            return EmptyRows.MEAN
        if softmax.is_safe:
            return EmptyRows.ZERO
        # A select stops the gradient of a row of NaN. An added -inf passes it on to q and k, which
        # the composite does not do. And a select on the probabilities may take the NaN away.
        is_simple = not softmax.factors.indicators and (self._masks or not softmax.d_out)
        return EmptyRows.NAN if is_simple else None

    def _loses_nothing_in(self, dtype: DType) -> bool:
        if len(self._biases) != 1 or not self._has_fixed_fills or dtype.itemsize > 2:
            return False
        [(index, bias)] = self._biases.items()
        source = Sources(self._expressions.constants, True).unwidened(bias.tensor)
        return source.value.dtype == dtype and abs(after_step(1, self._steps, index)) == 1

    def _evaluated(self, steps: Sequence[Step | Condition]) -> KnownMasks:
        return known_masks(steps, self._roles, self._expressions.constants)
