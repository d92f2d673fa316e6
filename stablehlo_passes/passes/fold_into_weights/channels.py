"""Follows a product's channels through shape ops, and finds values that vary along them alone."""

import itertools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from stablehlo_passes.analysis.axes import kept_dims, repeats_data
from stablehlo_passes.ir import Builder, Op, Value, traits, walls
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import (
    Constant,
    Convert,
    Dims,
    Reshape,
)
from stablehlo_passes.ir.types import Array, DType, long_axes


class Part(NamedTuple):
    """A channel axis, or a factor of it that a reshape has split off."""

    axis: int
    start: int
    """The product of the sizes of the factors before this one."""
    stop: int
    """`start` times this factor's size."""

    @property
    def size(self) -> int:
        return self.stop // self.start


Channels = Mapping[int, Part]
"""The dimensions of a value that run along channels."""


def channels_after(op: Op, channels: Channels) -> Channels | None:
    """The channels of a shape op's result. None for other ops, and if the op repeats data."""
    moves = _moved_dims(op)
    if moves is None or repeats_data(op):
        return None
    if not isinstance(op, Reshape):
        return {moves[dim]: part for dim, part in channels.items() if dim in moves}
    found, spans = {}, _spans(op.operand.shape)
    for old, part in channels.items():
        first, last = spans[old]
        for new, (start, stop) in enumerate(_spans(op.result.shape)):
            if start < stop and start % first == 0 and last % stop == 0:
                found[new] = Part(part.axis, *(part.start * n // first for n in (start, stop)))
    return found


def _moved_dims(op: Op) -> dict[int, int] | None:
    """`kept_dims` of a shape op or an annotation. None for any other op."""
    if op.is_static and walls.is_annotation(op):
        return {dim: dim for dim in long_axes(op.operand.shape)}
    return kept_dims(op) if op.is_static and op.short_name in traits.SHAPE_OPS else None


def _spans(shape: Dims) -> list[tuple[int, int]]:
    """For each dimension, the product of the sizes before it, and that times its own size."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


@dataclass(frozen=True)
class PerChannel:
    """A value that varies along channel axes alone, as it was before it was broadcast."""

    source: Value | Array
    parts: tuple[Part, ...]
    """One for each dimension of `source` that is not 1 long."""
    conversions: tuple[DType, ...] = ()

    def build(self, builder: Builder, channel_shape: Dims, dtype: DType) -> Value:
        value = self.source if isinstance(self.source, Value) else builder.constant(self.source)
        value = builder.reshape(value, (part.size for part in self.parts))
        for conversion in (*self.conversions, dtype):
            value = builder.convert(value, conversion)
        factors = []
        for axis, size in enumerate(channel_shape):
            cuts = {n for part in self.parts if part.axis == axis for n in (part.start, part.stop)}
            factors += [Part(axis, *span) for span in itertools.pairwise(sorted({1, *cuts, size}))]
        value = builder.broadcast(value, (f.size for f in factors), map(factors.index, self.parts))
        return builder.reshape(value, channel_shape)


def per_channel(value: Value, channels: Channels) -> PerChannel | None:
    """None if `value` may vary along another dimension."""
    conversions: tuple[DType, ...] = ()
    while (op := value.producer) is not None and op.is_static and not op.wall:
        if isinstance(op, Convert):
            conversions = (value.dtype, *conversions)
        else:
            moves = _moved_dims(op)
            if moves is None or len(moves) != len(long_axes(op.operand.shape)):
                break
            channels = {old: channels[new] for old, new in moves.items() if new in channels}
        value = op.operand
    source: Value | Array = value
    if isinstance(op, Constant) and (array := op.array) is not None:
        source = value if compact(array).shape == value.shape else compact(array)
    if any(dim not in channels for dim in long_axes(source.shape)):
        return None
    return PerChannel(source, tuple(channels[dim] for dim in long_axes(source.shape)), conversions)
