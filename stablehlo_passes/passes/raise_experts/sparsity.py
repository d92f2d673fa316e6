"""Proves that a tensor has one known value for all the experts that a token has not chosen.

That value is its *background*. It is `False` for a one-hot mask, zero for the gates made from the
mask, and zero for whatever those multiply. The last step may lose a NaN that came only from there.
"""

import enum
import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.evaluation import Budget, Evaluator
from stablehlo_passes.analysis.tracking import Tracked, sources
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Barrier, Compare, Dot, Elementwise, Pad, Reduce, Scatter
from stablehlo_passes.ir.types import BOOL, Array, is_float, is_integer
from stablehlo_passes.ir.walks import reach
from stablehlo_passes.passes.raise_experts.choices import Choice, Choices, Kind

_HIDING_FILL = -1e4
"""A score this low is meant to vanish in a softmax, though only minus infinity surely does."""


class Doubt(enum.IntEnum):
    """Why a background may also be NaN, or a zero of the other sign. Only a sum may ignore that."""

    NONE = 0
    PRODUCT = 1
    """Zero times something that is not finite."""
    QUOTIENT = 2
    """Zero over zero, which a program may well test for."""


class Background(NamedTuple):
    value: Array
    """A scalar."""
    choices: frozenset[Choice] = frozenset()
    """It has that value wherever none of these has chosen the expert."""
    doubt: Doubt = Doubt.NONE


class Sparsity:
    def __init__(self, choices: Choices) -> None:
        self.choices, self._constants = choices, choices.constants
        self._known: dict[Tracked, Background | None] = {}

    def zero_outside(self, *factors: Tracked) -> frozenset[Choice] | None:
        """The fewest choices outside of which one of these is zero, if there are any."""
        found = self._sparsest_zero(factors)
        return found.choices if found else None

    def _sparsest_zero(self, factors: Iterable[Tracked]) -> Background | None:
        zeros = (each for each in map(self.background, factors) if each and each.value == 0)
        return min(zeros, key=_weight, default=None)

    def background(self, x: Tracked) -> Background | None:
        if x not in self._known:
            self._known[x] = self._find(x)
        return self._known[x]

    def _find(self, x: Tracked) -> Background | None:
        if (uniform := _uniform(x.value, self._constants)) is not None:
            return Background(uniform)
        op = x.value.producer
        if op is None or set(self.choices.experts).isdisjoint(x.axes):
            return None
        if isinstance(op, Barrier):
            return self.background(Tracked(op.operands[x.value.index], x.places))
        if isinstance(op, Scatter):
            choice = self.choices.of_lookup(op, x)
            before = self.background(Tracked(op.operand, x.places)) if choice else None
            return before._replace(choices=before.choices | {choice}) if before and choice else None
        if found := self.choices.of_comparison(x):
            return Background(np.asarray(found[1]), frozenset(found[:1]))
        operands = sources(x, split=True)
        return self._of_op(op, x, operands) if operands else None

    def _of_op(self, op: Op, x: Tracked, operands: Sequence[Tracked]) -> Background | None:
        if found := self._whatever_the_others(op, x, operands):
            return found
        passed = {"select": operands[1:], "dynamic_slice": operands[:1]}.get(
            op.short_name, operands
        )
        if isinstance(op, Pad) and x.places != operands[0].places:  # The window has no fill.
            passed = operands[:1]
        known = [each for each in map(self.background, passed) if each]
        if len(known) < len(passed) or isinstance(op, Dot):
            return None
        values, doubt = [each.value for each in known], max(each.doubt for each in known)
        if isinstance(op, Reduce):
            is_idempotent = op.combiner in ("and", "maximum", "minimum", "or")
            is_known = is_idempotent or (op.combiner == "add" and not any(values))
            value = _evaluated(op.regions[0].ops[0], known) if is_known else None
        elif isinstance(op, Elementwise) and op.short_name != "select":
            value = _evaluated(op, known)
        else:
            value = values[0] if all(each == values[0] for each in values) else None
        choices = frozenset().union(*(each.choices for each in known))
        return None if value is None else Background(value, choices, _for(x, doubt))

    def _whatever_the_others(
        self, op: Op, x: Tracked, operands: Sequence[Tracked]
    ) -> Background | None:
        """For an op that one operand's background can decide."""
        name, zero = op.short_name, np.zeros((), x.value.dtype)
        if name in ("and", "multiply", "dot_general"):
            factor = self._sparsest_zero(operands)
            return factor and Background(
                zero, factor.choices, _for(x, max(factor.doubt, Doubt.PRODUCT))
            )
        if name == "divide" and is_float(zero.dtype):
            factor = self._sparsest_zero(operands[:1])
            return factor and Background(zero, factor.choices, Doubt.QUOTIENT)
        if name == "exponential" and is_float(zero.dtype):
            choices = self._hidden(x, operands[0])
            return Background(zero, choices, Doubt.QUOTIENT) if choices else None
        if name == "select" and (test := self.background(operands[0])):
            taken = self.background(operands[1 if test.value else 2])
            return taken and taken._replace(choices=taken.choices | test.choices)
        return self._never_equal(op, operands) if isinstance(op, Compare) else None

    def _never_equal(self, op: Compare, operands: Sequence[Tracked]) -> Background | None:
        """For the one-hot of a place in a queue, if those not in it have a place such as -1."""
        if op.direction != "EQ" or not is_integer(op.operand.dtype):
            return None
        for numbers, index in (operands, operands[::-1]):
            array = self._constants.array(numbers.value)
            if array is not None and (found := self.background(index)):
                for place in filter(lambda place: place.is_window, numbers.places):
                    window = slice(place.low, place.low + place.axis.size)
                    array = array[(*[slice(None)] * place.dim, window)]
                if not (compact(array) == found.value).any():
                    return Background(np.asarray(False), found.choices)
        return None

    def _hidden(self, weights: Tracked, scores: Tracked) -> frozenset[Choice] | None:
        """For the exponential in a softmax over scores of which the others are filled in."""

        def terms(x: Tracked) -> list[Tracked]:
            name = x.value.producer.short_name if x.value.producer else ""
            count = (
                0 if self.background(x) else {"add": 2, "convert": 1, "subtract": 1}.get(name, 0)
            )
            return [y for y in (sources(x) or [])[:count] if is_float(y.value.dtype)]

        for found in map(self.background, reach([scores], terms)):
            if found and found.choices and float(found.value) == -math.inf:
                return found.choices
            if found and found.choices and float(found.value) <= _HIDING_FILL:
                is_mask = self.choices.is_mask(weights)
                return found.choices | {Choice(weights, Kind.NONZERO, 0, True)} if is_mask else None
        return None


def _for(x: Tracked, doubt: Doubt) -> Doubt:
    return Doubt.NONE if is_integer(x.value.dtype) or x.value.dtype == BOOL else doubt


def _weight(found: Background) -> tuple[bool, int]:
    return any(x.may_be_more for x in found.choices), sum(x.count for x in found.choices)


def _uniform(value: Value, constants: ConstantValues) -> Array | None:
    array = constants.array(value)
    small = None if array is None or not array.size else compact(array)
    return (
        np.asarray(small.flat[0]) if small is not None and (small == small.flat[0]).all() else None
    )


def _evaluated(op: Op, operands: Sequence[Background]) -> Array | None:
    """None if the op would make another number of a NaN or a signed zero, as `isnan` does."""
    # Gates that become a mask, as in `gates != 0`, only mark the terms of another sum.
    is_mask = isinstance(op, Compare) and op.direction == "NE" and not operands[1].choices

    def possible(x: Background) -> list[Array]:
        if not x.doubt or (x.doubt is Doubt.PRODUCT and is_mask and not x.value):
            return [x.value]
        return [x.value, np.full_like(x.value, np.nan), *[np.asarray(-x.value)] * (not x.value)]

    evaluator = Evaluator(Budget(1, 1 << 20))
    try:
        usual, *others = (evaluator.apply(op, each) for each in product(*map(possible, operands)))
    except Declined:
        return None
    return usual if all(each == usual or each != each for each in others) else None
