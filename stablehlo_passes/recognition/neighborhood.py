"""Bounded searches around an anchor, from which a recognizer makes its guesses."""

import math
from collections.abc import Callable, Iterable
from itertools import islice

from stablehlo_passes.analysis.axes import moves_data_only, repeats_data
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Elementwise, Reduce
from stablehlo_passes.ir.walks import reach, source_of
from stablehlo_passes.recognition.sources import widens

_MAX_VALUES = 48
"""How many values one search visits, which keeps a pass linear."""


def reachable(start: Value, neighbors: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """The start and the nearest values of static shapes, breadth first."""

    def step(value: Value) -> Iterable[Value]:
        return (x for x in islice(neighbors(value), _MAX_VALUES) if x.is_static)

    return reach([start], step, _MAX_VALUES)


def reductions_before(value: Value) -> list[Reduce]:
    """The last reductions of which elementwise and shape ops make the value, nearest first."""

    def sources(x: Value) -> list[Value]:
        op = x.producer
        is_step = op and op.is_static and (isinstance(op, Elementwise) or moves_data_only(op))
        return op.operands if op and (is_step or op.is_marker) else []

    producers = (x.producer for x in reachable(value, sources))
    return [op for op in producers if isinstance(op, Reduce) and not moves_data_only(op)]


def without_constant(value: Value, constants: ConstantValues) -> tuple[Value, float]:
    """`x` and `c`, if the value is `x + c` for a number `c`. Otherwise itself and zero."""
    op = source_of(value, lambda op: widens(op) or (rearranges(op) and _keeps_order(op))).producer
    if op and op.short_name == "add":
        for x, other in (op.operands, op.operands[::-1]):
            if (number := constants.splat(other)) is not None and math.isfinite(number):
                return x, number
    return value, 0.0


def rearranges(op: Op) -> bool:
    """Whether the result has just the operand's elements, each once."""
    return op.is_static and (moves_data_only(op) or op.is_marker) and not repeats_data(op)


def _keeps_order(op: Op) -> bool:
    """Whether the op only adds, drops or moves dimensions of size one."""
    before, after = ([size for size in x.shape if size > 1] for x in (op.operand, op.result))
    return before == after and (len(before) < 2 or op.short_name != "transpose")
