"""Follows everything that is computed from the scores, until each path ends in a known formula.

Nothing here knows how a library spells attention or its gradient. Each op extends a polynomial, and
a value whose polynomial is one of `formulas` is an exit: the fused kernel can give it. If any path
ends elsewhere, the scores would have to be computed after all, and the attention is declined.
"""

import dataclasses

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Axes, AxisPool, Labelled
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value, walls
from stablehlo_passes.ir.ops import Dot, Elementwise, Reduce
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.ir.types import F64, holds
from stablehlo_passes.passes.raise_attention import formulas, reasons
from stablehlo_passes.passes.raise_attention.chain import Chain
from stablehlo_passes.passes.raise_attention.exits import Exit, Kind
from stablehlo_passes.passes.raise_attention.factors import Factors
from stablehlo_passes.passes.raise_attention.formulas import Sink, Softmax, Weighting, operands_in
from stablehlo_passes.passes.raise_attention.logits import Multiply, Path, Round
from stablehlo_passes.passes.raise_attention.rules import RULES
from stablehlo_passes.passes.raise_attention.safe_softmax import SafeSoftmax, Subject
from stablehlo_passes.passes.raise_attention.terms import VALUE_DEPTH, ScoreTerms, opaque
from stablehlo_passes.recognition import products
from stablehlo_passes.recognition.polynomials import Polynomial
from stablehlo_passes.recognition.sources import Sources
from stablehlo_passes.recognition.terms import Traced
from stablehlo_passes.recognition.trace import Trace

_DEPTH = "depth"


class ScoreTrace(Trace[ScoreTerms]):
    """Runs when it is made, and collects the exits and the problems."""

    max_ops = 400

    def __init__(
        self, path: Path, sources: Sources, pool: AxisPool, expected: Weighting | None = None
    ) -> None:
        product = path.product
        layout = tuple(pool.get(dim, size) for dim, size in enumerate(product.result.shape))
        self.scores = Labelled(product.result, layout)
        self.lhs, self.rhs, self.depth = products.label_operands(product, layout, pool, _DEPTH)
        safety = SafeSoftmax(sources, self._subject_of, self._reduces_keys)
        super().__init__(ScoreTerms(RULES, sources, pool, self.scores.axes, safety), product.block)
        self.terms.products.append(product)
        self.chain = Chain(path, self.scores, self.terms, sources)
        self.softmax: Softmax | None = None
        self.value_depth: Axes | None = None
        """The first formula that fits fixes it."""
        self.exits: list[Exit] = []
        self.problems: list[str] = []
        self._replaced: list[Op] = [product]
        self.resembles_attention = False
        """Whether the exponentials meet values. If not, no problem is worth a remark."""

        self._path, self._sources, self._pool = path, sources, pool
        self._gradients: dict[Value, Exit] = {}
        """Those of the logits and of the sink. Each is an exit if an op wants it for itself."""
        self._backward: set[Value] = set()
        """The values that are computed from the cotangent."""
        self._outputs: dict[Value, tuple[Labelled, Polynomial]] = {}
        self._expected = expected
        self._arrive(self.scores, self.chain.logits)
        self._conclude(is_complete=self.run())

    def visit(self, op: Op) -> None:
        is_backward = not self._backward.isdisjoint(op.operands)
        self._backward.update(op.results if is_backward else ())
        try:
            self._visit(op)
        except Declined as problem:
            is_backward = is_backward or not self._backward.isdisjoint(op.results)
            self.problems.append(reasons.UNKNOWN_GRADIENT if is_backward else str(problem))

    def leaves_block(self, value: Value) -> None:
        self.problems.append("a loop or a branch uses the scores or the probabilities")

    def _conclude(self, is_complete: bool) -> None:
        # Where the forward pass has a problem, its gradient is not recognized either. Report only
        # the cause.
        causes = [problem for problem in self.problems if problem != reasons.UNKNOWN_GRADIENT]
        if self.problems and not causes and self.chain.is_multiplied_late:
            causes = [reasons.LATE_FACTOR_GRADIENT]
        self.problems = causes or self.problems
        if not is_complete and not self.problems:
            self.problems.append(f"over {self.max_ops} ops are computed from the scores")

    @property
    def walls(self) -> list[str]:
        """Those among the ops that a kernel would stand in for."""
        return walls.reasons([*self._replaced, *self.terms.products])

    @property
    def nearby_walls(self) -> list[str]:
        """Those that may hide a number, or that a tensor is the same as another."""
        nearby = list(self._sources.walls)
        for op in sorted(self.met, key=in_block_order):
            nearby += [op] if op.is_marker else []
            for x in op.operands:
                while (source := x.producer) and x not in self.terms:
                    nearby.append(source)
                    if not (
                        source.is_marker or (source.is_static and axes.moves_data_only(source))
                    ):
                        break
                    x = source.operand
        return walls.reasons(nearby)

    def _visit(self, op: Op) -> None:
        gradients = [x for x in op.operands if x in self._gradients]
        # A wall may take a finished gradient, as the unreduced sum of a bias's gradient does. The
        # trace ends there, and the wall will read the kernel's result.
        may_extend = gradients and (isinstance(op, Dot) or not self._sources.stops_at(op))
        if may_extend and self._extend_gradient(op, gradients[0]):
            return
        if gradients and all(self._is_gradient_or_zero(x) for x in op.operands if x in self.terms):
            self.exits += [self._gradients[x] for x in gradients]
        else:
            self._extend(op)
            self._replaced.append(op)

    def _extend(self, op: Op) -> None:
        if isinstance(op, Dot) and op.is_static and self._traced_operands(op):
            self._extend_product(op)
        elif step := self._evaluate(op):
            self._arrive(*step)
        elif op.is_static and _can_defer(op):
            self.terms.deferred.add(op.result)
            self.follow(op.result)
        else:
            raise Declined(reasons.other_use(op, self.chain.weights is not None))

    def _traced_operands(self, op: Op) -> list[Labelled]:
        return [self.terms.labelled(x) for x in op.operands if x in self.terms.layouts]

    def _evaluate(self, op: Op) -> Traced | None:
        """The result's layout and term, if a traced operand determines them."""
        if len(op.results) != 1 or not op.is_static or axes.repeats_data(op):
            return None
        if isinstance(op, Elementwise):
            if (layout := self.terms.elementwise_layout(op)) is None:
                return self._times_output(op)
            if op in self._path.inputs:
                term = self.chain.advance(op, layout, self.problems)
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
        keys, weights = axes.without(before.axes, after.axes), self.chain.weights
        if self.softmax or weights is None or not keys or not total.equals(summand.sum(keys)):
            return
        masks = self.chain.mask_factors
        if summand.equals(weights) or summand.equals(weights * masks.term):
            self.softmax = Softmax(weights, summand, keys, masks, self._expected)

    def _notice_sink(self, term: Polynomial) -> None:
        """In the softmax's sum plus exp(sink - shift)."""
        softmax, shift = self.softmax, self.chain.shift
        if softmax is None or softmax.sink or softmax.weighting or shift is None:
            return
        weight = term - softmax.total
        exponent = self.terms.exponentials.exponent_of(weight)
        if exponent and weight.axes.isdisjoint(softmax.keys):
            logit = exponent - shift
            if parts := (0.0, Factors()) if logit.is_zero else Factors.making_up(logit):
                softmax.add_sink(Sink(*parts, weight))

    def _extend_product(self, op: Dot) -> None:
        position = 0 if op.lhs in self.terms.layouts else 1
        x = self.terms.labelled(op.operands[position])
        term, weights = self.terms[x.value], self.chain.weights
        if weights is None:
            raise Declined(reasons.other_use(op, after_softmax=False))
        other, result, summed = products.label_from_operand(
            op, position, x.layout, self._pool, VALUE_DEPTH
        )
        if not all(map(term.has_factor, weights.symbols)):
            raise Declined(self._why_no_output(x, other) or reasons.other_use(op, True))
        self.terms.products.append(op)
        # A product that brings in no new axis is not the one with v: it is an einsum for an
        # elementwise product, or for the sum in a factor's gradient.
        if not axes.without(other.axes, x.axes) and (not summed or len(other.axes) == len(x.axes)):
            self._arrive(result, (term * self.terms.of(other)).sum(summed))
            return
        self.resembles_attention |= bool(summed) and not self._mixes_experts(other)
        product = (term * self.terms.of_factor(other)).sum(summed)
        if self._exit_at(result, product):
            return
        if not term.ratio_to(weights * Factors.inside(term).term):
            raise Declined(self._why_no_output(x, other) or reasons.NOT_A_SOFTMAX)
        self._arrive(result, product)  # The division by the sum may still follow.

    def _mixes_experts(self, values: Labelled) -> bool:
        """There each row has values of its own, though it has no keys of its own."""
        has_own = [set(self.scores.axes) <= set(x.axes) for x in (values, self.lhs, self.rhs)]
        return has_own == [True, False, False]

    def _arrive(self, x: Labelled, term: Polynomial) -> None:
        """Note an exit, or else record the value and go on."""
        weights = self.chain.weights
        if x.value.dtype == F64 and weights and weights.symbols <= term.symbols:
            self.problems.append(reasons.IN_F64)
        self._notice_sink(term)
        term = self.softmax.normal_form(term) if self.softmax else term
        has_depth = bool(axes.without(x.axes, self.scores.axes))
        if self._exit_at(x, term) if has_depth else self._exit_at_factor_gradient(x, term):
            return
        self.record(x, term)
        if len(operands_in(term)) > 1:
            self._backward.add(x.value)
        if not has_depth and (gradient := self._as_gradient(x, term)):
            self._gradients[x.value] = gradient

    def _exit_at(self, x: Labelled, term: Polynomial) -> bool:
        if self.softmax is None:
            return False
        summed = axes.without(self.scores.axes, x.axes)
        if set(summed) == set(self.softmax.keys):
            kind, ratio = Kind.OUT, self.softmax.as_output(term)
        else:
            kind, ratio = Kind.D_V, self.softmax.as_value_gradient(term, summed)
        if ratio:
            self.exits.append(Exit(kind, x, ratio))
            self.value_depth = self._value_depth_of([x])
            if kind is Kind.OUT:
                self._outputs[x.value] = x, term
        return bool(ratio)

    def _value_depth_of(self, tensors: list[Labelled]) -> Axes:
        if self.value_depth is not None:
            return self.value_depth
        found = axes.without(axes.union(*(x.axes for x in tensors)), self.scores.axes)
        return tuple(axis for axis in self._pool.axes if axis in found)

    # What `SafeSoftmax` asks.

    def _subject_of(self, x: Value) -> Subject | None:
        if self.softmax is None or x not in self.terms.layouts:
            return None
        term, logits = self.terms[x], self.chain.logits
        if self.softmax.is_plain_probabilities(term):
            return Subject.PROBABILITIES
        dtype = [step.dtype for step in self.chain.steps if isinstance(step, Round)][-1]
        peak = formulas.maximum(logits, self.softmax.keys)
        for subject, formula in ((Subject.LOGITS, logits), (Subject.ROW_MAXIMUM, peak)):
            if formula and term.equals(formula) and holds(x.dtype, dtype):
                return subject
        return None

    def _reduces_keys(self, op: Reduce) -> bool:
        layout = self.terms.layouts.get(op.operand)
        if self.softmax is None or layout is None:
            return False
        return set(axes.flatten(layout[dim] for dim in op.dims)) == set(self.softmax.keys)

    # Why a second product is not attention's.

    def _why_no_output(self, weights: Labelled, values: Labelled) -> str | None:
        softmax = self.softmax
        if softmax is None:
            return None
        if softmax.is_probabilities(self.terms[weights.value]):
            return reasons.NOT_OVER_KEYS if softmax.v is None else reasons.SEVERAL_VALUES
        source, *inputs = (self._sources.unscaled(x)[1].value for x in (values, self.lhs, self.rhs))
        if self.exits and source in inputs:
            return reasons.UNKNOWN_GRADIENT
        # Find the op after which the probabilities are something else.
        pending, seen = [weights.value], {weights.value}
        while pending:
            op = pending.pop().producer
            traced = [x for x in op.operands if x in self.terms.layouts] if op else []
            if op and any(softmax.is_probabilities(self.terms[x]) for x in traced):
                return reasons.changed_probabilities(op)
            pending += [x for x in traced if x not in seen]
            seen.update(traced)
        return None

    # The gradients of the logits, the sink and the factors.

    def _as_gradient(self, x: Labelled, term: Polynomial) -> Exit | None:
        softmax, of_fills = self.softmax, self.chain.suffixes_from_fills
        suffixes = self.chain.suffixes + of_fills
        if softmax is None or len(operands := operands_in(term)) < 2:
            return None
        value_depth = self._value_depth_of(operands)
        if found := softmax.as_logit_gradient(
            term, value_depth, [*map(self.chain.slope, suffixes)]
        ):
            assert softmax.v
            self.value_depth = value_depth
            self.resembles_attention |= not self._mixes_experts(softmax.v)
            ratio, passed = found[0], suffixes[found[1]]
            return Exit(Kind.D_FILL if passed in of_fills else Kind.D_BIAS, x, ratio, passed=passed)
        summed = axes.without(self.scores.axes, x.axes + softmax.keys)
        is_per_row = not axes.common(x.axes, softmax.keys)
        of_sink = softmax.as_sink_gradient(term, value_depth, summed) if is_per_row else None
        return Exit(Kind.D_SINK, x, of_sink) if of_sink else None

    def _is_gradient_or_zero(self, x: Value) -> bool:
        return x in self._gradients or (x in self.terms.layouts and self.terms[x].is_zero)

    def _extend_gradient(self, op: Op, x: Value) -> bool:
        """False if the op makes of it something other than a gradient that the kernel has."""
        gradient = self._gradients[x]
        if isinstance(op, Dot):
            is_of_logits = gradient.kind is Kind.D_BIAS and op.is_static
            return is_of_logits and self._exit_at_input_gradient(op, gradient)
        step = self._evaluate(op)
        if step is None or self.softmax is None:
            return False
        result, term = step.tensor, self.softmax.normal_form(step.term)
        # Without `stop_gradient`, the softmax's maximum is differentiated too. That part cancels to
        # zero.
        if term.is_zero or self._as_gradient(result, term) or self._is_rescaled(term, x):
            self._arrive(result, term)
            return True
        summed = axes.without(self.scores.axes, result.axes)
        if (
            gradient.kind is not Kind.D_SINK
            and summed
            and step.term.equals(self.terms[x].sum(summed))
        ):
            self.exits.append(dataclasses.replace(gradient, tensor=result))
            return True
        return False

    def _is_rescaled(self, term: Polynomial, x: Value) -> bool:
        """Whether it is `x` times powers of the scores' factors, as for a divisor's gradient."""
        factors = Factors.inside(term) / Factors.inside(self.terms[x])
        are_own = factors.term.symbols <= self.chain.factors.term.symbols
        return bool(factors and are_own and term.ratio_to(self.terms[x] * factors.term))

    def _exit_at_input_gradient(self, op: Dot, gradient: Exit) -> bool:
        assert self.softmax
        x = gradient.tensor
        if any(y in self.terms for y in op.operands if y is not x.value):
            return False
        other, result, summed = products.label_from_operand(
            op, op.operands.index(x.value), x.layout, self._pool, _DEPTH
        )
        factor, source = self._sources.unscaled(other)
        keys = set(self.softmax.keys)
        for operand, opposite in ((self.lhs, self.rhs), (self.rhs, self.lhs)):
            is_k = keys <= set(operand.axes)
            # In q·kᵀ + q·rᵀ, with relative positions r, the gradient of r looks like that of k. But
            # it sums over axes that k has, such as the batch.
            keeps_its_axes = set(summed).isdisjoint(self._sources.unscaled(opposite)[1].axes)
            is_factor = source == self._sources.unscaled(operand)[1]
            if is_factor and keeps_its_axes and is_k == (keys <= set(summed)):
                if len(gradient.passed) != len(self.chain.suffixes[0]):
                    raise Declined(reasons.UNKNOWN_GRADIENT)
                self.terms.products.append(op)
                kind = Kind.D_Q if is_k else Kind.D_K
                self.exits.append(Exit(kind, result, gradient.coefficient * factor))
                return True
        return False

    def _exit_at_factor_gradient(self, x: Labelled, term: Polynomial) -> bool:
        softmax, summed = self.softmax, axes.without(self.scores.axes, x.axes)
        if softmax is None or not summed or len(operands := operands_in(term)) < 2:
            return False
        if found := softmax.as_factor_gradient(term, self._value_depth_of(operands), summed):
            self.exits.append(Exit(Kind.D_WEIGHT_FACTOR, x, *found))
            return True
        if softmax.d_logits is None or not self.chain.factors:
            return False
        others = (step for step in self.chain.suffixes[0] if not isinstance(step, Multiply))
        base = softmax.d_logits * self.chain.slope(others) * opaque(self.scores)
        factors = Factors.inside(term) / Factors.inside(base)
        ratio = None if factors.indicators else term.ratio_to((base * factors.term).sum(summed))
        if ratio:
            self.exits.append(Exit(Kind.D_SCORE_FACTOR, x, ratio, factors))
        return bool(ratio)


def _can_defer(op: Op) -> bool:
    return isinstance(op, Elementwise | Dot) or axes.moves_data_only(op)
