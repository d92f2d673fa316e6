"""Finds the setting that a report should recommend."""

from collections.abc import Sequence

from stablehlo_passes.analysis.survey import Survey
from stablehlo_passes.framework.passes import Pass
from stablehlo_passes.framework.target import Target
from stablehlo_passes.passes.mixed_precision import products
from stablehlo_passes.passes.mixed_precision.pass_ import MixedPrecision

_FIRST_WITH_BF16 = 80


def suggestion(survey: Survey, steps: Sequence[Pass], target: Target) -> str | None:
    """`mixed`, if it would take over most of the multiplications that the passes have left."""
    if target.capability < _FIRST_WITH_BF16 or any(step.lowers_precision for step in steps):
        return None
    least = MixedPrecision.min_multiplications
    static = [op for op in survey.products if op.is_static]
    in_f32 = [op for op in static if products.is_plainly_worthwhile(op, least)]
    if 2 * sum(map(products.multiplications, in_f32)) <= sum(map(products.multiplications, static)):
        return None
    return 'pipeline="mixed", which runs the f32 products in bf16, at bf16\'s accuracy'
