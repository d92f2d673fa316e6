"""Recognizes attention's gradients. Each `of_` function gives the exit that it finds, or None."""

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Labelled
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.ops import Dot
from stablehlo_passes.passes.raise_attention import reasons
from stablehlo_passes.passes.raise_attention.tracing.exits import Exit, Kind
from stablehlo_passes.passes.raise_attention.tracing.factors import Factors
from stablehlo_passes.passes.raise_attention.tracing.formulas import operands_in
from stablehlo_passes.passes.raise_attention.tracing.steps import Multiply
from stablehlo_passes.passes.raise_attention.tracing.trace import DEPTH, ScoreTrace
from stablehlo_passes.recognition import products
from stablehlo_passes.recognition.polynomials import Polynomial
from stablehlo_passes.recognition.terms import symbol_for


def of_logits_or_sink(trace: ScoreTrace, x: Labelled, term: Polynomial) -> Exit | None:
    softmax, of_fills = trace.softmax, trace.chain.suffixes_from_fills
    suffixes = trace.chain.suffixes + of_fills
    if softmax is None or len(operands := operands_in(term)) < 2:
        return None
    value_depth = trace.value_depth_of(operands)
    if found := softmax.as_logit_gradient(term, value_depth, [*map(trace.chain.slope, suffixes)]):
        assert softmax.v
        trace.value_depth = value_depth
        trace.resembles_attention |= not trace.is_router(softmax.v)
        ratio, passed = found[0], suffixes[found[1]]
        return Exit(Kind.D_FILL if passed in of_fills else Kind.D_BIAS, x, ratio, passed=passed)
    summed = axes.without(trace.scores.axes, x.axes + softmax.keys)
    is_per_row = not axes.common(x.axes, softmax.keys)
    of_sink = softmax.as_sink_gradient(term, value_depth, summed) if is_per_row else None
    return Exit(Kind.D_SINK, x, of_sink) if of_sink else None


def is_rescaled(trace: ScoreTrace, term: Polynomial, x: Value) -> bool:
    """Whether it is `x` times powers of the scores' factors, as for a divisor's gradient."""
    factors = Factors.inside(term) / Factors.inside(trace.terms[x])
    are_own = factors.term.symbols <= trace.chain.factors.term.symbols
    return bool(factors and are_own and term.ratio_to(trace.terms[x] * factors.term))


def of_q_or_k(trace: ScoreTrace, op: Dot, gradient: Exit) -> Exit | None:
    assert trace.softmax
    x = gradient.tensor
    if any(y in trace.terms for y in op.operands if y is not x.value):
        return None
    other, result, summed = products.label_others(
        op, op.operands.index(x.value), x.layout, trace.pool, DEPTH
    )
    factor, source = trace.sources.unscaled(other)
    keys = set(trace.softmax.keys)
    for operand, opposite in ((trace.lhs, trace.rhs), (trace.rhs, trace.lhs)):
        is_k = keys <= set(operand.axes)
        # In q·kᵀ + q·rᵀ, with relative positions r, the gradient of r looks like that of k. But
        # it sums over axes that k has, such as the batch.
        keeps_its_axes = set(summed).isdisjoint(trace.sources.unscaled(opposite)[1].axes)
        is_factor = source == trace.sources.unscaled(operand)[1]
        if is_factor and keeps_its_axes and is_k == (keys <= set(summed)):
            if len(gradient.passed) != len(trace.chain.suffixes[0]):
                raise Declined(reasons.UNKNOWN_GRADIENT)
            trace.terms.products.append(op)
            kind = Kind.D_Q if is_k else Kind.D_K
            return Exit(kind, result, gradient.coefficient * factor)
    return None


def of_factor(trace: ScoreTrace, x: Labelled, term: Polynomial) -> Exit | None:
    softmax, summed = trace.softmax, axes.without(trace.scores.axes, x.axes)
    if softmax is None or not summed or len(operands := operands_in(term)) < 2:
        return None
    if found := softmax.as_factor_gradient(term, trace.value_depth_of(operands), summed):
        return Exit(Kind.D_WEIGHT_FACTOR, x, *found)
    if softmax.d_logits is None or not trace.chain.factors:
        return None
    others = (step for step in trace.chain.suffixes[0] if not isinstance(step, Multiply))
    base = softmax.d_logits * trace.chain.slope(others) * symbol_for(trace.scores)
    factors = Factors.inside(term) / Factors.inside(base)
    ratio = None if factors.indicators else term.ratio_to((base * factors.term).sum(summed))
    return Exit(Kind.D_SCORE_FACTOR, x, ratio, factors) if ratio else None
