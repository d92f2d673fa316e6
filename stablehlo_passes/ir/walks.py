"""The two ways of walking from a value: along one chain of producers, and through a whole graph."""

import math
from collections.abc import Callable, Container, Iterable
from typing import TypeVar

from stablehlo_passes.ir.graph import Value

T = TypeVar("T")


def source_of(value: Value, through: Container[str]) -> Value:
    """The value before any ops of those short names, by their first operands. Minds no wall."""
    while (op := value.producer) and op.short_name in through:
        value = op.operand
    return value


def reach(
    starts: Iterable[T], step: Callable[[T], Iterable[T | None]], limit: float = math.inf
) -> list[T]:
    """The starts, and whatever any number of steps leads to, the nearest first.

    A step may give None, as a value's `producer` does. No step is taken once `limit` are found.
    """
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for current in found:
        if len(found) >= limit:
            break
        for following in step(current):
            if following is not None and following not in seen:
                seen.add(following)
                found.append(following)
    return found
