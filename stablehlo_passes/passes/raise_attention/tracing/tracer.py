"""Follows everything that is computed from the scores, until each path ends in a known formula.

Nothing here knows how a library spells attention or its gradient. Each op extends a polynomial, and
a value whose polynomial is one of `formulas` is an exit: the fused kernel can give it. If any path
ends elsewhere, the scores would have to be computed after all, and the attention is declined.
"""

import dataclasses

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import AxisPool, Labelled
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Dot, Elementwise, Reduce
from stablehlo_passes.ir.types import F64
from stablehlo_passes.passes.raise_attention import reasons
from stablehlo_passes.passes.raise_attention.paths import Path
from stablehlo_passes.passes.raise_attention.tracing import gradients
from stablehlo_passes.passes.raise_attention.tracing.diagnosis import causes, why_no_output
from stablehlo_passes.passes.raise_attention.tracing.exits import Exit, Kind
from stablehlo_passes.passes.raise_attention.tracing.factors import Factors
from stablehlo_passes.passes.raise_attention.tracing.formulas import (
    Sink,
    Softmax,
    Weighting,
    operands_in,
)
from stablehlo_passes.passes.raise_attention.tracing.safe_softmax import SafeSoftmax
from stablehlo_passes.passes.raise_attention.tracing.terms import VALUE_DEPTH, ScoreTerms
from stablehlo_passes.passes.raise_attention.tracing.trace import ScoreTrace
from stablehlo_passes.recognition import products
from stablehlo_passes.recognition.polynomials import Polynomial
from stablehlo_passes.recognition.sources import Sources
from stablehlo_passes.recognition.terms import Traced
from stablehlo_passes.recognition.trace import Trace


def trace_scores(
    path: Path, sources: Sources, pool: AxisPool, expected: Weighting | None = None
) -> ScoreTrace:
    """`expected` is the weighting that an earlier trace of the same path found."""
    trace = ScoreTrace(path, sources, pool)
    tracer = _Tracer(trace, expected)
    tracer.arrive(trace.scores, trace.chain.logits)
    is_complete = tracer.run()
    trace.met, trace.problems = tracer.met, causes(trace)
    if not is_complete and not trace.problems:
        trace.problems.append(f"over {tracer.max_ops} ops are computed from the scores")
    return trace


class _Tracer(Trace[ScoreTerms]):
    """Visits the ops that depend on the scores, and adds their exits and problems to a trace."""

    max_ops = 400

    def __init__(self, trace: ScoreTrace, expected: Weighting | None) -> None:
        super().__init__(trace.terms, trace.path.product.block)
        self._trace, self._expected = trace, expected
        self._gradients: dict[Value, Exit] = {}
        """The gradients of the logits and of the sink. One becomes an exit only if an op uses it
        for something other than the gradient of q or k, as for that of a bias."""
        self._backward: set[Value] = set()
        """The values that are computed from the cotangent."""
        self._outputs: dict[Value, tuple[Labelled, Polynomial]] = {}

    def visit(self, op: Op) -> None:
        is_backward = not self._backward.isdisjoint(op.operands)
        self._backward.update(op.results if is_backward else ())
        try:
            self._visit(op)
        except Declined as problem:
            is_backward = is_backward or not self._backward.isdisjoint(op.results)
            self._trace.problems += [reasons.UNKNOWN_GRADIENT] if is_backward else problem.reasons

    def leaves_block(self, value: Value) -> None:
        self._trace.problems.append("a loop or a branch uses the scores or the probabilities")

    def _visit(self, op: Op) -> None:
        taken = [x for x in op.operands if x in self._gradients]
        # A wall may take a finished gradient, as the unreduced sum of a bias's gradient does. The
        # trace ends there, and the wall will read the kernel's result.
        may_extend = taken and (isinstance(op, Dot) or not self._trace.sources.stops_at(op))
        if may_extend and self._extend_gradient(op, taken[0]):
            return
        if taken and all(self._is_gradient_or_zero(x) for x in op.operands if x in self.terms):
            self._trace.exits += [self._gradients[x] for x in taken]
        else:
            self._extend(op)
            self._trace.replaced.append(op)

    def _extend(self, op: Op) -> None:
        if isinstance(op, Dot) and op.is_static and self._traced_operands(op):
            self._extend_product(op)
        elif step := self._evaluate(op):
            self.arrive(*step)
        elif op.is_static and _can_defer(op):
            self.terms.deferred.add(op.result)
            self.follow(op.result)
        else:
            raise Declined(reasons.other_use(op, self._trace.chain.weights is not None))

    def _traced_operands(self, op: Op) -> list[Labelled]:
        return [self.terms.labelled(x) for x in op.operands if x in self.terms.layouts]

    def _evaluate(self, op: Op) -> Traced | None:
        """The result's layout and term, if a traced operand determines them."""
        if len(op.results) != 1 or not op.is_static or axes.repeats_data(op):
            return None
        if isinstance(op, Elementwise):
            if (layout := self.terms.elementwise_layout(op)) is None:
                return self._times_output(op)
            if op in self._trace.path.inputs:
                term = self._trace.chain.advance(op, layout, self._trace.problems)
                return Traced(Labelled(op.result, layout), term)
        elif [x.value for x in self._traced_operands(op)] != op.operands[:1]:
            return None
        traced = self.terms.evaluate(op)
        if axes.moves_data_only(op):
            if traced is None:
                raise Declined("a reshape mixes the axes of the scores")
        elif traced and isinstance(op, Reduce):
            before = self.terms.labelled(op.operand)
            self._notice_softmax(self.terms[op.operand], traced.term, before, traced.tensor)
        return traced

    def _times_output(self, op: Op) -> Traced | None:
        """The gradient of a late division by the sum may reuse the quotient, which is an exit."""
        if op.short_name == "multiply":
            for x, y in (op.operands, op.operands[::-1]):
                if x in self._outputs:
                    output, term = self._outputs[x]
                    product = term * self.terms.of(Labelled(y, output.layout))
                    return Traced(Labelled(op.result, output.layout), product)
        return None

    def _notice_softmax(
        self, summand: Polynomial, total: Polynomial, before: Labelled, after: Labelled
    ) -> None:
        trace = self._trace
        keys, weights = axes.without(before.axes, after.axes), trace.chain.weights
        if trace.softmax or weights is None or not keys or not total.equals(summand.sum(keys)):
            return
        masks = trace.chain.mask_factors
        if summand.equals(weights) or summand.equals(weights * masks.term):
            trace.softmax = Softmax(weights, summand, keys, masks, self._expected)
            trace.rules.rule("select")(SafeSoftmax(self.terms, trace.chain, trace.softmax).select)

    def _notice_sink(self, term: Polynomial) -> None:
        """A term that is the softmax's sum plus exp(sink - shift) shows an attention sink."""
        softmax, shift = self._trace.softmax, self._trace.chain.shift
        if softmax is None or softmax.sink or softmax.weighting or shift is None:
            return
        weight = term - softmax.total
        exponent = self.terms.exponentials.exponent_of(weight)
        if exponent and weight.axes.isdisjoint(softmax.keys):
            logit = exponent - shift
            if parts := (0.0, Factors()) if logit.is_zero else Factors.making_up(logit):
                softmax.add_sink(Sink(*parts, weight))

    def _extend_product(self, op: Dot) -> None:
        trace, position = self._trace, 0 if op.lhs in self.terms.layouts else 1
        x = self.terms.labelled(op.operands[position])
        term, weights = self.terms[x.value], trace.chain.weights
        if weights is None:
            raise Declined(reasons.other_use(op, after_softmax=False))
        other, result, summed = products.label_others(
            op, position, x.layout, trace.pool, VALUE_DEPTH
        )
        if not all(map(term.has_factor, weights.symbols)):
            raise Declined(why_no_output(trace, x, other) or reasons.other_use(op, True))
        self.terms.products.append(op)
        # A product that brings in no new axis is not the one with v: it is an einsum for an
        # elementwise product, or for the sum in a factor's gradient.
        if not axes.without(other.axes, x.axes) and (not summed or len(other.axes) == len(x.axes)):
            self.arrive(result, (term * self.terms.of(other)).sum(summed))
            return
        trace.resembles_attention |= bool(summed) and not trace.is_router(other)
        product = (term * self.terms.of_factor(other)).sum(summed)
        if self._exit_at(result, product):
            return
        if not term.ratio_to(weights * Factors.inside(term).term):
            raise Declined(why_no_output(trace, x, other) or reasons.NOT_A_SOFTMAX)
        self.arrive(result, product)  # The division by the sum may still follow.

    def arrive(self, x: Labelled, term: Polynomial) -> None:
        """Note an exit, or else record the value and go on."""
        trace, weights = self._trace, self._trace.chain.weights
        if x.value.dtype == F64 and weights and weights.symbols <= term.symbols:
            trace.problems.append(reasons.IN_F64)
        self._notice_sink(term)
        term = trace.softmax.normal_form(term) if trace.softmax else term
        has_depth = bool(axes.without(x.axes, trace.scores.axes))
        if self._exit_at(x, term) if has_depth else self._add(gradients.of_factor(trace, x, term)):
            return
        self.record(x, term)
        if len(operands_in(term)) > 1:
            self._backward.add(x.value)
        if not has_depth and (gradient := gradients.of_logits_or_sink(trace, x, term)):
            self._gradients[x.value] = gradient

    def _add(self, exit: Exit | None) -> bool:
        """Gives whether there was an exit to add."""
        self._trace.exits += [exit] if exit else []
        return exit is not None

    def _exit_at(self, x: Labelled, term: Polynomial) -> bool:
        """Whether the value is the output, or the gradient of v."""
        trace, softmax = self._trace, self._trace.softmax
        if softmax is None:
            return False
        summed = axes.without(trace.scores.axes, x.axes)
        if set(summed) == set(softmax.keys):
            kind, ratio = Kind.OUT, softmax.as_output(term)
        else:
            kind, ratio = Kind.D_V, softmax.as_value_gradient(term, summed)
        if ratio:
            trace.exits.append(Exit(kind, x, ratio))
            trace.value_depth = trace.value_depth_of([x])
            if kind is Kind.OUT:
                self._outputs[x.value] = x, term
        return bool(ratio)

    def _is_gradient_or_zero(self, x: Value) -> bool:
        return x in self._gradients or (x in self.terms.layouts and self.terms[x].is_zero)

    def _extend_gradient(self, op: Op, x: Value) -> bool:
        """False if the op turns the gradient `x` into something that the kernel can't give."""
        trace, gradient = self._trace, self._gradients[x]
        if isinstance(op, Dot):
            is_of_logits = gradient.kind is Kind.D_BIAS and op.is_static
            return is_of_logits and self._add(gradients.of_q_or_k(trace, op, gradient))
        step = self._evaluate(op)
        if step is None or trace.softmax is None:
            return False
        result, term = step.tensor, trace.softmax.normal_form(step.term)
        # Without `stop_gradient`, the softmax's maximum is differentiated too, which cancels to 0.
        is_gradient = term.is_zero or gradients.of_logits_or_sink(trace, result, term)
        if is_gradient or gradients.is_rescaled(trace, term, x):
            self.arrive(result, term)
            return True
        summed = axes.without(trace.scores.axes, result.axes)
        may_be_summed = gradient.kind is not Kind.D_SINK and bool(summed)
        is_sum = may_be_summed and step.term.equals(self.terms[x].sum(summed))
        return is_sum and self._add(dataclasses.replace(gradient, tensor=result))


def _can_defer(op: Op) -> bool:
    return isinstance(op, Elementwise | Dot) or axes.moves_data_only(op)
