"""Finds the values that a scan's gradient has in common with the scan, by value numbering."""

from collections.abc import Hashable

import numpy as np

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.turns import Turns
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.ops import Broadcast, Reduce, Reshape
from stablehlo_passes.passes.raise_attention.preparing.residuals import can_repeat

_MAX_DEPTH = 16
"""Ample for a mask that is made before the loops. The bodies are numbered in order."""


class Twins:
    """Values with one number have the same elements, if the backward loop's turns are reversed."""

    def __init__(self, forward: Turns, backward: Turns) -> None:
        self._forward, self._backward = forward, backward
        self._keys: dict[Hashable, int] = {}
        self._known: dict[Value, int] = {}
        self._computed: set[int] = set()
        self.forward = self._number_all(forward)
        self._computed.clear()
        self.backward = self._number_all(backward)
        self.recomputed = {
            x
            for x, number in self.forward.items()
            if number in self._computed and x.producer and can_repeat(x.producer)
        }
        """The forward values that the gradient computes for itself, as under `jax.checkpoint`."""

    def _number_all(self, turns: Turns) -> dict[Value, int]:
        values = (*turns.body.arguments, *(x for op in turns.body.ops for x in op.results))
        return {x: self._number(x, turns, _MAX_DEPTH) for x in values if x.is_static}

    def _number(self, x: Value, turns: Turns, depth: int) -> int:
        if (x := turns.source(x)) not in self._known:
            self._known[x] = self._new_number(x, turns, depth)
        return self._known[x]

    def _new_number(self, x: Value, turns: Turns, depth: int) -> int:
        op = x.producer
        if (table := turns.table(x)) is not None:
            in_order = table if turns is self._forward else table[::-1]
            return self._intern((x.dtype, in_order.tobytes()))
        if not op or not depth or op.wall or not can_repeat(op):
            return self._intern(x)
        is_reshape = isinstance(op, Broadcast) and list(op.dims) == sorted(op.dims)
        if isinstance(op, Reshape) or (is_reshape and not axes.repeats_data(op)):
            return self._number(op.operand, turns, depth - 1)
        if turns is self._backward and (row := self._stacked_row(x)):
            return self._number(row, self._forward, depth - 1)
        operands = ((self._number(y, turns, depth - 1), y.shape) for y in op.operands)
        combiner = op.combiner if isinstance(op, Reduce) else None
        number = self._intern(
            (op.name, combiner, x.type, *op.opaque_attributes().items(), *operands)
        )
        self._computed.add(number)
        return number

    def _stacked_row(self, x: Value) -> Value | None:
        """The forward value that `x` reads from a stack, if it is that of the matching turn."""
        op = x.producer
        if not op or op.short_name != "dynamic_slice":
            return None
        stack = self._backward.source(op.operand)
        stacked = stack.producer is self._forward.loop and self._forward.stacked(stack.index)
        if (
            not stacked
            or stacked[0].type != x.type
            or (starts := self._backward.starts(op)) is None
        ):
            return None
        return stacked[0] if np.array_equal(starts[0][::-1], stacked[1]) else None

    def _intern(self, key: Hashable) -> int:
        return self._keys.setdefault(key, len(self._keys))
