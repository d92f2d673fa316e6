"""Gives a formula to each value that is computed from a few seeds by smooth arithmetic."""

import heapq
import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Layout
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Broadcast, Compare, Elementwise, Reduce, Reshape
from stablehlo_passes.ir.types import BF16, BOOL, F16, F32, F64
from stablehlo_passes.passes.raise_batch_norm.anchors import Anchor, widens
from stablehlo_passes.passes.raise_batch_norm.formulas import Formula, Formulas
from stablehlo_passes.recognition.polynomials import Polynomial

_MAX_TERMS = 24
_MAX_VALUES = 512
_TYPES = (BOOL, BF16, F16, F32, F64)
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_STDDEV_POWERS = {"sqrt": 1, "rsqrt": -1}


class Traced(NamedTuple):
    formula: Formula
    layout: Layout
    """A dimension along which the value is only repeated has no axis."""


class Tracer:
    """In a formula, a symbol whose meaning is a `Value` stands for that value."""

    def __init__(
        self,
        anchor: Anchor,
        formulas: Formulas,
        constants: ConstantValues,
        positions: Mapping[Op, int],
    ) -> None:
        self._anchor = anchor
        self._formulas = formulas
        self._constants = constants
        self._positions = positions
        self._counts = sorted(formulas.counts(), reverse=True)

    def trace(
        self, seeds: Mapping[Value, Traced], follows: Callable[[Op, Mapping[Value, Traced]], bool]
    ) -> dict[Value, Traced]:
        """The seeds, and then in order the results of the ops that are understood and followed."""
        known, block = dict(seeds), self._anchor.root.block
        queue: list[tuple[int, Op]] = []
        queued = {seed.producer for seed in seeds}

        def enqueue_users(value: Value) -> None:
            for op in value.users:
                if op not in queued and op in self._positions and op.block == block:
                    queued.add(op)
                    heapq.heappush(queue, (self._positions[op], op))

        for seed in seeds:
            enqueue_users(seed)
        while queue and len(known) < _MAX_VALUES:
            _, op = heapq.heappop(queue)
            if len(op.results) != 1 or not op.is_static or op.result.dtype not in _TYPES:
                continue
            traced = self._evaluate(op, known) if follows(op, known) else None
            if traced and len(traced.formula.varying.terms) <= _MAX_TERMS:
                known[op.result] = traced
                enqueue_users(op.result)
        return known

    def _evaluate(self, op: Op, known: Mapping[Value, Traced]) -> Traced | None:
        if op.result.dtype == BOOL and not isinstance(op, Compare | Broadcast | Reshape):
            return None
        if isinstance(op, Elementwise):
            return self._elementwise(op, known)
        if op.operand not in known:
            return None
        formula, layout = known[op.operand]
        if op.is_marker:
            return known[op.operand]  # So that the match can be declined, and the wall be named.
        if isinstance(op, Reduce):
            if op.combiner != "add" or self._constants.splat(op.init) != 0:
                return None
            repeats = math.prod(op.operand.shape[dim] for dim in op.dims if not layout[dim])
            total = formula.sum(axes.flatten(layout[dim] for dim in op.dims)) * repeats
            return Traced(total, tuple(held for d, held in enumerate(layout) if d not in op.dims))
        moved = _moved_layout(op, layout) if axes.moves_data_only(op) else None
        return None if moved is None else Traced(formula, moved)

    def _elementwise(self, op: Op, known: Mapping[Value, Traced]) -> Traced | None:
        layout = _common_layout([known[v].layout for v in op.operands if v in known])
        if layout is None or len(layout) != op.result.rank:
            return None
        found = [known[v].formula if v in known else self._leaf(v, layout) for v in op.operands]
        has_size_of_x = op.result.type.size == axes.size_of(self._formulas.axes)
        if (
            op.short_name in ("add", "subtract")
            and layout == self._formulas.layout
            and has_size_of_x
        ):
            found = self._with_other_cotangents(op, found)
        operands = [formula for formula in found if formula is not None]
        formula = self._apply(op, *operands) if len(operands) == len(found) else None
        return None if formula is None else Traced(formula, layout)

    def _with_other_cotangents(self, op: Op, found: list[Formula | None]) -> list[Formula | None]:
        """What else uses x adds its own cotangent, perhaps between the parts of dx."""
        is_gradient = [bool(formula and formula.mentions("dy")) for formula in found]
        if not any(f and f.mentions("dy") and f.mentions("stddev") for f in found):
            return found
        return [
            formula
            if is_ours or (formula and not formula.varying.terms)
            else Formula.symbol(value, self._formulas.axes)
            for value, formula, is_ours in zip(op.operands, found, is_gradient, strict=True)
        ]

    def _apply(self, op: Op, first: Formula, *rest: Formula) -> Formula | None:
        name, formulas = op.short_name, self._formulas
        radicand = self._anchor.root.operand
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](first, *rest)  # type: ignore[no-any-return]
        match name:
            case "convert":
                return first
            case "negate":
                return first * -1
            case "chlo.square":
                return first * first
            case "sqrt" | "rsqrt" if op.operand is radicand:
                return formulas.stddev(_STDDEV_POWERS[name])
            case "power" if (exponent := self._constants.splat(op.operands[1])) is not None:
                if op.operand is radicand and (2 * exponent).is_integer():
                    return formulas.stddev(int(2 * exponent))
                return {1.0: first, 2.0: first * first}.get(exponent)
            case "divide" if op.operands[1] is radicand:
                return first * formulas.stddev(-2)
            case "divide":
                inverse = Formula.by_case(_reciprocal, rest[0])
                return None if inverse is None else first * inverse
            case "maximum" if self._sign(first.varying) == 1 or self._sign(rest[0].varying) == 1:
                is_clamp = not (first.varying.terms and rest[0].varying.terms)
                return Formula.by_case(self._clamped, first + rest[0]) if is_clamp else None
            case "compare" if isinstance(op, Compare):
                test = getattr(operator, op.direction.lower())
                return Formula.by_case(lambda a, b: self._compared(test, a, b), first, *rest)
            case "select":
                return Formula.by_case(_selected, first, *rest)
        return None

    def _sign(self, polynomial: Polynomial) -> int | None:
        """Known only for zero, and for the variance of a channel that varies."""
        if polynomial.is_zero:
            return 0
        return 1 if polynomial.equals(self._formulas.variance.varying) else None

    def _clamped(self, polynomial: Polynomial) -> Polynomial | None:
        return None if self._sign(polynomial) is None else polynomial

    def _compared(
        self, test: Callable[[int, int], bool], lhs: Polynomial, rhs: Polynomial
    ) -> Polynomial | None:
        left, right = self._sign(lhs), self._sign(rhs)
        return None if left is None or right is None else Polynomial.number(test(left, right))

    def _leaf(self, value: Value, layout: Layout) -> Formula | None:
        """An operand that is not traced, if it is a number or has one element for each channel."""
        if (number := self._constants.splat(value)) is not None:
            if not math.isfinite(number):
                return Formula.symbol("not finite", ())
            return Formula.number(self._unrounded(number, value))
        held: Layout | None = layout if value.rank else ()
        while (op := value.producer) and op.is_static and held is not None:
            if not (widens(op) or axes.moves_data_only(op) or op.is_marker):
                break
            if (
                op.wall
                and axes.size_of(axes.flatten(held))
                == value.type.size
                == self._formulas.features.size
            ):
                break
            held, value = held if widens(op) else _layout_before(op, held), op.operand
        if held is None or axes.flatten(held) not in ((), (self._formulas.features,)):
            return None
        is_labelled = axes.size_of(axes.flatten(held)) == value.type.size
        return Formula.symbol(value, axes.flatten(held)) if is_labelled else None

    def _unrounded(self, number: float, value: Value) -> float:
        """The count, or its reciprocal, that became `number` when it was rounded."""
        if value.dtype == BOOL or number in self._counts:
            return number
        with np.errstate(over="ignore"):
            for count in self._counts:
                for exact in (count, 1 / count, 2 / count):
                    if (
                        number
                        and float(np.asarray(exact, np.float64).astype(value.dtype)) == number
                    ):
                        return exact
        return number


def _reciprocal(polynomial: Polynomial) -> Polynomial | None:
    """Anything but a number or a power of the standard deviation might be zero."""
    is_safe = all(symbol.meaning == "stddev" for symbol in polynomial.symbols)
    return polynomial.reciprocal() if is_safe else None


def _selected(
    condition: Polynomial, on_true: Polynomial, on_false: Polynomial
) -> Polynomial | None:
    if condition.symbols:
        return None
    return on_false if condition.is_zero else on_true


def _common_layout(layouts: list[Layout]) -> Layout | None:
    if len(set(map(len, layouts))) != 1:
        return None
    merged = []
    for choices in zip(*layouts, strict=True):
        if len(held := set(filter(None, choices))) > 1:
            return None
        merged.append(held.pop() if held else ())
    labelled = axes.flatten(merged)
    return tuple(merged) if len(set(labelled)) == len(labelled) else None


def _moved_layout(op: Op, layout: Layout) -> Layout | None:
    if isinstance(op, Reshape):
        return _reshaped(layout, op.operand.shape, op.result.shape)
    return axes.result_layout(op, layout) if op.name.startswith("stablehlo.") else layout


def _layout_before(op: Op, layout: Layout) -> Layout | None:
    if isinstance(op, Broadcast) or op.short_name == "transpose":
        return axes.operand_layout(op, layout)
    return _reshaped(layout, op.result.shape, op.operand.shape)


def _reshaped(layout: Layout, old: tuple[int, ...], new: tuple[int, ...]) -> Layout | None:
    """An axis keeps its place, which is the number of indices that are major to it."""
    places = {}
    for dim, held in enumerate(layout):
        for index, axis in enumerate(held):
            places[math.prod(old[:dim]) * axes.size_of(held[:index])] = axis
    result = []
    for dim, size in enumerate(new):
        start, held = math.prod(new[:dim]), ()
        while axes.size_of(held) < size and (found := places.pop(start * axes.size_of(held), None)):
            held = (*held, found)
        if held and axes.size_of(held) != size:
            return None
        result.append(held)
    return None if places else tuple(result)
