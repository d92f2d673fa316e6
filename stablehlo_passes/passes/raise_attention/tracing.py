"""Follows everything that is computed from the scores, until each strand ends in a formula.

Nothing here knows how a library spells attention or its gradient. Each op extends a polynomial, and
a value whose polynomial is one of `formulas` is an exit. If any strand ends elsewhere, the scores
would have to be computed after all, and the attention is declined.
"""

import heapq
from typing import Any

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Axes, AxisPool, Labelled
from stablehlo_passes.analysis.polynomials import Polynomial
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Dot, Elementwise, Reduce
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.ir.types import F64
from stablehlo_passes.passes.raise_attention import formulas, products, reasons
from stablehlo_passes.passes.raise_attention.chain import Chain
from stablehlo_passes.passes.raise_attention.exits import Exit, Kind
from stablehlo_passes.passes.raise_attention.formulas import LogitGradient, Softmax
from stablehlo_passes.passes.raise_attention.logits import Path
from stablehlo_passes.passes.raise_attention.sources import Sources
from stablehlo_passes.passes.raise_attention.terms import VALUE_DEPTH, Terms

_DEPTH = "depth"
_MAX_OPS = 400


class Trace:
    def __init__(self, path: Path, sources: Sources, pool: AxisPool) -> None:
        product = path.product
        layout = tuple(pool.get(dim, size) for dim, size in enumerate(product.result.shape))
        self.scores = Labelled(product.result, layout)
        self.lhs, self.rhs, self.depth = products.label_operands(product, layout, pool, _DEPTH)
        self.terms = Terms(sources, pool, self.scores.axes)
        self.chain = Chain(path, self.scores, self.terms, sources)
        self.softmax: Softmax | None = None
        self.value_depth: Axes | None = None
        """The first formula that fits fixes it."""
        self.exits: list[Exit] = []
        self.problems: list[str] = []
        self.resembles_attention = False
        """Whether the exponentials meet values. If not, no problem is worth a remark."""

        self._path, self._sources, self._pool = path, sources, pool
        self._gradients: dict[Value, LogitGradient] = {}
        self._outputs: dict[Value, tuple[Labelled, Polynomial]] = {}
        self._pending: list[Any] = []
        self._seen: set[Op] = set()
        self._run()

    def _run(self) -> None:
        self._record(self.scores, self.chain.logits)
        while self._pending and len(self._seen) <= _MAX_OPS:
            try:
                self._visit(heapq.heappop(self._pending).obj)
            except Declined as problem:
                self.problems.append(str(problem))
        if self._pending:
            self.problems.append(f"over {_MAX_OPS} ops are computed from the scores")

    def _follow(self, value: Value) -> None:
        for user in value.users:
            if user.block != self._path.product.block:
                self.problems.append("a loop or a branch uses the scores or the probabilities")
            elif user not in self._seen:
                self._seen.add(user)
                heapq.heappush(self._pending, in_block_order(user))

    def _visit(self, op: Op) -> None:
        gradients = [x for x in op.operands if x in self._gradients]
        if not gradients:
            self._extend(op)
        elif any(x in self.terms and not self._is_gradient_or_zero(x) for x in op.operands):
            raise Declined(reasons.UNKNOWN_GRADIENT)
        elif not self._extend_gradient(op, gradients[0]):
            for x in gradients:
                self.exits.append(Exit(Kind.D_BIAS, self.terms.labelled(x), *self._gradients[x]))

    def _extend(self, op: Op) -> None:
        if isinstance(op, Dot) and op.is_static and self._traced_operands(op):
            self._extend_product(op)
        elif step := self._evaluate(op):
            self._record(*step)
        elif op.is_static and _can_defer(op):
            self.terms.deferred.add(op.result)
            self._follow(op.result)
        else:
            raise Declined(reasons.other_use(op, self.chain.weights is not None))

    def _traced_operands(self, op: Op) -> list[Labelled]:
        return [self.terms.labelled(x) for x in op.operands if x in self.terms.layouts]

    def _evaluate(self, op: Op) -> tuple[Labelled, Polynomial] | None:
        """The result's layout and term, if a traced operand determines them."""
        if len(op.results) != 1 or not op.is_static:
            return None
        traced = self._traced_operands(op)
        if isinstance(op, Elementwise):
            full = next((x for x in traced if x.value.rank == op.result.rank), None)
            if full is None:
                return self._times_output(op)
            result = Labelled(op.result, full.layout)
            if op in self._path.inputs:
                return result, self.chain.advance(op, full.layout, self.problems)
            return result, self.terms.elementwise(op, full.layout)
        if [x.value for x in traced] != op.operands[:1]:
            return None
        if axes.moves_data_only(op) and not axes.repeats_data(op):
            layout = axes.result_layout(op, traced[0].layout, split=True)
            if layout is None:
                raise Declined("a reshape mixes the axes of the scores")
            return Labelled(op.result, layout), self.terms[op.operand]
        if isinstance(op, Reduce):
            result, term = self.terms.reduction(op)
            self._notice_softmax(self.terms[op.operand], term, traced[0], result)
            return result, term
        return None

    def _times_output(self, op: Op) -> tuple[Labelled, Polynomial] | None:
        """The gradient of a late division by the sum may reuse the quotient, which is an exit."""
        if op.short_name == "multiply":
            for x, y in (op.operands, op.operands[::-1]):
                if x in self._outputs:
                    output, term = self._outputs[x]
                    product = term * self.terms.of(Labelled(y, output.layout))
                    return Labelled(op.result, output.layout), product
        return None

    def _notice_softmax(
        self, summand: Polynomial, total: Polynomial, before: Labelled, after: Labelled
    ) -> None:
        keys, weights = axes.without(before.axes, after.axes), self.chain.weights
        if self.softmax or weights is None or not keys or not total.equals(summand.sum(keys)):
            return
        if summand.equals(weights) or summand.equals(formulas.masked(weights, self.chain.masks)):
            self.softmax = Softmax(weights, summand, keys, self.chain.masks)

    def _extend_product(self, op: Dot) -> None:
        position = 0 if op.lhs in self.terms.layouts else 1
        x = self.terms.labelled(op.operands[position])
        term, weights = self.terms[x.value], self.chain.weights
        if weights is None or not all(map(term.has_factor, weights.symbols)):
            raise Declined(reasons.other_use(op, weights is not None))
        other, result, summed = products.label_from_operand(
            op, position, x.layout, self._pool, VALUE_DEPTH
        )
        if not summed and not axes.without(other.axes, x.axes):  # An einsum that only multiplies.
            self._record(result, term * self.terms.of(other))
            return
        self.resembles_attention |= bool(summed) and not self._mixes_experts(other)
        product = (term * self.terms.of_factor(other)).sum(summed)
        if self._exit_at(result, product):
            return
        if not term.ratio_to(weights):
            raise Declined(reasons.unknown_product(term, self.softmax))
        self._record(result, product)  # The division by the sum may still follow.

    def _mixes_experts(self, values: Labelled) -> bool:
        """There each row has values of its own, though it has no keys of its own."""
        has_own = [set(self.scores.axes) <= set(x.axes) for x in (values, self.lhs, self.rhs)]
        return has_own == [True, False, False]

    def _record(self, x: Labelled, term: Polynomial) -> None:
        if x.value.dtype == F64:
            self.problems.append("the softmax runs in f64, and a fused kernel's in f32")
        has_depth = bool(axes.without(x.axes, self.scores.axes))
        if has_depth and self._exit_at(x, term):
            return
        self.terms.trace(x, term)
        if not has_depth and (gradient := self._as_gradient(term)):
            self._gradients[x.value] = gradient
        self._follow(x.value)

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

    # After the gradient of the logits.

    def _as_gradient(self, term: Polynomial) -> LogitGradient | None:
        if self.softmax is None:
            return None
        value_depth = self._value_depth_of(formulas.operands_in(term))
        if gradient := self.softmax.as_logit_gradient(term, value_depth):
            assert self.softmax.v
            self.value_depth = value_depth
            self.resembles_attention |= not self._mixes_experts(self.softmax.v)
        return gradient

    def _is_gradient_or_zero(self, x: Value) -> bool:
        return x in self._gradients or (x in self.terms.layouts and self.terms[x].is_zero)

    def _extend_gradient(self, op: Op, x: Value) -> bool:
        """False if the op wants the gradient itself, which is then a bias's."""
        gradient = self._gradients[x]
        if isinstance(op, Dot):
            return op.is_static and self._exit_at_input_gradient(op, x, gradient)
        step = self._evaluate(op)
        if step is None:
            return False
        result, term = step
        # A zero is the gradient through a maximum that nobody stopped.
        if term.is_zero or self._as_gradient(term):
            self._record(result, term)
            return True
        summed = axes.without(self.scores.axes, result.axes)
        if summed and term.equals(self.terms[x].sum(summed)):
            self.exits.append(Exit(Kind.D_BIAS, result, *gradient))
            return True
        return False

    def _exit_at_input_gradient(self, op: Dot, x: Value, gradient: LogitGradient) -> bool:
        assert self.softmax
        other, result, summed = products.label_from_operand(
            op, op.operands.index(x), self.terms.layouts[x], self._pool, _DEPTH
        )
        factor, source = self._sources.unscaled(other)
        keys = set(self.softmax.keys)
        for side, opposite in ((self.lhs, self.rhs), (self.rhs, self.lhs)):
            is_k = keys <= set(side.axes)
            # A bias that is another product of q has a gradient of the same form as k's.
            keeps_its_axes = set(summed).isdisjoint(self._sources.unscaled(opposite)[1].axes)
            is_factor = source == self._sources.unscaled(side)[1]
            if is_factor and keeps_its_axes and is_k == (keys <= set(summed)):
                if gradient.masks != tuple(self.chain.masks):
                    raise Declined(reasons.UNKNOWN_GRADIENT)
                kind = Kind.D_Q if is_k else Kind.D_K
                self.exits.append(Exit(kind, result, gradient.coefficient * factor))
                return True
        return False


def _can_defer(op: Op) -> bool:
    return isinstance(op, Elementwise | Dot) or axes.moves_data_only(op)
