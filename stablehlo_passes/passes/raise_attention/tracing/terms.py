"""The terms of the values that are computed from the scores, and of the tensors that meet them."""

import math

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Axes, AxisPool, Labelled, Layout
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Convert, Dot, Elementwise
from stablehlo_passes.ir.types import BOOL, has_zero
from stablehlo_passes.passes.raise_attention.tracing import formulas
from stablehlo_passes.passes.raise_attention.tracing.exponentials import Exponentials
from stablehlo_passes.passes.raise_attention.tracing.factors import Factors, Given
from stablehlo_passes.recognition import products
from stablehlo_passes.recognition.expressions import Expressions
from stablehlo_passes.recognition.polynomials import Polynomial, Symbol
from stablehlo_passes.recognition.sources import TRACED_FLOATS, Sources
from stablehlo_passes.recognition.terms import Rules, Terms, symbol_for

VALUE_DEPTH = "value depth"

_MAX_REACH = 24


class ScoreTerms(Terms):
    """An op that no rule knows gets a symbol of its own, which may still cancel or be masked.

    A value is traced once its layout is known. A broadcast of a traced value has dimensions whose
    meaning only a later op tells, so it is deferred, and evaluated when that op asks for it.
    """

    max_monomials = 12
    splits_axes = True

    def __init__(self, rules: Rules, sources: Sources, pool: AxisPool, score_axes: Axes) -> None:
        super().__init__(rules, sources.constants)
        self.sources = sources
        self.expressions = Expressions(sources.constants)
        self.exponentials = Exponentials()
        self.products: list[Dot] = []
        """The matmuls whose operands went into a term."""
        self.deferred: set[Value] = set()
        self.has_second_shift = False
        """Whether the logits are shifted again, as in exp(x - (max + log(sum))).

        In a row that a mask fills with huge numbers, that rounds the logarithm away.
        """
        self._numbers: dict[tuple[Labelled, bool | None], int] = {}
        self._pool = pool
        self._score_axes = score_axes

    def __contains__(self, value: Value) -> bool:
        return value in self.layouts or value in self.deferred

    def of(self, x: Labelled, reach: int = _MAX_REACH) -> Polynomial:
        """The term of any operand. One that is not traced is followed back for `reach` ops."""
        if self.layouts.get(x.value, x.layout) != x.layout:
            raise Declined("the scores are combined with a rearrangement of themselves")
        if x not in self._terms:
            self._terms[x] = self._followed_back(x, reach - (x.value not in self.deferred))
        return self._terms[x]

    def of_factor(self, x: Labelled) -> Polynomial:
        """The term of a product's operand."""
        return self.of(x) if x.value in self else formulas.operand(self.sources.unwidened(x))

    def condition(self, x: Labelled) -> tuple[Labelled, bool]:
        """A boolean tensor, and the value that it has where `x` is true."""
        x, holds = self.expressions.node(x), True
        while (op := x.value.producer) and op.short_name == "not" and not op.wall:
            x, holds = self.expressions.node(Labelled(op.operand, x.layout)), not holds
        return x, holds

    def varying(self, x: Labelled) -> Axes:
        return self.expressions.varying(self.expressions.node(x))

    def given(self, x: Labelled, keeps: bool | None = None) -> Polynomial:
        """The symbol of a tensor that is not computed from the scores."""
        x = self.expressions.node(x)
        meaning = Given(x, keeps, self._numbers.setdefault((x, keeps), len(self._numbers)))
        return Polynomial.of(Symbol(meaning, frozenset(self.varying(x)), keeps is not None))

    def reciprocal(self, x: Labelled, term: Polynomial) -> Polynomial:
        return term.reciprocal() or Polynomial.of(Symbol(("1 /", x), term.axes))

    def unknown(self, result: Labelled) -> Polynomial:
        return symbol_for(result)

    def elementwise_layout(self, op: Op) -> Layout | None:
        traced = (x for x in op.operands if x in self.layouts and x.rank == op.result.rank)
        return next((self.layouts[x] for x in traced), None)

    def _followed_back(self, x: Labelled, reach: int) -> Polynomial:
        op, is_deferred = x.value.producer, x.value in self.deferred
        if not is_deferred:
            number = self.constants.number(x.value)
            if number is not None and math.isfinite(number):
                return Polynomial.number(number)
            if axes.without(x.axes, self._score_axes):
                return self.of_factor(x)
            if x.value.dtype == BOOL:
                return self.given(*self.condition(x))
        # A deferred op is computed from the scores. If it is a wall, the trace reports that.
        if (
            op is not None
            and reach > 0
            and op.is_static
            and (is_deferred or not self.sources.stops_at(op))
        ):
            if axes.moves_data_only(op):
                layout = axes.operand_layout(op, x.layout, split=is_deferred)
                if layout is not None:
                    return self.of(Labelled(op.operand, layout), reach)
            elif isinstance(op, Elementwise):
                return self.elementwise(op, x.layout, reach)
            elif isinstance(op, Dot) and self._may_be_weight_gradient(op, x):
                self.products.append(op)
                lhs, rhs, summed = products.label_others(
                    op, products.RESULT, x.layout, self._pool, VALUE_DEPTH
                )
                return (self.of_factor(lhs) * self.of_factor(rhs)).sum(summed)
        return symbol_for(x) if is_deferred else self.given(x)

    def _may_be_weight_gradient(self, op: Dot, x: Labelled) -> bool:
        """Whether the matmul may be `d_out·vᵀ`, and not a dense layer that computes a factor."""
        is_batched = bool(op.dims.lhs_batch) or len(x.axes) == len(self._score_axes)
        return x.value.dtype in TRACED_FLOATS and (is_batched or x.value in self.deferred)

    def elementwise(self, op: Op, layout: Layout, reach: int = _MAX_REACH) -> Polynomial:
        inputs = axes.elementwise_operands(op, layout)
        terms = [self.of(x, reach) for x in inputs]
        if not any(x.value in self for x in inputs):
            return self._untraced(op, Labelled(op.result, layout), inputs, terms)
        if op.result.dtype in TRACED_FLOATS and (term := self.apply(op, inputs, terms)):
            return term
        varying = frozenset(axis for each in terms for axis in each.axes)
        symbol = Symbol(Labelled(op.result, layout), varying)
        self.exponentials.note(op.short_name, terms[0], symbol)
        return Polynomial.of(symbol)

    def _untraced(
        self, op: Op, result: Labelled, inputs: list[Labelled], terms: list[Polynomial]
    ) -> Polynomial:
        """A product of given tensors, or a part of the gradient. Anything else is one symbol."""
        is_number = result.value.dtype in TRACED_FLOATS
        is_zero_or_one = not terms[0].is_zero and terms[0].equals(terms[0] * terms[0])
        if isinstance(op, Convert) and is_zero_or_one and has_zero(result.value.dtype):
            return terms[0]
        term = self.apply(op, inputs, terms) if is_number else None
        if term is None:
            return self.given(result)
        is_useful = term.is_zero or Factors.making_up(term) or formulas.operands_in(term)
        return term if is_useful else self.given(result)
