"""Tests at run time for what the composite loses of the program's masks and biases."""

import dataclasses

from stablehlo_passes.analysis.axes import Axes, AxisPool, Labelled
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.composites.attention.doubts import scores_may_reach
from stablehlo_passes.ir.types import BF16, F32, HALF_TYPES, I32
from stablehlo_passes.passes.raise_attention.emitting.plan import Plan
from stablehlo_passes.passes.raise_attention.emitting.replay import Replay
from stablehlo_passes.passes.raise_attention.tracing.steps import Round

_SAFE_SHARE_OF_A_FILL = 0.45
"""Two scores of this size and opposite signs still differ by far less than the fill."""
_HARMLESS_IN_BF16, _HARMLESS_IN_F16 = 12.0, 32.0
"""Rounding a bias of this size changes a weight by about 2% in bf16, and 0.5% in f16."""
_ROWS_FOR_A_PROBE, _MOST_PROBES = 128, 8
"""With these limits, the probed rows cost about 1% of the unfused attention."""


def scores_outweigh_a_fill(b: LabelledBuilder, plan: Plan) -> Labelled | None:
    """The composite hides a key for good. A finite fill hides it only from smaller scores."""
    fill = plan.masking.guarded_fill
    if fill is None:
        return None
    attention = plan.attention
    if attention.options.cap and attention.options.cap < -fill * _SAFE_SHARE_OF_A_FILL:
        return None
    return scores_may_reach(b, attention, -fill * _SAFE_SHARE_OF_A_FILL)


def bias_cancels_scores(b: LabelledBuilder, plan: Plan, lse: Labelled) -> Labelled:
    """Whether keys that have weight also have a bias too large to be rounded to half precision.

    That takes scores as large as the bias, as in attention by distance. No result of a kernel shows
    it, and a bound from the sizes of q and k would also accuse ordinary biases such as ALiBi. So
    a few rows of each head are computed.
    """
    roles = plan.attention.roles
    rows = _probed_rows(b, roles.queries, lse)
    probed = dataclasses.replace(plan, selected_keys=None, selected_rows=None)
    replay = Replay(b, probed.mapped(lambda x: b.take(x, roles.queries, rows)))

    def typical_size(x: Labelled) -> Labelled:
        weighted = b.multiply(replay.weights, b.elementwise("abs", x))
        # A hidden key's bias is -inf, and so is all of it in a row that a safe softmax zeroes.
        return b.reduce("add", b.select(b.is_finite(weighted), weighted, 0), roles.keys)

    excess = typical_size(replay.bias)
    if Round(plan.attention.dtype) in plan.steps and plan.attention.dtype in HALF_TYPES:
        # The original rounds its scores, and so loses as much where they are large.
        excess = b.subtract(excess, b.multiply(typical_size(replay.scores), 2))
    harmless = _HARMLESS_IN_BF16 if plan.attention.dtype == BF16 else _HARMLESS_IN_F16
    return b.anywhere(b.compare("GT", excess, harmless))


def _probed_rows(b: LabelledBuilder, queries: Axes, lse: Labelled) -> Labelled:
    """The row with the most extreme log-sum-exp, and others at even steps back from the last."""
    size, length = b.elementwise("abs", lse), b.size(queries)
    is_largest = b.compare("EQ", size, b.reduce("maximum", size, queries))
    positions = b.select(is_largest, b.convert(b.positions(queries), F32), 0)
    extreme = b.convert(b.reduce("maximum", positions, queries), I32)
    others = min(length // _ROWS_FOR_A_PROBE, _MOST_PROBES)
    if not others:
        return extreme
    probes = b.positions(AxisPool().get("probes", others + 1))
    spaced = b.add(b.multiply(probes, -(length // others)), length - 1)
    return b.select(b.compare("EQ", probes, others), extreme, spaced)
