"""A depthwise convolution as a sum of shifted products.

A transposed one, such as the gradient of a strided layer's input, has zeros between its inputs.
Each *phase* of its result, such as the odd rows, meets the inputs with only some of the taps.
"""

import itertools
from collections.abc import Sequence
from functools import partial, reduce

from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.ops import Convolution
from stablehlo_passes.ir.types import DType

Phase = list[tuple[int, int]]
"""Along one dimension, each tap that it needs, with the first input that this one reads."""


def unrolled(b: Builder, conv: Convolution, wide: DType, is_for_cpu: bool) -> Value:
    dims, window, result = conv.dims, conv.window, conv.result.type
    # Both operands get the result's order of dimensions.
    places = (dims.output_batch, dims.output_feature, *dims.output_spatial)

    def in_order(batch: int, feature: int, spatial: Sequence[int]) -> list[int]:
        return [each for _, each in sorted(zip(places, (batch, feature, *spatial), strict=True))]

    batch, channels, *sizes = (result.shape[dim] for dim in places)
    phases = [_phases(conv, dim) for dim in range(len(sizes))]
    lengths = [-(-size // len(each)) for size, each in zip(sizes, phases, strict=True)]
    low, high = zip(*map(partial(_padding, conv), itertools.count(), phases, lengths), strict=True)

    # In half precision the barrier below would round the input, which its other readers may not.
    x = b.convert(conv.lhs, wide) if is_for_cpu and conv.lhs.producer else conv.lhs
    x = b.transpose(x, in_order(dims.input_batch, dims.input_feature, dims.input_spatial))
    x = repeated(b, x, dims.output_feature, channels)
    w = b.transpose(conv.rhs, in_order(dims.kernel_input, dims.kernel_output, dims.kernel_spatial))
    x, w = b.pad(x, in_order(0, 0, low), in_order(0, 0, high)), b.convert(w, wide)
    if is_for_cpu and x.producer:
        # Otherwise XLA reads the middle tap from before the padding, and computes that input twice.
        [x] = b.barrier(x)
    strides, shape = in_order(1, 1, window.strides), in_order(batch, channels, lengths)

    def term(tap: Sequence[int], first: Sequence[int]) -> Value:
        starts = in_order(0, 0, [start + pad for start, pad in zip(first, low, strict=True)])
        limits = [s + (n - 1) * step + 1 for s, n, step in zip(starts, shape, strides, strict=True)]
        shifted = b.convert(b.slice(x, starts, limits, strides), wide)
        weight = b.slice(w, in_order(0, 0, tap), in_order(1, channels, [t + 1 for t in tap]))
        weight = b.broadcast(b.reshape(weight, [channels]), shape, [dims.output_feature])
        return b.elementwise("multiply", shifted, weight)

    parts = []
    for phase in itertools.product(*phases):
        terms = (term(*zip(*taps, strict=True)) for taps in itertools.product(*phase))
        first = next(terms, None) or b.full(result.with_shape(shape).with_dtype(wide), 0)
        parts.append(b.convert(reduce(partial(b.elementwise, "add"), terms, first), result.dtype))
    for dim, each in reversed(list(zip(dims.output_spatial, phases, strict=True))):
        starts = range(0, len(parts), len(each))
        parts = [_interleaved(b, parts[n : n + len(each)], dim) for n in starts]
    return b.slice_to(parts[0], result.shape)


def repeated(b: Builder, x: Value, dim: int, size: int) -> Value:
    """With each channel once for each of its filters."""
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    if x.shape[dim] == size:
        return x
    shape = (*before, x.shape[dim], size // x.shape[dim], *after)
    wide = b.broadcast(x, shape, (d + (d > dim) for d in range(x.rank)))
    return b.reshape(wide, (*before, size, *after))


def _phases(conv: Convolution, dim: int) -> list[Phase]:
    window = conv.window
    period, low = window.lhs_dilation[dim], window.padding[dim][0]
    taps = [(tap, tap * window.rhs_dilation[dim] - low) for tap in range(conv.taps[dim])]
    firsts = (phase * window.strides[dim] for phase in range(period))
    return [[(t, (n + at) // period) for t, at in taps if (n + at) % period == 0] for n in firsts]


def _padding(conv: Convolution, dim: int, phases: Sequence[Phase], length: int) -> tuple[int, int]:
    if len(phases) == 1:
        return conv.window.padding[dim]
    firsts = [first for phase in phases for _, first in phase] or [0]
    end = max(firsts) + (length - 1) * conv.window.strides[dim] + 1
    return max(-min(firsts), 0), max(end - conv.lhs.shape[conv.dims.input_spatial[dim]], 0)


def _interleaved(b: Builder, parts: Sequence[Value], dim: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    before, (size, *after) = parts[0].shape[:dim], parts[0].shape[dim:]
    return b.reshape(b.stack(parts, dim + 1), (*before, size * len(parts), *after))
