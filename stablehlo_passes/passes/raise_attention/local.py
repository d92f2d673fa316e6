"""Emits the composites for one device's share of an attention, and the replay of its odd rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from stablehlo_passes.analysis.axes import Axes, Labelled, union, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.composites.attention import ops
from stablehlo_passes.composites.attention.chunks import Chunk, Update, for_rows
from stablehlo_passes.composites.attention.description import Attention, Gradients, Residuals
from stablehlo_passes.composites.attention.roles import smallest
from stablehlo_passes.ir.types import F32
from stablehlo_passes.passes.raise_attention.logits import Mask
from stablehlo_passes.passes.raise_attention.masking import BiasForm
from stablehlo_passes.passes.raise_attention.plan import Plan, Times
from stablehlo_passes.passes.raise_attention.replay import Replay
from stablehlo_passes.passes.raise_attention.rows import Rows


class LogitGradient(NamedTuple):
    """The gradient of a bias or of a fill."""

    axes: Axes
    """Those that are not summed over."""
    passed: int
    """How many of the last masks and factors it has passed."""
    is_of_fill: bool


def forward(b: LabelledBuilder, plan: Plan, is_training: bool) -> list[Labelled]:
    """Gives the result, and for training also the composite's own `out` and `lse`."""
    rows = Rows(b, plan)
    if not is_training and _is_only_absorbed(plan):
        attention = _attention(b, plan, rows, empty=None, blank=rows.unused)
        attention = dataclasses.replace(attention, q=b.select(rows.absorbed, 0, attention.q))
        results, irregular = ops.forward(b, attention, with_lse=False), None
    else:
        attention = _attention(b, plan, rows, rows.not_ordinary, rows.not_ordinary)
        results, irregular = ops.forward(b, attention, with_lse=is_training), rows.irregular

    def update(chunk: Chunk, old: Sequence[Labelled]) -> list[Labelled]:
        return [chunk.b.select(chunk.active, Replay(plan, chunk).forward()[0], old[0])]

    [out] = _replayed(b, plan, irregular, results[:1], update) if irregular else results[:1]
    out = b.select(rows.guarded, 0, out) if rows.guarded else out
    return [out, *results] if is_training else [out]


def backward(
    b: LabelledBuilder, plan: Plan, residuals: Residuals, others: Sequence[LogitGradient]
) -> list[Labelled]:
    """Gives the gradients of q, k and v, of the sink if there is one, and then the others."""
    rows = Rows(b, plan)
    d_out = b.select(rows.guarded, 0, residuals.d_out) if rows.guarded else residuals.d_out
    passing = rows.passing_gradient(bool(others))
    replayed = b.either(rows.irregular, passing) if rows.irregular or passing else None
    # For empty rows the composite's gradient of v is right. Only irregular ones need theirs
    # replayed.
    replays_v = plan.masking.has_irregular_rows
    own_d_out = b.select(replayed, 0, d_out) if replayed and replays_v else d_out
    gradients = _composite_gradients(b, plan, rows, residuals._replace(d_out=own_d_out), others)
    results = _listed(b, plan, gradients, others, are_ordinary=True)
    if replayed is None:
        return results

    chosen = [i for i, x in enumerate(results) if replays_v or x is not gradients.v]

    def update(chunk: Chunk, old: Sequence[Labelled]) -> list[Labelled]:
        replay = Replay(plan, chunk)
        own = Residuals(*replay.forward(), chunk.b.select(chunk.active, chunk.part(d_out), 0))
        parts = _listed(chunk.b, replay.plan, replay.backward(own), others, are_ordinary=False)
        return [chunk.b.add(x, parts[i]) for x, i in zip(old, chosen, strict=True)]

    # These rows are mostly padding, whose cotangent is zero. Such a row is replayed only if it
    # would make the gradients NaN.
    has_cotangent = b.reduce("or", b.compare("NE", d_out, 0), plan.attention.roles.value_depth)
    is_nan = b.compare("EQ", rows.peak, -math.inf) if replays_v else None
    wanted = b.both(replayed, b.either(has_cotangent, is_nan))
    updated = _replayed(b, plan, wanted, [results[i] for i in chosen], update)
    for i, x in zip(chosen, updated, strict=True):
        results[i] = x
    return results


def _replayed(
    b: LabelledBuilder, plan: Plan, rows: Labelled, results: Sequence[Labelled], update: Update
) -> list[Labelled]:
    """Behind a conditional, so that a step without such rows does not even prepare the loop."""
    roles = plan.attention.roles
    return b.updated_if_any(rows, results, lambda: for_rows(b, roles, rows, results, update))


def _composite_gradients(
    b: LabelledBuilder,
    plan: Plan,
    rows: Rows,
    residuals: Residuals,
    others: Sequence[LogitGradient],
) -> Gradients:
    attention = _attention(b, plan, rows, rows.not_ordinary, rows.not_ordinary)
    of_biases = [gradient.axes for gradient in others if not gradient.is_of_fill]
    if of_biases and attention.bias:  # Its gradient must keep the axes that are wanted.
        factors = (step.tensor.axes for step in plan.steps if isinstance(step, Times))
        layout = smallest(attention.roles.scores, union(attention.bias.axes, *factors, *of_biases))
        bias = Labelled(b.arrange(attention.bias, layout), layout)
        attention = dataclasses.replace(attention, bias=bias)
    gradients = ops.backward(b, attention, residuals, with_d_bias=bool(of_biases))
    if not plan.masking.has_lone_keys or attention.sink:
        return gradients
    # With one key for each query, the scores have no effect. The original's gradients of q, k and
    # the bias are exactly zero, where the kernel's are rounding noise.
    d_q, d_k, d_v, d_bias, _ = gradients
    return Gradients(b.multiply(d_q, 0), b.multiply(d_k, 0), d_v, d_bias and b.multiply(d_bias, 0))


def _is_only_absorbed(plan: Plan) -> bool:
    """Whether the only odd rows are ones whose scores a bias rounds away.

    A query of zeros then gives their output, with no conditional.
    """
    has_masks = any(isinstance(step, Mask) for step in plan.steps) or plan.masking.has_band
    return plan.masking.has_irregular_rows and not (
        has_masks or plan.selected_keys or plan.attention.sink
    )


def _attention(
    b: LabelledBuilder, plan: Plan, rows: Rows, empty: Labelled | None, blank: Labelled | None
) -> Attention:
    sink = plan.attention.sink
    if sink and plan.masking.bias is BiasForm.SHIFTED:
        sink = b.subtract(sink, b.select(blank, 0, rows.peak) if blank else rows.peak)
    return dataclasses.replace(plan.attention, bias=rows.bias(blank), sink=sink, empty=empty)


def _listed(
    b: LabelledBuilder,
    plan: Plan,
    gradients: Gradients,
    others: Sequence[LogitGradient],
    are_ordinary: bool,
) -> list[Labelled]:
    """In ordinary rows a masked logit has no gradient, so a fill has none, and masks do nothing."""
    results = [gradients.q, gradients.k, gradients.v, *filter(None, [gradients.sink])]
    changing = [step for step in plan.steps if isinstance(step, Mask | Times)]
    for axes, count, is_of_fill in others:
        if are_ordinary and is_of_fill:
            results.append(Labelled(b.arrange(b.scalar(0, F32), spread(axes)), spread(axes)))
            continue
        assert gradients.bias is not None
        gradient = b.convert(gradients.bias, F32)
        for index, step in enumerate(changing[len(changing) - count :]):
            if isinstance(step, Times):
                gradient = b.multiply(gradient, step.tensor)
            elif not are_ordinary:
                passes = step.keeps != (is_of_fill and index == 0)
                gradient = b.select(step.tensor, *((gradient, 0) if passes else (0, gradient)))
        results.append(b.reduce("add", gradient, without(gradient.axes, axes)))
    return results
