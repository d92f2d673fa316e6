"""A 2-D filter's gradient as one matmul, for a CPU.

    dw[a, b, i, o] = sum over images and pixels of  x[h, w + b, i] * dy[h - a, w, o]

The sum is over all pixels, so shifting dy down equals shifting x up. Three shifts of each then give
a 3x3 filter's nine taps, where patches would copy x nine times. Large images go through a loop in
strips, whose shifted copies stay in the cache.

An infinity in either operand meets the zeros that pad the other, so the result needs a guard.
"""

from collections.abc import Sequence

from stablehlo_passes.analysis.convolutions import is_filter_gradient
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.builder import spaced
from stablehlo_passes.ir.ops import Convolution, DotDims
from stablehlo_passes.ir.types import F32, F64, largest_divisor

_MOST_SHIFTS = 7
_FEWEST_PIXELS, _MOST_PIXELS = 1024, 4096
"""In a strip. With fewer, adding up the strips' results costs more than the cache saves."""


def copies_less_than_patches(op: Convolution) -> bool:
    if op.is_grouped or len(op.taps) != 2 or not is_filter_gradient(op):
        return False
    down, across = op.pixels
    is_dense = op.window.lhs_dilation[0] == op.window.rhs_dilation[0] == 1
    is_less = copied_elements(op) < down * across * op.lhs.type.size
    fits_f32 = F64 not in (x.dtype for x in (*op.operands, op.result))
    return is_dense and is_less and fits_f32 and max(down, across) <= _MOST_SHIFTS


def copied_elements(op: Convolution) -> int:
    down, across = op.pixels
    return across * op.lhs.type.size + down * op.rhs.type.size


def strip_of(op: Convolution) -> tuple[int, int] | None:
    """The images and the lines of each in a strip. None if there is no loop."""
    batch, height = (op.lhs.shape[x] for x in (op.dims.input_feature, op.dims.input_spatial[0]))
    width = op.taps[1]
    lines = largest_divisor(height, _MOST_PIXELS // width)
    images = largest_divisor(batch, _MOST_PIXELS // (lines * width))
    is_whole = (images, lines) == (batch, height)
    return None if is_whole or images * lines * width < _FEWEST_PIXELS else (images, lines)


def as_matmul(b: Builder, op: Convolution) -> Value:
    """In such a convolution, the features are the model's batch, and the batch its channels."""
    dims, window, (down, across) = op.dims, op.window, op.pixels
    x = b.transpose(op.lhs, (dims.input_feature, *dims.input_spatial, dims.input_batch))
    dy = b.transpose(op.rhs, (dims.kernel_input, *dims.kernel_spatial, dims.kernel_output))
    (batch, height, _, inputs), (_, taps, width, outputs) = x.shape, dy.shape
    (top, _), reach = window.padding[0], (down - 1) * window.strides[0]
    x = b.pad_along(b.convert(x, F32), {2: window.zeros_along((1, 2))[2]})
    dy = b.pad_along(b.convert(dy, F32), {1: (reach - top, height + top - taps, 0)})

    def product(x: Value, dy: Value) -> Value:
        columns = spaced(0, across, window.strides[1])
        lines = range(reach, -1, -window.strides[0])
        lhs = _shifts_side_by_side(b, x, 2, columns, width, window.rhs_dilation[1])
        rhs = _shifts_side_by_side(b, dy, 1, lines, x.shape[1], 1)
        return b.dot(lhs, rhs, DotDims((), (), (0,), (0,)), F32, op)

    if (strip := strip_of(op)) is None:
        total = product(x, dy)
    else:
        images, lines = strip

        def turn(starts: list[Value], total: Value) -> list[Value]:
            x_part, dy_part = (
                b.dynamic_slice(each, [*starts, 0, 0], (images, length, *each.shape[2:]))
                for each, length in ((x, lines), (dy, lines + reach))
            )
            return [b.elementwise("add", total, product(x_part, dy_part))]

        zeros = b.full(x.type.with_shape((across * inputs, down * outputs)), 0)
        [total] = b.tiled_loop((batch, height), strip, [zeros], turn)
    total = b.convert(b.reshape(total, (across, inputs, down, outputs)), op.result.dtype)
    rows, columns = dims.output_spatial
    return b.untranspose(total, (columns, dims.output_batch, rows, dims.output_feature))


def _shifts_side_by_side(
    b: Builder, x: Value, dim: int, firsts: Sequence[int], length: int, step: int
) -> Value:
    """A row for each pixel, with the channels of each shift along `dim`."""
    shifts = (b.slice_along(x, {dim: spaced(first, length, step)}) for first in firsts)
    joined, channels = b.stack(shifts, 3), len(firsts) * x.shape[3]
    return b.reshape(joined, (joined.type.size // channels, channels))
