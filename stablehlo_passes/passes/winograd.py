"""Compute a frozen 3x3 convolution with 16 multiplications for each 2x2 outputs, instead of 36.

    y = A (sum over channels of (G w G') * (B x B')) A'    for each 4x4 tile x of the input

This is Winograd's F(2x2, 3x3), as in Lavin and Gray, "Fast Algorithms for Convolutional Neural
Networks". `freeze` computes G w G' once, and the sum over channels is a batch of 16 matmuls.
Larger tiles would save more, but they let a large pixel spoil outputs whose windows don't hold it.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from stablehlo_passes.analysis.convolutions import channels_last
from stablehlo_passes.backends import cpu_borders
from stablehlo_passes.errors import Cause, Declined, Reason, decline_if_any
from stablehlo_passes.framework.passes import Gain, PassContext, option
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Builder, Value, walls
from stablehlo_passes.ir.ops import Convolution, DotDims
from stablehlo_passes.ir.types import F32, Array, largest_divisor

_A = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], F32)
_B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], F32)
_G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], F32) / 2

_LONGEST_SUM = 192
"""Summed in one run, 512 channels have over twice the error of XLA's convolution."""
_MOST_UNEVEN = 16
"""How many times a filter's strongest tap may exceed its weakest. Trained ResNets reach 10."""
_STRIP_BYTES = 8 << 20
"""For the tiles and their products, which are each four times the image, to stay in the cache."""


@dataclass(frozen=True)
class Winograd(Rule[Convolution]):
    """Compute a 3x3 convolution with known f32 weights in Winograd's form, for a CPU."""

    name = "winograd"
    gain = Gain("{count} convolution{s} computed in Winograd's form")
    exact = False
    root = Convolution

    min_channels: int = option(64, "with fewer, the transforms cost what is saved", minimum=1)

    def is_candidate(self, op: Convolution) -> bool:
        if not op.is_static or op.is_grouped or op.taps != (3, 3) or not op.multiplications:
            return False
        window = op.window
        return (
            {x.dtype for x in (*op.operands, op.result)} == {F32}
            and {*window.strides, *window.lhs_dilation, *window.rhs_dilation} == {1}
            and not any(window.reversal)
        )

    def rewrite(self, op: Convolution, context: PassContext) -> Rewrite | None:
        b, dims = context.rewriter, op.dims
        x_axes, w_axes, y_axes = dims.orders
        shape = _, height, width, outputs = tuple(op.result.shape[axis] for axis in y_axes)
        narrowest = min(_run_length(op.rhs.shape[dims.kernel_input]), outputs)
        if narrowest < self.min_channels:
            return None
        op.require_no_wall()
        if any(context.shardings.splits(x, range(4)) for x in (*op.operands, op.result)):
            raise Declined("the guard against infinities would add communication between devices")
        if (filters := context.constants.array(op.rhs)) is None:
            if context.constants_through_walls.is_from_constants(op.rhs):
                decline_if_any(walls.between((), [op.rhs]))
            raise Declined("its weights are not known: use shp.freeze")
        _require_even_taps(filters.transpose(w_axes))

        (top, bottom), (left, right) = op.window.padding
        low, high = (0, top, left, 0), (0, bottom + height % 2, right + width % 2, 0)
        [x] = b.barrier(b.pad(b.transpose(op.lhs, x_axes), low, high))
        w = b.transpose(op.rhs, w_axes)
        y = _convolve_in_strips(b, x, _transformed_filters(b, w))

        def original() -> Value:
            """With channels last, since XLA:CPU is slow on any other order inside a branch."""
            window = replace(op.window, padding=((0, 0), (0, 0)))
            return b.convolution_like(op, x, w, y.type, channels_last(op), window)

        # An infinity or an overflow anywhere in a tile turns its outputs into NaN or infinities.
        result = b.slice_to(cpu_borders.guarded(b, y, y, original), shape)
        return Rewrite("computed a convolution on 4x4 tiles", b.untranspose(result, y_axes))


def _run_length(channels: int) -> int:
    return largest_divisor(channels, _LONGEST_SUM)


def _require_even_taps(filters: Array) -> None:
    """Each pixel of a window is rounded as if it met the strongest tap, even if its own is zero."""
    energy = np.einsum("hwio,hwio->hwo", filters, filters, dtype=np.float64)
    if not np.isfinite(energy).all():
        raise Declined(Reason("its weights are not finite", Cause.INHERENT))
    # A mask may also cover only some channels. Trained weights have a few zeros by chance at most.
    is_masked = np.sum((filters == 0) & filters.any((0, 1))) >= min(filters.shape[2:])
    if is_masked or (energy.max((0, 1)) > _MOST_UNEVEN**2 * energy.min((0, 1))).any():
        text = "a filter all but ignores some pixels, which would reach its result by rounding"
        raise Declined(Reason(text, Cause.INHERENT))


def _transformed_filters(b: Builder, w: Value) -> Value:
    """A matrix for each of a tile's 16 places, by column and then row, and each run of channels."""
    *_, inputs, outputs = w.shape
    taps = b.reshape(b.transpose(w, (1, 0, 2, 3)), (9, inputs * outputs))
    depth = _run_length(inputs)
    return b.reshape(_times(b, np.kron(_G, _G), taps), (16 * inputs // depth, depth, outputs))


def _convolve_in_strips(b: Builder, x: Value, filters: Value) -> Value:
    """A few images, or a few rows of one, at a time. The last strip may overlap the one before."""
    batch, height, width, inputs = x.shape
    matrices, _, outputs = filters.shape
    rows, columns = height // 2 - 1, width // 2 - 1
    most_rows = max(_STRIP_BYTES // (4 * columns * (16 * inputs + matrices * outputs)), 1)
    down, across = math.ceil(rows / most_rows), math.ceil(batch / max(most_rows // rows, 1))
    if down * across == 1:
        return _convolve(b, x, filters)
    images, lines = math.ceil(batch / across), 2 * math.ceil(rows / down)

    def turn(starts: list[Value], y: Value) -> list[Value]:
        strip = b.dynamic_slice(x, starts, (images, lines + 2, width, inputs))
        return [b.update(y, _convolve(b, strip, filters), starts)]

    zeros = b.full(x.type.with_shape((batch, 2 * rows, 2 * columns, outputs)), 0)
    return b.tiled_loop(zeros.shape, (images, lines, *zeros.shape[2:]), [zeros], turn)[0]


def _convolve(b: Builder, x: Value, filters: Value) -> Value:
    """Without padding, for an NHWC image with even sides."""
    (batch, height, width, _), (matrices, depth, outputs) = x.shape, filters.shape
    rows, columns, runs = height // 2 - 1, width // 2 - 1, matrices // 16
    x = b.transpose(b.reshape(x, (batch, height, width, runs, depth)), (3, 0, 1, 2, 4))
    # Without the barrier, XLA would compute the first transform again for each use in the second.
    [x] = b.barrier(_transformed(b, x, 2))
    tiles = b.reshape(_transformed(b, x, 4), (matrices, batch * rows * columns, depth))
    products = b.dot(tiles, filters, DotDims((0,), (0,), (2,), (1,)), F32)
    products = b.reshape(products, (matrices, batch * rows * columns * outputs))
    y = _times(b, np.kron(_A, _A).repeat(runs, 1), products)  # This also adds up the runs.
    y = b.transpose(b.reshape(y, (2, 2, batch, rows, columns, outputs)), (2, 3, 1, 4, 0, 5))
    return b.reshape(y, (batch, 2 * rows, 2 * columns, outputs))


def _transformed(b: Builder, x: Value, dim: int) -> Value:
    """B times every other run of four along `dim`, in a new first dimension.

    XLA compiles this sum of broadcasts faster than it would a concatenation of the four rows.
    """
    terms = []
    for first, column in enumerate(_B.T):
        part = b.slice_along(x, {dim: range(first, x.shape[dim] - 3 + first, 2)})
        shape = (4, *part.shape)
        signs = b.broadcast(b.constant(column), shape, (0,))
        terms.append(
            b.elementwise("multiply", b.broadcast(part, shape, range(1, len(shape))), signs)
        )
    return reduce(lambda total, term: b.elementwise("add", total, term), terms)


def _times(b: Builder, matrix: Array, x: Value) -> Value:
    return b.dot(b.constant(matrix), x, DotDims((), (), (1,), (0,)), F32)
