"""Write a convolution as a matmul on its patches, or a 3-D one as a 2-D one on stacked planes.

    y[i, o] = sum over taps t and channels c of  x[stride * i + t, c] * w[t, c, o]

XLA:CPU runs a grouped convolution one group at a time, and is slow on 3-D ones, on the gradients
of filters, and on large filters. Its matmuls are fast. The patches take as much memory as the input
times the number of taps, so they don't pay for a plain 2-D convolution of a large image.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, Layout, common
from stablehlo_passes.analysis.convolutions import is_depthwise, is_filter_gradient
from stablehlo_passes.analysis.cost import Change
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.analysis.pricing.libraries import (
    joining_seconds,
    patches_seconds,
    repacks_large_filter,
)
from stablehlo_passes.backends import cpu_borders, cpu_filter_gradients
from stablehlo_passes.errors import Cause, Declined, Reason
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.builder import spaced
from stablehlo_passes.ir.ops import ConvDims, Convolution, Dims, DotDims, Window
from stablehlo_passes.ir.types import BF16, F32, F64, HALF_TYPES

_MOST_SLICES = 49
_MOST_JOINED = 8
"""XLA:CPU joins more slices than this several times more slowly."""
_CHEAP_PLANES = 3
_MOST_BYTES = 1 << 29
_NHWC = ConvDims(0, 3, (1, 2), 2, 3, (0, 1), 0, 3, (1, 2))


@dataclass(frozen=True)
class MultiplyPatches(Rule[Convolution]):
    """Write a grouped convolution or a filter's gradient as a matmul, and a 3-D one as 2-D."""

    name = "multiply-patches"
    gain = Gain("{count} convolution{s} computed on patches")
    exact = False
    root = Convolution

    def is_candidate(self, op: Convolution) -> bool:
        if not op.is_static or is_depthwise(op) or not op.taps or any(op.window.reversal):
            return False
        has_floats = all(x.dtype in (*HALF_TYPES, F32, F64) for x in (*op.operands, op.result))
        is_slow = op.is_grouped or len(op.taps) == 3 or is_filter_gradient(op)
        return has_floats and (is_slow or repacks_large_filter(op)) and op.multiplications > 0

    def rewrite(self, op: Convolution, context: PassContext) -> Rewrite | None:
        b, shardings = context.rewriter, context.shardings
        is_whole = not any(shardings.splits(x, range(x.rank)) for x in (*op.operands, op.result))
        if is_whole and cpu_filter_gradients.copies_less_than_patches(op):
            return _shifting_both_operands(b, op)
        folded = 1 if len(op.taps) == 3 and not op.is_grouped else len(op.taps)
        counts = list(map(min, op.taps[:folded], op.pixels))
        slices = math.prod(counts)
        if slices > _MOST_SLICES or max(counts) > _MOST_JOINED:
            return None
        if (nbytes := slices * op.lhs.type.nbytes) > _MOST_BYTES:
            raise Declined(
                Reason(f"its patches would take up to {nbytes >> 20} MiB", Cause.NO_GAIN)
            )
        op.require_no_wall()
        if any(shardings.splits(x, dims) for x, dims in _all_but_the_model_s_batch(op)):
            raise Declined("patches of sharded images or channels might add communication")
        needs_guard = cpu_borders.needs_guard(op, context)
        result = _Patches(LabelledBuilder(b), op, folded).convolve()
        if needs_guard:
            result = cpu_borders.guarded(b, result, op.rhs, lambda: b.clone(op, op.operands).result)
        is_matmul = folded == len(op.taps)
        form = "a matmul" if is_matmul else "a 2-D convolution"
        gathering = Change(
            0, patches_seconds(op, folded) if slices > (1 if is_matmul else _CHEAP_PLANES) else 0
        )
        return Rewrite(f"wrote a convolution as {form} on its patches", result, unseen=gathering)


def _shifting_both_operands(b: Builder, op: Convolution) -> Rewrite:
    op.require_no_wall()
    fast = cpu_filter_gradients.as_matmul(b, op)
    result = cpu_borders.guarded(b, fast, fast, lambda: cpu_borders.in_a_branch(b, op))
    is_cached = cpu_filter_gradients.strip_of(op) is not None
    joining = Change(0, joining_seconds(cpu_filter_gradients.copied_elements(op), is_cached))
    return Rewrite(
        "wrote a filter's gradient as a matmul on shifted copies", result, unseen=joining
    )


def _all_but_the_model_s_batch(op: Convolution) -> Iterator[tuple[Value, set[int]]]:
    dims = op.dims
    batches = [dims.input_batch, None, dims.output_batch]
    if is_filter_gradient(op):
        batches = [dims.input_feature, dims.kernel_input, None]
    for x, batch in zip((*op.operands, op.result), batches, strict=True):
        yield x, {dim for dim in range(x.rank) if dim != batch}


class _Patches:
    """The first `folded` spatial dimensions join the batch, and their taps the channels."""

    def __init__(self, b: LabelledBuilder, op: Convolution, folded: int) -> None:
        self._b, self._op, self._folded = b, op, folded
        dims, count = op.dims, op.feature_groups * op.batch_groups
        self._groups = Axis(count, "group")
        self._batch = Axis(op.result.shape[dims.output_batch], "batch")
        self._inputs = Axis(op.rhs.shape[dims.kernel_input], "input")
        self._outputs = Axis(op.rhs.shape[dims.kernel_output] // count, "output")
        self._taps = tuple(Axis(size, "tap") for size in op.taps)
        self._pixels = tuple(Axis(size, "pixel") for size in op.pixels)

    def convolve(self) -> Value:
        b, op, dims, folded = self._b, self._op, self._op.dims, self._folded
        groups, outputs, channels = (self._groups,), (self._outputs,), (self._groups, self._outputs)
        x, image = self._unfolded_input()
        held = {dims.kernel_input: (self._inputs,), dims.kernel_output: channels}
        w = Labelled(op.rhs, _layout(held, dims.kernel_spatial, self._taps))
        rows = common(x.axes, (self._batch, *self._pixels[:folded]))
        summed = common(x.axes, (self._inputs, *self._taps[:folded]))
        if image:
            lhs = b.arrange(x, (groups + rows, *spread(image), summed))
            rhs = b.arrange(w, (*spread(self._taps[1:]), summed, channels))
            layout = (rows, *spread(self._pixels[1:]), channels)
            window = Window(*(each[1:] for each in astuple(op.window)))
            result = b.tensor_type(layout, op.result.dtype)
            y = b.plain.convolution_like(op, lhs, rhs, result, _NHWC, window)
            if lhs.dtype == BF16:  # XLA:CPU could fuse it with the next, which can give NaN.
                [y] = b.plain.barrier(y)
        else:
            sides = (summed, rows) if is_filter_gradient(op) else (rows, summed)
            lhs, rhs = b.arrange(x, (groups, *sides)), b.arrange(w, (groups, summed, outputs))
            if op.result.dtype.itemsize > lhs.dtype.itemsize:  # Before jax 0.12 it has no kernel.
                lhs, rhs = (b.plain.convert(each, op.result.dtype) for each in (lhs, rhs))
            numbers = DotDims((0,), (0,), (1 + sides.index(summed),), (1,))
            y, layout = b.plain.dot(lhs, rhs, numbers, op.result.dtype, op), (groups, rows, outputs)
        held = {dims.output_batch: (self._batch,), dims.output_feature: channels}
        return b.arrange(Labelled(y, layout), _layout(held, dims.output_spatial, self._pixels))

    def _unfolded_input(self) -> tuple[Labelled, Axes]:
        """With the axes of the spatial dimensions that remain."""
        b, op, dims, window = self._b, self._op, self._op.dims, self._op.window
        padded = b.plain.pad_along(op.lhs, window.zeros_along(dims.input_spatial[: self._folded]))
        image = tuple(Axis(padded.shape[dim], "image") for dim in dims.input_spatial)
        held: dict[int, Axes] = {
            dims.input_batch: (self._batch,),
            dims.input_feature: (self._inputs,),
        }
        grouped = dims.input_batch if op.batch_groups > 1 else dims.input_feature
        held[grouped] = (self._groups, *held[grouped])
        # The model's channels stay last. In a filter's gradient, those are the op's batch.
        outer, inner = (self._batch, self._inputs)[:: -1 if is_filter_gradient(op) else 1]
        x = Labelled(padded, _layout(held, dims.input_spatial, image))
        x = b.arranged(x, spread((self._groups, outer, *image, inner)))
        for n in reversed(range(self._folded)):
            steps = {self._pixels[n]: window.strides[n], self._taps[n]: window.rhs_dilation[n]}
            x = _unfolded(b.plain, x, image[n], steps, place=2 + len(image))
        return x, image[self._folded :]


def _layout(held: Mapping[int, Axes], spatial: Dims, axes: Axes) -> Layout:
    held = {**held, **dict(zip(spatial, spread(axes), strict=True))}
    return tuple(held[dim] for dim in range(len(held)))


def _unfolded(
    b: Builder, x: Labelled, image: Axis, steps: Mapping[Axis, int], place: int
) -> Labelled:
    """Of the pixels and the taps, the more take the image's place, and the fewer go to `place`."""
    few, many = sorted(steps, key=lambda axis: axis.size)
    dim, firsts = x.axes.index(image), spaced(0, few.size, steps[few])
    parts = (b.slice_along(x.value, {dim: spaced(n, many.size, steps[many])}) for n in firsts)
    axes = [many if axis is image else axis for axis in x.axes]
    return Labelled(b.stack(parts, place), spread((*axes[:place], few, *axes[place:])))
