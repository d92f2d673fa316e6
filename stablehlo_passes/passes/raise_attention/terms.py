"""Turns ops into polynomials."""

import math

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Axes, AxisPool, Labelled, Layout
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Compare, Convert, Dot, Elementwise, Reduce
from stablehlo_passes.ir.types import BOOL, has_zero
from stablehlo_passes.passes.raise_attention import formulas
from stablehlo_passes.passes.raise_attention.factors import UNLESS_EMPTY, Factors, Given
from stablehlo_passes.passes.raise_attention.guards import Fact, Guards
from stablehlo_passes.recognition import products
from stablehlo_passes.recognition.expressions import Expressions
from stablehlo_passes.recognition.polynomials import Polynomial, Symbol
from stablehlo_passes.recognition.sources import SOFTMAX_TYPES, Sources, is_rounding

VALUE_DEPTH = "value depth"

_MAX_REACH = 24
_MAX_MONOMIALS = 12


class Terms:
    """The polynomial of each value that is computed from the scores, and of what meets them.

    A value is traced once its layout is known. A broadcast of a traced value has dimensions whose
    meaning only a later op tells, so it is deferred, and evaluated when that op asks for it.
    """

    def __init__(self, sources: Sources, pool: AxisPool, score_axes: Axes, guards: Guards) -> None:
        self.expressions = Expressions(sources.constants)
        self.products: list[Dot] = []
        """Those whose operands went into a term."""
        self.layouts: dict[Value, Layout] = {}
        self.deferred: set[Value] = set()
        self.has_second_shift = False
        """As in exp(x - (max + log(sum))). A row of huge fills rounds the logarithm away."""
        self._guards = guards
        self._numbers: dict[tuple[Labelled, bool | None], int] = {}
        self._sources = sources
        self._pool = pool
        self._score_axes = score_axes
        self._terms: dict[Labelled, Polynomial] = {}
        self._exponentials: list[tuple[Polynomial, Polynomial]] = []
        self._logarithms: dict[Symbol, Polynomial] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self.layouts or value in self.deferred

    def __getitem__(self, traced: Value) -> Polynomial:
        return self._terms[self.labelled(traced)]

    def labelled(self, traced: Value) -> Labelled:
        return Labelled(traced, self.layouts[traced])

    def trace(self, x: Labelled, term: Polynomial) -> None:
        self.layouts[x.value] = x.layout
        self._terms[x] = term

    def of(self, x: Labelled, reach: int = _MAX_REACH) -> Polynomial:
        if self.layouts.get(x.value, x.layout) != x.layout:
            raise Declined("the scores are combined with a rearrangement of themselves")
        if x not in self._terms:
            self._terms[x] = self._evaluate(x, reach - (x.value not in self.deferred))
        return self._terms[x]

    def of_factor(self, x: Labelled) -> Polynomial:
        """The term of a product's operand."""
        return self.of(x) if x.value in self else formulas.operand(self._sources.unwidened(x))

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

    def exponent_of(self, term: Polynomial) -> Polynomial | None:
        return next((known for known, each in self._exponentials if term.equals(each)), None)

    def _evaluate(self, x: Labelled, reach: int) -> Polynomial:
        op, is_deferred = x.value.producer, x.value in self.deferred
        if not is_deferred:
            number = self._sources.number(x.value)
            if number is not None and math.isfinite(number):
                return Polynomial.number(number)
            if axes.without(x.axes, self._score_axes):
                return self.of_factor(x)
            if x.value.dtype == BOOL:
                return self.given(*self.condition(x))
        # A wall among the deferred ops is the trace's own obstacle.
        if (
            op is not None
            and reach > 0
            and op.is_static
            and (is_deferred or not self._sources.stops_at(op))
        ):
            if axes.moves_data_only(op):
                layout = axes.operand_layout(op, x.layout, split=is_deferred)
                if layout is not None:
                    return self.of(Labelled(op.operand, layout), reach)
            elif isinstance(op, Elementwise):
                return self.elementwise(op, x.layout, reach)
            elif isinstance(op, Dot) and self._may_be_weight_gradient(op, x):
                self.products.append(op)
                lhs, rhs, summed = products.label_operands(op, x.layout, self._pool, VALUE_DEPTH)
                return (self.of_factor(lhs) * self.of_factor(rhs)).sum(summed)
        return opaque(x) if is_deferred else self.given(x)

    def _may_be_weight_gradient(self, op: Dot, x: Labelled) -> bool:
        """As opposed to a dense layer that computes a factor."""
        is_batched = bool(op.dims.lhs_batch) or len(x.axes) == len(self._score_axes)
        return x.value.dtype in SOFTMAX_TYPES and (is_batched or x.value in self.deferred)

    def elementwise(self, op: Op, layout: Layout, reach: int = _MAX_REACH) -> Polynomial:
        inputs = axes.elementwise_operands(op, layout)
        terms = [self.of(x, reach) for x in inputs]
        if not any(x.value in self for x in inputs):
            return self._untraced(op, Labelled(op.result, layout), inputs, terms)
        term = self._apply(op, inputs, terms) if op.result.dtype in SOFTMAX_TYPES else None
        if term is not None and len(term.terms) <= _MAX_MONOMIALS:
            return term
        varying = frozenset(axis for each in terms for axis in each.axes)
        symbol = Symbol(Labelled(op.result, layout), varying)
        if op.short_name == "exponential":
            self._exponentials.append((terms[0], Polynomial.of(symbol)))
        elif op.short_name == "log":
            self._logarithms[symbol] = terms[0]
        return Polynomial.of(symbol)

    def _untraced(
        self, op: Op, result: Labelled, inputs: list[Labelled], terms: list[Polynomial]
    ) -> Polynomial:
        """A product of given tensors, or a part of the gradient. Anything else is one symbol."""
        is_number = result.value.dtype in SOFTMAX_TYPES
        is_zero_or_one = not terms[0].is_zero and terms[0].equals(terms[0] * terms[0])
        if isinstance(op, Convert) and is_zero_or_one and has_zero(result.value.dtype):
            return terms[0]
        term = self._apply(op, inputs, terms) if is_number else None
        if term is None or len(term.terms) > _MAX_MONOMIALS:
            return self.given(result)
        is_useful = term.is_zero or Factors.making_up(term) or formulas.operands_in(term)
        return term if is_useful else self.given(result)

    def _apply(self, op: Op, inputs: list[Labelled], terms: list[Polynomial]) -> Polynomial | None:
        match op.short_name, terms:
            case "add", [a, b]:
                return a + b
            case "subtract", [a, b]:
                return a - b
            case "multiply", [a, b]:
                return a * b
            case "chlo.square", [a]:
                return a * a
            case "negate", [a]:
                return a * -1.0
            case "divide", [a, b]:
                return a * (b.reciprocal() or Polynomial.of(Symbol(("1 /", inputs[1]), b.axes)))
            case "select", [_, a, _] if self._always_holds(inputs[0]):
                return a
            case "select", [_, a, b]:
                return self._selected(inputs[0], a, b)
            case "maximum", [a, b]:
                lowest = [self._sources.number(x.value) == -math.inf for x in inputs]
                return b if lowest[0] else a if lowest[1] else None
            case "abs", [a] if self._is_sum_of_exponentials(a):
                return a
            case "exponential", [a]:
                return self._as_quotient(op.operand, a) or self._as_shifted(a)
            case _, [a] if is_rounding(op):
                return a
        return None

    def _selected(
        self, x: Labelled, on_true: Polynomial, on_false: Polynomial
    ) -> Polynomial | None:
        if x.value in self and (found := self._guards.fact(x.value)):
            fact, holds = found
            if_so, otherwise = (on_true, on_false) if holds else (on_false, on_true)
            if fact is Fact.NEVER:
                return otherwise
            if fact is Fact.ROW_IS_EMPTY and if_so.is_zero:
                return otherwise * Polynomial.of(UNLESS_EMPTY)
        if not on_true.is_zero and not on_false.is_zero:
            return None
        term, when = (on_true, True) if on_false.is_zero else (on_false, False)
        if x.value in self:
            return term * Polynomial.of(Symbol((x, when), frozenset(x.axes), is_indicator=True))
        condition, holds = self.condition(x)
        return term * self.given(condition, holds == when)

    def _is_sum_of_exponentials(self, term: Polynomial) -> bool:
        return any(term.equals(e.sum(e.axes - term.axes)) for _, e in self._exponentials)

    def _always_holds(self, condition: Labelled) -> bool:
        """The gradient of `logsumexp` asks whether the sum is at least zero."""
        op = self._sources.unmoved(condition).value.producer
        if not isinstance(op, Compare) or op.direction != "GE" or op.operand not in self.layouts:
            return False
        is_zero = self._sources.number(op.operands[1]) == 0
        return is_zero and self._is_sum_of_exponentials(self[op.operand])

    def _as_quotient(self, x: Value, exponent: Polynomial) -> Polynomial | None:
        """exp(x - log(y)) is exp(x) / y."""
        for symbol, argument in self._logarithms.items():
            for known, exponential in self._exponentials:
                reciprocal = argument.reciprocal()
                if reciprocal and exponent.equals(known - Polynomial.of(symbol)):
                    self.has_second_shift |= not self._is_one_step_from(x, known)
                    return exponential * reciprocal
        return None

    def _as_shifted(self, exponent: Polynomial) -> Polynomial | None:
        """exp(x + y) is exp(x) * exp(y), which pays if y has fewer axes."""
        for known, exponential in self._exponentials:
            shift = exponent - known
            if shift.axes < known.axes:
                self.has_second_shift = True
                meaning = ("exp", frozenset(shift.terms.items()))
                return exponential * Polynomial.of(Symbol(meaning, shift.axes))
        return None

    def _is_one_step_from(self, x: Value, term: Polynomial) -> bool:
        while (op := x.producer) and (is_rounding(op) or axes.moves_data_only(op)):
            x = op.operand
        operands = op.operands if op else ()
        return any(y in self.layouts and self[y].equals(term) for y in operands)

    def reduction(self, op: Reduce) -> tuple[Labelled, Polynomial]:
        x, term = self.labelled(op.operand), self[op.operand]
        over = axes.flatten(x.layout[dim] for dim in op.dims)
        result = Labelled(op.result, tuple(d for i, d in enumerate(x.layout) if i not in op.dims))
        match op.combiner, self._sources.number(op.init):
            case "add", 0:
                return result, term.sum(over)
            case "maximum", init if init == -math.inf:
                return result, formulas.maximum(term, over) or opaque(result)
        return result, opaque(result)


def opaque(x: Labelled) -> Polynomial:
    return Polynomial.of(Symbol(x, frozenset(x.axes)))
