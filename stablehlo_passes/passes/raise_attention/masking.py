"""Decides, from their values, what the masks and biases ask of a kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.errors import Declined
from stablehlo_passes.passes.raise_attention.known_masks import known_masks
from stablehlo_passes.passes.raise_attention.logits import (
    HIDING,
    Bias,
    Mask,
    Round,
    Step,
    after_step,
)
from stablehlo_passes.passes.raise_attention.roles import Roles

_ABSORBING_SPACING = 4


@dataclass(frozen=True)
class Masking:
    causal: bool = False
    window: int = 0
    needs_bias: bool = False
    may_mask_rows: bool = False
    """A select may replace every score of a row."""
    has_infinite_fill: bool = False
    absorbing: float | None = None
    """If an added fill may hide a whole row: the bias below which rounding loses the scores."""
    has_lone_keys: bool = False
    """Each query sees one key alone, so that no score has any effect."""


def plan_masking(
    steps: Sequence[Step], roles: Roles, constants: ConstantValues, assume_visible_key: bool
) -> Masking:
    fills = [
        after_step(step.fill, steps, i) for i, step in enumerate(steps) if isinstance(step, Mask)
    ]
    for fill in fills:
        if not fill <= HIDING:
            raise Declined(f"the mask's fill, {fill:g}, does not hide a key: use -1e4 or less")
    known = known_masks(steps, roles, constants)
    if known.bias_lifts_a_fill():
        raise Declined("a bias outweighs the mask's fill: add the bias first, or fill with -inf")
    if assume_visible_key or (known.is_whole and known.every_row_sees_a_key()):
        causal, window, is_exact = known.band()
        has_lone_keys = known.is_whole and known.no_row_sees_two_keys()
        if is_exact and known.is_whole and not known.has_visible_bias():
            return Masking(causal, window, has_lone_keys=has_lone_keys)
        return Masking(causal, needs_bias=True, has_lone_keys=has_lone_keys)

    absorbing = _absorbing_bias(steps) if known.bias_may_hide() else None
    if absorbing is not None and any(fill > absorbing for fill in fills):
        raise unseen_row("the mask's fill is mild enough to compete with the bias")
    return Masking(
        needs_bias=True,
        may_mask_rows=bool(fills),
        has_infinite_fill=-math.inf in fills,
        absorbing=absorbing,
    )


def unseen_row(why: str) -> Declined:
    return Declined(
        f"a query may see no key, and its result could not be reproduced because {why}; "
        "if every query sees one, set the option assume-visible-key"
    )


def _absorbing_bias(steps: Sequence[Step]) -> float:
    first = next(i for i, step in enumerate(steps) if isinstance(step, Bias))
    start = max(i for i, step in enumerate(steps[:first]) if isinstance(step, Round))
    dtypes = [step.dtype for step in steps[start:] if isinstance(step, Round)]
    mantissa = min(int(ml_dtypes.finfo(dtype).nmant) for dtype in dtypes)
    return min(HIDING, -_ABSORBING_SPACING * 2.0**mantissa)
