"""Decides which known values are worth writing as literals.

A mask that is made from two iotas costs nothing to store and fuses into its user. As a literal it
would swell the module and be read from memory. So each value has an allowance: the elements of the
literals that it is made from. A costly op may spend a small multiple of its operands'
size, since it would otherwise work through them at run time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stablehlo_passes.ir import Builder, Op, Value
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Broadcast
from stablehlo_passes.ir.types import Array

_COSTLY = """
    cholesky convolution dot dot_general fft gather reduce reduce_window scatter select_and_scatter
    sort triangular_solve chlo.scan chlo.top_k
"""
COSTLY_NAMES = frozenset(_COSTLY.split())
_COSTLY_GROWTH = 16


def is_costly(op: Op) -> bool:
    return op.short_name in COSTLY_NAMES


@dataclass(frozen=True)
class Known:
    array: Array
    allowance: int
    is_exact: bool
    """Whether a back end would compute the same bits."""

    @staticmethod
    def result_of(
        op: Op, array: Array, inputs: Sequence["Known"], read: int, is_exact: bool
    ) -> "Known":
        """`read` counts the elements of the literals inside the op and its callees."""
        offers = [_COSTLY_GROWTH * x.array.size if is_costly(op) else x.allowance for x in inputs]
        if op.short_name == "scatter":
            # A scatter is costly for its updates only, so a large operand earns it no larger
            # literal.
            offers[0] = inputs[0].allowance
        # Other ops take the largest: a sum would count a literal once for each path from it.
        spendable = sum(offers) if op.short_name == "concatenate" else max(offers, default=0)
        return Known(
            array,
            min(compact(array).size, read + spendable),
            is_exact and all(x.is_exact for x in inputs),
        )

    def literal(self, op: Op, growth: int) -> Array | None:
        """What to write for a result of `op`, to be broadcast if need be. None to keep the op."""
        distinct = compact(self.array)
        if distinct.size <= 1 or self.array.size <= self.allowance + growth:
            return self.array
        if distinct.size <= self.allowance and not isinstance(op, Broadcast):
            return distinct
        return None


def stored_bytes(literal: Array) -> int:
    """A splat is stored as one element, and any other literal in full."""
    return literal.nbytes if compact(literal).size > 1 else literal.itemsize


def write(builder: Builder, literal: Array, value: Value) -> Value:
    """Something equal to `value`."""
    dims = [axis for axis, size in enumerate(value.shape) if literal.shape[axis] == size]
    constant = builder.constant(literal.reshape([value.shape[axis] for axis in dims]))
    return builder.broadcast(constant, value.shape, dims)
