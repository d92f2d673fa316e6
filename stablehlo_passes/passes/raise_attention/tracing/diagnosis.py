"""Finds the likeliest cause when a trace is not that of an attention."""

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Labelled
from stablehlo_passes.ir import walls
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.passes.raise_attention import reasons
from stablehlo_passes.passes.raise_attention.tracing.trace import ScoreTrace


def causes(trace: ScoreTrace) -> list[str]:
    """A problem in the forward pass also hides its gradient, which is then not worth reporting."""
    found = [problem for problem in trace.problems if problem != reasons.UNKNOWN_GRADIENT]
    if trace.problems and not found and trace.chain.is_multiplied_late:
        return [reasons.LATE_FACTOR_GRADIENT]
    return found or trace.problems


def nearby_walls(trace: ScoreTrace) -> list[str]:
    """The reasons of walls that may hide a constant, or hide that two tensors are the same."""
    nearby = list(trace.sources.walls)
    for op in sorted(trace.met, key=in_block_order):
        nearby += [op] if op.is_marker else []
        for x in op.operands:
            while (source := x.producer) and x not in trace.terms:
                nearby.append(source)
                if not (source.is_marker or axes.is_view(source)):
                    break
                x = source.operand
    return walls.reasons(nearby)


def why_no_output(trace: ScoreTrace, weights: Labelled, values: Labelled) -> str | None:
    """Why the product of these two is not attention's output, if a reason can be named."""
    softmax = trace.softmax
    if softmax is None:
        return None
    if softmax.is_probabilities(trace.terms[weights.value]):
        return reasons.NOT_OVER_KEYS if softmax.v is None else reasons.SEVERAL_VALUES
    source, *inputs = (trace.sources.unscaled(x)[1].value for x in (values, trace.lhs, trace.rhs))
    if trace.exits and source in inputs:
        return reasons.UNKNOWN_GRADIENT
    # Find the op after which the probabilities are something else.
    pending, seen = [weights.value], {weights.value}
    while pending:
        op = pending.pop().producer
        traced = [x for x in op.operands if x in trace.terms.layouts] if op else []
        if op and any(softmax.is_probabilities(trace.terms[x]) for x in traced):
            return reasons.changed_probabilities(op)
        pending += [x for x in traced if x not in seen]
        seen.update(traced)
    return None
