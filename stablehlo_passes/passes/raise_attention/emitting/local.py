"""Emits the composites for one device's share of an attention, and the guard around each."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from stablehlo_passes.analysis.axes import Labelled, union, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.composites.attention import ops
from stablehlo_passes.composites.attention.description import Attention, Gradients, Residuals
from stablehlo_passes.composites.attention.formula import in_band
from stablehlo_passes.composites.attention.roles import smallest
from stablehlo_passes.ir.types import F32
from stablehlo_passes.passes.raise_attention.emitting import hazards
from stablehlo_passes.passes.raise_attention.emitting.chunks import Compute, Part, in_chunks
from stablehlo_passes.passes.raise_attention.emitting.plan import Plan, Times
from stablehlo_passes.passes.raise_attention.emitting.replay import Replay
from stablehlo_passes.passes.raise_attention.emitting.rows import Rows
from stablehlo_passes.passes.raise_attention.matching.masking import BiasForm
from stablehlo_passes.passes.raise_attention.tracing.exits import Exit, Kind
from stablehlo_passes.passes.raise_attention.tracing.steps import Bias, Mask


def forward(b: LabelledBuilder, plan: Plan, is_training: bool) -> list[Labelled]:
    """Gives the result, and for training also the composite's `lse`."""
    plan = _as_the_composite_takes_it(b, plan)
    rows = Rows(b, plan)
    if not is_training and _is_only_absorbed(plan):
        attention = _attention(b, plan, rows, empty=None)
        bias = attention.bias
        bias = b.select(rows.unused, 0, bias) if bias and rows.unused else bias
        q = b.select(rows.absorbed, 0, attention.q)
        attention, irregular = dataclasses.replace(attention, q=q, bias=bias), None
    else:
        attention = _attention(b, plan, rows, rows.not_ordinary)
        irregular = rows.irregular
    out, lse, doubt = ops.forward(b, attention, is_training, with_lse=plan.masking.rounds_its_bias)

    def replay(b: LabelledBuilder, part: Part) -> list[Labelled]:
        return [Replay(b, plan.mapped(part)).output()]

    [out] = _guarded(b, plan, lse, [doubt, irregular], [out], [], replay)
    out = b.select(rows.zeroed, 0, out) if rows.zeroed else out
    return [out, lse] if lse and is_training else [out]


def backward(
    b: LabelledBuilder, plan: Plan, residuals: Residuals, others: Sequence[Exit]
) -> list[Labelled]:
    """Gives the gradients of q, k and v, of the sink if there is one, and then the others.

    Each of those is of a bias or of a fill, and is summed over the axes that its tensor lacks.
    """
    plan = _as_the_composite_takes_it(b, plan)
    rows, d_out = Rows(b, plan), b.arranged(residuals.d_out, plan.attention.roles.out)
    d_out = b.select(rows.zeroed, 0, d_out) if rows.zeroed else d_out
    gradients, doubt = _composite_gradients(b, plan, rows, residuals._replace(d_out=d_out), others)

    def replay(b: LabelledBuilder, part: Part) -> list[Labelled]:
        own = plan.mapped(part)
        return _listed(b, own, Replay(b, own).gradients(part(d_out)), others, are_ordinary=False)

    results = _listed(b, plan, gradients, others, are_ordinary=True)
    odd = _rows_with_another_gradient(b, plan, rows, d_out, bool(others))
    return _guarded(b, plan, residuals.lse, [doubt, odd], results, [d_out], replay)


def _as_the_composite_takes_it(b: LabelledBuilder, plan: Plan) -> Plan:
    """Arranges q, k and v as the kernel does, so that the guard needs no transposed copies."""
    a = plan.attention
    q, k, v = map(b.arranged, (a.q, a.k, a.v), (a.roles.q, a.roles.k, a.roles.v))
    return dataclasses.replace(plan, attention=dataclasses.replace(a, q=q, k=k, v=v))


def _guarded(
    b: LabelledBuilder,
    plan: Plan,
    lse: Labelled | None,
    tests: Sequence[Labelled | None],
    results: Sequence[Labelled],
    other_inputs: Sequence[Labelled],
    replay: Compute,
) -> list[Labelled]:
    """The composite's results, unless a test or a hazard holds anywhere."""
    tests = [*tests, hazards.scores_outweigh_a_fill(b, plan)]
    if lse and plan.masking.rounds_its_bias:
        tests.append(hazards.bias_cancels_scores(b, plan, lse))
    if not any(tests):
        return list(results)
    is_wrong = b.either(*map(b.anywhere, filter(None, tests)))

    # An input of the guard is stored whole, so a mask that is just the band is built inside it.
    a, band_values = plan.attention, plan.masking.band_values
    bands = [step.tensor for step in plan.steps if band_values and isinstance(step, Bias | Mask)]

    def original(given: Mapping[Labelled, Labelled]) -> Sequence[Labelled]:
        inputs = dict(given)
        if band_values and (band := in_band(b, a.roles, a.options)):
            [x] = bands
            inputs[x] = b.select(band, *(b.scalar(n, x.value.dtype) for n in band_values))

        def of_a_chunk(b: LabelledBuilder, part: Part) -> Sequence[Labelled]:
            return replay(b, lambda x: part(inputs[x]))

        return in_chunks(b, a.roles, results, of_a_chunk)

    stored = [x for x in plan.tensors if x not in bands]
    return b.guarded(is_wrong, results, [*stored, *other_inputs], original)


def _rows_with_another_gradient(
    b: LabelledBuilder, plan: Plan, rows: Rows, d_out: Labelled, before_masks: bool
) -> Labelled | None:
    """Rows whose gradient the composite gets wrong. A zero cotangent is harmless, but for NaN."""
    passing = rows.passing_gradient(before_masks)
    if not rows.irregular and not passing:
        return None
    has_cotangent = b.reduce("or", b.compare("NE", d_out, 0), plan.attention.roles.value_depth)
    is_nan = b.compare("EQ", rows.peak, -math.inf) if rows.irregular else None
    return b.both(b.either(rows.irregular, passing), b.either(has_cotangent, is_nan))


def _composite_gradients(
    b: LabelledBuilder,
    plan: Plan,
    rows: Rows,
    residuals: Residuals,
    others: Sequence[Exit],
) -> tuple[Gradients, Labelled | None]:
    """Emits the backward composite. Gives its gradients and its doubt."""
    attention = _attention(b, plan, rows, rows.not_ordinary)
    of_biases = [exit.tensor.axes for exit in others if exit.kind is Kind.D_BIAS]
    if of_biases and attention.bias:  # Its gradient must keep the axes that are wanted.
        factors = (step.tensor.axes for step in plan.steps if isinstance(step, Times))
        layout = smallest(attention.roles.scores, union(attention.bias.axes, *factors, *of_biases))
        attention = dataclasses.replace(attention, bias=b.arranged(attention.bias, layout))
    gradients, doubt = ops.backward(b, attention, residuals, with_d_bias=bool(of_biases))
    if not plan.masking.has_lone_keys or attention.sink:
        return gradients, doubt
    # With one key for each query, the scores have no effect. The original's gradients of q, k and
    # the bias are exactly zero, where the kernel's are rounding noise.
    d_q, d_k, d_v, d_bias, _ = gradients
    zeros = Gradients(b.multiply(d_q, 0), b.multiply(d_k, 0), d_v, d_bias and b.multiply(d_bias, 0))
    return zeros, doubt


def _is_only_absorbed(plan: Plan) -> bool:
    """Whether the only odd rows are ones whose scores a bias rounds away.

    A query of zeros then gives their output, so that they need not trip the guard.
    """
    has_masks = any(isinstance(step, Mask) for step in plan.steps) or plan.masking.has_band
    return plan.masking.has_irregular_rows and not (
        has_masks or plan.selected_keys or plan.attention.sink
    )


def _attention(b: LabelledBuilder, plan: Plan, rows: Rows, empty: Labelled | None) -> Attention:
    sink = plan.attention.sink
    if sink and plan.masking.bias is BiasForm.SHIFTED:
        sink = b.subtract(sink, b.select(empty, 0, rows.peak) if empty else rows.peak)
    return dataclasses.replace(plan.attention, bias=rows.bias(empty), sink=sink, empty=empty)


def _listed(
    b: LabelledBuilder,
    plan: Plan,
    gradients: Gradients,
    others: Sequence[Exit],
    are_ordinary: bool,
) -> list[Labelled]:
    """In ordinary rows a masked logit has no gradient, so a fill has none, and masks do nothing."""
    results = [gradients.q, gradients.k, gradients.v, *filter(None, [gradients.sink])]
    changing = [step for step in plan.steps if isinstance(step, Mask | Times)]
    for exit in others:
        axes, is_of_fill = exit.tensor.axes, exit.kind is Kind.D_FILL
        if are_ordinary and is_of_fill:
            results.append(b.arranged(b.scalar(0, F32), spread(axes)))
            continue
        assert gradients.bias is not None
        gradient = b.convert(gradients.bias, F32)
        for index, step in enumerate(changing[len(changing) - len(exit.passed) :]):
            if isinstance(step, Times):
                gradient = b.multiply(gradient, step.tensor)
            elif not are_ordinary:
                passes = step.keeps != (is_of_fill and index == 0)
                gradient = b.select(step.tensor, *((gradient, 0) if passes else (0, gradient)))
        results.append(b.reduce("add", gradient, without(gradient.axes, axes)))
    return results
