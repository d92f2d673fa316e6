"""Guesses which axes of which matmuls are tokens and experts. A guess is cheap and may be wrong.

It starts at what may choose experts, and follows that op's axes to the nearest matmuls.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from stablehlo_passes.analysis.axes import Axes, AxisPool, flatten, without
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.lookups import lookup_of
from stablehlo_passes.analysis.tracking import Place, Tracked, across, sources
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.ops import Barrier, Broadcast, Compare, Dot, Gather, Iota
from stablehlo_passes.ir.walks import reach
from stablehlo_passes.passes.raise_experts.choices import Choices

_MOST_TENSORS = 256


class Guess(NamedTuple):
    op: Dot
    position: int
    """That of a tensor with all the axes, among the operands and the result."""
    places: frozenset[Place]
    tokens: Axes
    experts: Axes
    capacity: Axes = ()
    """The places in each expert's queue, where one-hot matmuls fill and empty those."""

    @property
    def tensor(self) -> Tracked:
        return Tracked(
            [*self.op.operands, self.op.result][self.position], self.places
        ).after_splits()

    def after_splits(self) -> "Guess":
        axes = (flatten(axis.leaves() for axis in each) for each in self[3:])
        return Guess(self.op, self.position, self.tensor.places, *axes)


def guesses_from(op: Op, constants: ConstantValues) -> list[Guess]:
    """`op` is a comparison, a gather or a scatter."""
    if constants.is_from_constants(op.result):
        return []
    return AxisPool().settled(partial(_guesses, op, constants))


def weights_among(op: Dot, tensors: list[Tracked], tokens: Axes, experts: Axes) -> int | None:
    """The position of the operand, or the result, that has a matrix for each expert."""
    dims = [*zip(op.free_dims, op.contracted_dims, strict=True)]
    left, depth, right, _ = (
        math.prod(x.rest[dim] for dim in side)
        for x, sides in zip(tensors, dims, strict=False)
        for side in sides
    )
    for position, sides, others in (
        (1, (depth, right), left),
        (0, (left, depth), right),
        (2, (left, right), depth),
    ):
        x = tensors[position]
        lacks_tokens = not x.has(tokens) if tokens else position < 2 and others == 1
        if lacks_tokens and x.has(experts) and min(sides) > 1:
            return position
    return None


def _guesses(op: Op, constants: ConstantValues, pool: AxisPool) -> list[Guess]:
    found: list[Guess] = []

    def neighbours(experts: Axes, x: Tracked) -> Iterator[Tracked]:
        for each in dict.fromkeys((x.value.producer, *x.value.users)):
            if each is None or each.block != op.block:
                continue
            if isinstance(each, Barrier):  # Behind it, `jax.checkpoint` repeats the experts.
                passed = zip(each.operands, each.results, strict=True)
                yield from (Tracked(new, x.places) for old, new in passed if old is x.value)
            tensors = across(each, x, split=True) or []
            new = (
                [*_at(each, tensors, x, experts, pool)] if tensors and isinstance(each, Dot) else []
            )
            found.extend(new)
            if not new:
                yield from (y for y in tensors if y.has(experts) and _varies(y, experts))

    for start, experts in _starts(op, constants, pool):
        reach([start], partial(neighbours, experts), _MOST_TENSORS)
    return found


def _starts(op: Op, constants: ConstantValues, pool: AxisPool) -> Iterator[tuple[Tracked, Axes]]:
    """A tensor with all its axes followed, and those along which the op chooses few."""
    value = op.operand if isinstance(op, Gather) else op.result
    x = pool.labelled(value, range(value.rank))
    if isinstance(op, Compare):
        tracked = Tracked.of(x, x.axes)
        for experts in filter(None, x.layout):
            if Choices(experts, without(x.axes, experts), constants).of_comparison(tracked):
                yield tracked, experts
    elif lookup := lookup_of(op, constants, any_scatter=True):
        batch = (
            own
            for own, axes in zip(x.layout, lookup.table.layout, strict=True)
            if set(axes) <= set(lookup.index.axes)
        )
        yield Tracked.of(x, flatten(batch) + x.layout[lookup.dim]), x.layout[lookup.dim]


def _varies(x: Tracked, experts: Axes) -> bool:
    """All the layers share their constants, so the walk must not go on from there."""
    while isinstance(x.value.producer, Broadcast) and (operands := sources(x)):
        x = operands[0]
    return x.has(experts) and not isinstance(x.value.producer, Iota)


def _at(
    op: Dot, tensors: list[Tracked], x: Tracked, experts: Axes, pool: AxisPool
) -> Iterator[Guess]:
    if x.has_window:
        return
    tokens, position = without(x.axes, experts), tensors.index(x)
    long = [dim for dim, size in enumerate(x.rest) if size > 1]
    if len(long) == 1 and x.width == x.value.shape[long[0]] and tokens:
        capacity = pool.get((op, "capacity"), x.width)
        queued = Tracked(x.value, x.places | {Place(capacity[0], long[0])})
        others = [y for y in across(op, queued) or () if y != queued]
        has_queues = any(y.has(experts + capacity) and y.width > 1 for y in others)
        if len(capacity) == 1 and has_queues and any(y.has(tokens) for y in others):
            yield Guess(op, position, queued.places, tokens, experts, capacity)
    weights = weights_among(op, tensors, tokens, experts)
    if weights is not None:
        yield Guess(op, position, x.places, tokens, experts)
