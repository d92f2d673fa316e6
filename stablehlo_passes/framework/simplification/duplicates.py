"""Finds ops that repeat an earlier op of their block.

MLIR's own pass also merges across regions. That makes a loop carry a broadcast that it could have
fused, and gives reducers outside values, which XLA can't import.
"""

from collections.abc import Hashable, Iterable
from typing import Any

from stablehlo_passes.analysis.constant_values import origin_of
from stablehlo_passes.ir import Block, Op, Value
from stablehlo_passes.ir.effects import is_pure
from stablehlo_passes.ir.ops import Barrier, Reduce


class Duplicates:
    """Common subexpression elimination within one block."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Op] = {}
        self._unread: dict[Hashable, Op | None] = {}
        """By name and operands. Attributes are slow to read, so that waits for a second such op."""

    def earlier_equal(self, op: Op) -> Op | None:
        """Call this on each op of one block, in order. The caller minds walls."""
        # Two equal barriers ask for two recomputations.
        if isinstance(op, Barrier) or not all(value.is_static for value in op.results):
            return None
        outline = op.name, *op.operands
        if (first := self._unread.setdefault(outline, op)) is op:
            return None
        if first is not None and not first.is_erased:
            self._seen[_fingerprint(first, {})] = first
        self._unread[outline] = None

        key = _fingerprint(op, {})
        earlier = self._seen.get(key)
        if earlier is None or earlier.is_erased:
            self._seen[key] = op
            return None
        if not is_pure(op):
            return None
        # The earlier op may be a wall just because an unreduced sum uses it. Later duplicates can
        # then still merge with this one.
        if earlier.wall and not op.wall:
            self._seen[key] = op
        return earlier


def repeated_values(ops: Iterable[Op]) -> dict[Value, Value]:
    """Each result that repeats an earlier one, also in another `shard_map`, with that one.

    It is for pricing, and changes nothing.
    """
    same: dict[Value, Value] = {}
    seen: dict[Hashable, Op] = {}
    for op in ops:
        is_plain = isinstance(op, Reduce) or not (op.has_regions or isinstance(op, Barrier))
        if op.results and is_plain:
            outside = {x: origin_of(x) or x for x in op.operands}
            sources = {x: same.get(source, source) for x, source in outside.items()}
            if (earlier := seen.setdefault(_fingerprint(op, sources), op)) is not op:
                same.update(zip(op.results, earlier.results, strict=True))
    return same


def _fingerprint(op: Op, numbers: dict[Value, Any]) -> Hashable:
    """Values defined inside a region are numbered; those from outside stand for themselves."""
    return (
        op.name,
        tuple(numbers.get(operand, operand) for operand in op.operands),
        tuple(op.opaque_attributes().items()),
        tuple(map(_type_key, op.results)),
        tuple(_block_fingerprint(block, numbers) for block in op.regions),
    )


def _block_fingerprint(block: Block, numbers: dict[Value, int]) -> Hashable:
    parts: list[Hashable] = []
    for argument in block.arguments:
        numbers[argument] = len(numbers)
        parts.append(_type_key(argument))
    for op in block.ops:
        parts.append(_fingerprint(op, numbers))
        for result in op.results:
            numbers[result] = len(numbers)
    return tuple(parts)


def _type_key(value: Value) -> Hashable:
    return value.type if value.is_static else value
