"""Moves the pixels of each block into the channels, and back."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.ops import Dims
from stablehlo_passes.ir.types import round_up


class Axes(NamedTuple):
    """The dimensions of a tensor that are rearranged."""

    spatial: Dims
    channel: int

    @property
    def all(self) -> Dims:
        return (*self.spatial, self.channel)

    def resize(self, shape: Dims, spatial: Iterable[int], channels: int) -> Dims:
        sizes = dict(zip(self.all, (*spatial, channels), strict=True))
        return tuple(sizes.get(dim, size) for dim, size in enumerate(shape))


@dataclass(frozen=True)
class Blocks:
    """One starts every `strides` pixels. They overlap where `size` is larger, by under a stride."""

    strides: Dims
    size: Dims
    channels: int
    alignment: int

    @property
    def elements(self) -> int:
        return self.channels * math.prod(self.size)

    @property
    def depth(self) -> int:
        """The elements of a block, padded to the alignment."""
        return round_up(self.elements, self.alignment)

    def to_depth(self, b: Builder, x: Value, axes: Axes, counts: Dims, lows: Dims) -> Value:
        """That many blocks, starting `lows` before `x`. What lies outside `x` is zero."""
        zeros = {}
        for i, dim in enumerate(axes.spatial):
            steps = counts[i] + (self.size[i] > self.strides[i])
            zeros[dim] = lows[i], steps * self.strides[i] - lows[i] - x.shape[dim], 0
        padded = b.pad_along(x, zeros)
        split, order = _split(padded.shape, axes, self.strides)
        parts = b.reshape(padded, split)
        for dim, count, stride, size in zip(
            _pixel_dims(axes), counts, self.strides, self.size, strict=True
        ):
            own = b.slice_along(parts, {dim - 1: range(count), dim: range(min(size, stride))})
            if size > stride:
                overlap = {dim - 1: range(1, count + 1), dim: range(size - stride)}
                own = _joined(b, own, b.slice_along(parts, overlap), dim)
            parts = own
        pixels_last = b.transpose(parts, order)
        deep = b.reshape(pixels_last, axes.resize(x.shape, counts, self.elements))
        return b.pad_to(deep, axes.resize(x.shape, counts, self.depth))

    def to_space(self, b: Builder, x: Value, axes: Axes, lengths: Dims) -> Value:
        """That many pixels. One that lies in two blocks is taken from the later."""
        counts = [x.shape[dim] for dim in axes.spatial]
        x = b.slice_to(x, axes.resize(x.shape, counts, self.elements))
        pixels = (count * size for count, size in zip(counts, self.size, strict=True))
        shape = axes.resize(x.shape, pixels, self.channels)
        split, order = _split(shape, axes, self.size)
        x = b.reshape(x, (split[dim] for dim in order))
        x = b.untranspose(x, order)
        for dim, count, stride, size in zip(
            _pixel_dims(axes), counts, self.strides, self.size, strict=True
        ):
            if size > stride:
                last = {dim - 1: range(count - 1, count), dim: range(stride, size)}
                end = b.pad_along(b.slice_along(x, last), {dim: (0, 2 * stride - size, 0)})
                starts = b.slice_along(x, {dim: range(stride)})
                x = b.concatenate([starts, end], dim - 1)
        pixels = (x.shape[dim - 1] * x.shape[dim] for dim in _pixel_dims(axes))
        x = b.reshape(x, axes.resize(shape, pixels, self.channels))
        return b.slice_to(x, axes.resize(shape, lengths, self.channels))


def _split(shape: Dims, axes: Axes, sizes: Dims) -> tuple[list[int], list[int]]:
    """The shape with each spatial dimension split into blocks and the pixels of a block, and the
    permutation of that which puts the pixels just before the channels.
    """
    size_of = dict(zip(axes.spatial, sizes, strict=True))
    split: list[int] = []
    starts = []
    for dim, length in enumerate(shape):
        starts.append(len(split))
        split += [length // size_of[dim], size_of[dim]] if dim in size_of else [length]
    return split, starts[: axes.channel] + _pixel_dims(axes) + starts[axes.channel :]


def _pixel_dims(axes: Axes) -> list[int]:
    """In a split shape. The dimension before each counts the blocks."""
    return [dim + sum(other <= dim for other in axes.spatial) for dim in axes.spatial]


def _joined(b: Builder, first: Value, second: Value, dim: int) -> Value:
    """As a sum of pads, which XLA fuses with the rest. A concatenation is a kernel of its own."""
    left = b.pad_along(first, {dim: (0, second.shape[dim], 0)})
    return b.elementwise("add", left, b.pad_along(second, {dim: (first.shape[dim], 0, 0)}))
