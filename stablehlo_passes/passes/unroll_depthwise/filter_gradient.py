"""The gradient of a depthwise filter, as a loop over the rows of the images.

    dw[t, c] = sum over pixels i of  x[stride * i + t, c] * dy[i, c]

Written as one sum for each tap, it reads both images from memory as often as there are taps. Here
each turn adds one row's products to sums that stay in the cache, and the columns are added last.
"""

from stablehlo_passes.ir import Builder, TensorType, Value
from stablehlo_passes.ir.builder import spaced
from stablehlo_passes.ir.ops import Convolution
from stablehlo_passes.ir.types import DType, largest_divisor
from stablehlo_passes.passes.unroll_depthwise.taps import repeated

_LONGEST_ROW = 1 << 14
"""In elements. A longer one, as in a long sequence, is taken in parts."""


def filter_gradient(b: Builder, conv: Convolution, wide: DType) -> Value:
    """The op's kernel is `dy`, its stride the model's dilation, and its result the filter."""
    dims, window = conv.dims, conv.window
    dy = b.transpose(conv.rhs, (dims.kernel_input, *dims.kernel_spatial, dims.kernel_output))
    x = b.transpose(conv.lhs, (dims.input_feature, *dims.input_spatial, dims.input_batch))
    *rows, width, channels = dy.shape
    x = b.pad_along(x, window.zeros_along(range(1, x.rank - 1)))
    x, dy = b.convert(repeated(b, x, x.rank - 1, channels), wide), b.convert(dy, wide)
    (*taps, columns), (*gaps, gap) = conv.pixels, window.strides
    steps = (1, *window.rhs_dilation, 1)
    part = largest_divisor(width, _LONGEST_ROW // channels)
    tile = (*[1] * len(rows), part, channels)
    sums = TensorType((1, *taps, part, channels), wide)
    tapped = [spaced(0, count, step) for count, step in zip(taps, gaps, strict=True)]
    shifts = [spaced(column * gap, part, steps[-2]) for column in range(columns)]
    span = (1, *(each.stop for each in tapped), shifts[-1].stop, channels)

    def turn(place: list[Value], *totals: Value) -> list[Value]:
        own = b.broadcast(b.dynamic_slice(dy, place, tile), sums.shape)
        starts = [b.elementwise("multiply", *pair) for pair in zip(place, steps, strict=True)]
        near = b.dynamic_slice(x, starts, span)
        shifted = (b.slice_along(near, dict(enumerate((*tapped, each), 1))) for each in shifts)
        terms = (b.elementwise("multiply", each, own) for each in shifted)
        return [b.elementwise("add", *pair) for pair in zip(totals, terms, strict=True)]

    totals = b.tiled_loop(dy.shape, tile, [b.full(sums, 0)] * columns, turn)
    result = b.stack((b.reduce("add", total, [len(rows)]) for total in totals), len(rows))
    return b.untranspose(b.convert(result, conv.result.dtype), dims.orders[2])
