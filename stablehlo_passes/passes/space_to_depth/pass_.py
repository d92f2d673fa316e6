"""Turn a strided convolution over few channels into a dense one over more.

With stride s, write each tap of the filter as s * a + r. Then

    y[i] = sum over a, r, c of  x[s * (i + a) + r, c] * w[s * a + r, c]

is a convolution of stride 1 over a, whose channels are the pairs (r, c).

Where s does not divide the filter, padding that with zeros would widen each window, and a NaN would
reach outputs that it did not reach. So the blocks overlap instead: 7 taps of stride 2 become the
three blocks 0-2, 2-4 and 4-6, and the weights of taps 2 and 4 are shared out in halves.

The filter's gradient, dw[s * a + r, c] = sum over i of x[s * (i + a) + r, c] * dy[i], reads the
same rearranged x, and its result is rearranged back.
"""

import math
from dataclasses import dataclass

import numpy as np

from stablehlo_passes.analysis.convolutions import is_filter_gradient
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Gain, PassContext, option
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.framework.target import allows_tf32
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.ops import Convolution, Window
from stablehlo_passes.ir.precision import uses_tf32
from stablehlo_passes.ir.types import HALF_TYPES, Array, has_zero, is_float
from stablehlo_passes.passes.space_to_depth.blocks import Axes, Blocks

_TENSOR_CORE_CHANNELS = 8


@dataclass(frozen=True)
class SpaceToDepth(Rule[Convolution]):
    """Turn a strided convolution over few channels, and its filter gradient, into dense ones."""

    name = "space-to-depth"
    gain = Gain("{count} strided convolution{s} made dense")
    exact = False
    root = Convolution

    max_channels: int = option(4, "the most input channels that count as few", minimum=1)

    def is_candidate(self, op: Convolution) -> bool:
        if op.is_static:
            strided = _Strided(op, counts_on_tf32=False)
            return strided.has_blocks and strided.blocks.channels <= self.max_channels
        is_strided = math.prod(op.window.strides) > 1 and not op.is_grouped
        is_known = is_strided and op.rhs.is_static
        return is_known and op.rhs.shape[op.dims.kernel_input] <= self.max_channels

    def rewrite(self, op: Convolution, context: PassContext) -> Rewrite:
        op.require_static()
        strided = _Strided(op, self.only_profitable and context.target.capability >= 80)
        strided.require_support(context.shardings)
        return Rewrite(f"made {strided} dense", strided.build_dense(context.rewriter))


class _Strided:
    """A convolution or a filter gradient, in the model's terms of image, filter and outputs."""

    def __init__(self, conv: Convolution, counts_on_tf32: bool) -> None:
        dims, window = conv.dims, conv.window
        self.conv = conv
        self.is_gradient = is_filter_gradient(conv)
        if self.is_gradient:
            strides = window.rhs_dilation
            self.image_axes = Axes(dims.input_spatial, dims.input_batch)
            self.filter_axes = Axes(dims.output_spatial, dims.output_batch)
            self.outputs = conv.taps
        else:
            strides = window.strides
            self.image_axes = Axes(dims.input_spatial, dims.input_feature)
            self.filter_axes = Axes(dims.kernel_spatial, dims.kernel_input)
            self.outputs = conv.pixels
        in_tf32 = counts_on_tf32 and uses_tf32(conv) and allows_tf32()
        alignment = _TENSOR_CORE_CHANNELS if conv.lhs.dtype in HALF_TYPES or in_tf32 else 1
        self.taps = [self.filter.shape[dim] for dim in self.filter_axes.spatial]
        pairs = list(zip(self.taps, strides, strict=True))
        if is_float(conv.lhs.dtype):
            self.block_taps = tuple(max(k // s, 1) for k, s in pairs)
            sizes = tuple(min(k, s + k % s) for k, s in pairs)
        else:  # Integers have no halves, and no NaN.
            self.block_taps, sizes = tuple(-(-k // s) for k, s in pairs), strides
        self.blocks = Blocks(strides, sizes, conv.lhs.shape[self.image_axes.channel], alignment)

    def __str__(self) -> str:
        kind = "a filter gradient" if self.is_gradient else "a convolution"
        strides = "x".join(map(str, self.blocks.strides))
        return f"{kind} of stride {strides} over {self.blocks.channels} channels"

    @property
    def filter(self) -> Value:
        return self.conv.result if self.is_gradient else self.conv.rhs

    @property
    def has_blocks(self) -> bool:
        tensors = (*self.conv.operands, self.conv.result)
        return math.prod(self.blocks.strides) > 1 and all(x.type.size for x in tensors)

    def require_support(self, shardings: Shardings) -> None:
        conv, window = self.conv, self.conv.window
        if conv.is_grouped:
            raise Declined("the convolution is grouped")
        # In a filter gradient, the model's stride and dilation change places.
        dilation = window.strides if self.is_gradient else window.rhs_dilation
        if max(*window.lhs_dilation, *dilation) > 1:
            raise Declined("the convolution is dilated as well as strided")
        if any(window.reversal):
            raise Declined("the convolution's window is reversed")
        if not all(has_zero(operand.dtype) for operand in conv.operands):
            raise Declined("an operand's type has no zero to pad with")
        can_be_halved = is_float(conv.rhs.dtype) and conv.rhs.dtype.itemsize > 1
        if not self.is_gradient and not can_be_halved and (self._shares() < 1).any():
            raise Declined("the stride does not divide the filter, whose type has no exact halves")
        conv.require_no_wall()
        rearranged = ((conv.lhs, self.image_axes), (self.filter, self.filter_axes))
        if any(shardings.splits(value, axes.all) for value, axes in rearranged):
            raise Declined("rearranging a sharded dimension would add communication")

    def _shares(self) -> Array:
        """For each tap, one over the number of blocks that it lies in."""
        shares = np.ones((1,) * self.filter.rank)
        for i, dim in enumerate(self.filter_axes.spatial):
            blocks, stride = np.zeros(self.taps[i]), self.blocks.strides[i]
            for start in range(0, self.block_taps[i] * stride, stride):
                blocks[start : start + self.blocks.size[i]] += 1
            shares = shares / blocks.reshape([-1 if d == dim else 1 for d in range(shares.ndim)])
        return shares

    def build_dense(self, builder: Builder) -> Value:
        conv, blocks, rank = self.conv, self.blocks, len(self.taps)
        counts = tuple(n + k - 1 for n, k in zip(self.outputs, self.block_taps, strict=True))
        lows = tuple(low for low, _ in conv.window.padding)
        x = blocks.to_depth(builder, conv.lhs, self.image_axes, counts, lows)
        ones, result = (1,) * rank, conv.result.type
        window = Window(ones, ((0, 0),) * rank, ones, ones, (False,) * rank)
        if not self.is_gradient:
            w, shares = conv.rhs, self._shares()
            if (shares < 1).any():
                factors = builder.broadcast(builder.constant(shares.astype(w.dtype)), w.shape)
                w = builder.elementwise("multiply", w, factors)
            w = blocks.to_depth(builder, w, self.filter_axes, self.block_taps, (0,) * rank)
            return builder.convolution_like(conv, x, w, result, window=window)
        deep = result.with_shape(
            self.filter_axes.resize(result.shape, self.block_taps, blocks.depth)
        )
        gradient = builder.convolution_like(conv, x, conv.rhs, deep, window=window)
        return blocks.to_space(builder, gradient, self.filter_axes, tuple(self.taps))
