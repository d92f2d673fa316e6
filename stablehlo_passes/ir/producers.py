"""Looks back from a value through the ops that make it."""

from collections.abc import Container

from stablehlo_passes.ir.graph import Value


def source_of(value: Value, through: Container[str]) -> Value:
    """The value before any ops of those short names, by their first operands. Minds no wall."""
    while (op := value.producer) and op.short_name in through:
        value = op.operand
    return value
