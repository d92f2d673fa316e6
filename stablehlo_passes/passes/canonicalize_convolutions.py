"""Bring convolutions to channels-last order.

    conv(x, w)  ==  transpose(conv_nhwc_hwio(transpose(x), transpose(w)))

XLA:CPU has fast kernels for that order alone, and converts to it only outside loops and branches.
So inside one, a channels-first convolution, and the gradient of any, runs tens of times slower.
`simplify` cancels the transposes between layers.

In that order a 1x1 convolution is a matrix product, for which XLA:CPU's kernels are faster still
if there are many channels.
"""

import math
from dataclasses import dataclass

from stablehlo_passes.analysis.convolutions import (
    channels_last,
    runs_as_plain_loops_on_cpu,
)
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends import cpu_borders
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Gain, PassContext, option
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.ops import Convolution, DotDims
from stablehlo_passes.ir.types import BF16, F32


@dataclass(frozen=True)
class CanonicalizeConvolutions(Rule[Convolution]):
    """Bring the input, kernel and output of convolutions to NHWC, HWIO and NHWC."""

    name = "canonicalize-convolutions"
    gain = Gain("{count} convolution{s} given a faster form")
    exact = True
    root = Convolution

    pointwise_as_matmul: bool = option(
        False, "write a 1x1 convolution in f32 as a matrix product, also outside loops"
    )

    def is_candidate(self, op: Convolution) -> bool:
        return op.dims != channels_last(op) or self._is_for_matmul(op)

    def rewrite(self, op: Convolution, context: PassContext) -> Rewrite | None:
        as_matmul = self._is_for_matmul(op) and not _may_split_channels(op, context.shardings)
        is_slow = context.target.is_cpu and runs_as_plain_loops_on_cpu(op)
        # Anywhere else XLA changes the order itself.
        if not (as_matmul or is_slow) and (self.only_profitable or op.dims == channels_last(op)):
            return None
        op.require_no_wall()
        needs_guard = is_slow and cpu_borders.needs_guard(op, context)
        result = _rewritten(context.rewriter, op, as_matmul, is_slow, needs_guard)
        if as_matmul:
            return Rewrite("wrote a 1x1 convolution as a matrix product", result)
        done = "brought a convolution to channels-last order"
        reason = ", which XLA:CPU does not do in a loop or a branch" * is_slow
        return Rewrite(done + reason, result, is_clean_up=not is_slow)

    def _is_for_matmul(self, conv: Convolution) -> bool:
        is_pointwise = self.pointwise_as_matmul and conv.is_static and conv.is_pointwise
        return is_pointwise and all(x.dtype == F32 for x in (*conv.operands, conv.result))


def _rewritten(
    b: Builder, op: Convolution, as_matmul: bool, is_slow: bool, needs_guard: bool
) -> Value:
    x_axes, w_axes, y_axes = op.dims.orders
    x, w = b.transpose(op.lhs, x_axes), b.transpose(op.rhs, w_axes)
    if as_matmul:
        matrix, summed = b.reshape(w, w.shape[-2:]), DotDims((), (), (x.rank - 1,), (0,))
        y = b.dot(x, matrix, summed, F32, precision_of=op)
    else:
        result = op.result.type.with_shape(op.result.shape[axis] for axis in y_axes)
        y = b.convolution_like(op, x, w, result, dims=channels_last(op))
    if is_slow and x.dtype == BF16:
        # XLA:CPU could now fuse it with the next convolution, which in bf16 can give NaN.
        [y] = b.barrier(y)

    def as_rows(images: Value) -> Value:
        """Or the slow branch would choose their layout, and the fast one pay for transposes."""
        if not images.is_static:
            return images
        return b.reshape(images, (images.shape[0], math.prod(images.shape[1:])))

    def original() -> Value:
        """From the transposed input, so that no image has to be stored in both orders."""
        slow = b.clone(op, [b.untranspose(x, x_axes), op.rhs]).result
        return as_rows(b.transpose(slow, y_axes))

    if needs_guard:
        y = b.reshape(cpu_borders.guarded(b, as_rows(y), w, original), y.shape)
    return b.untranspose(y, y_axes)


def _may_split_channels(conv: Convolution, shardings: Shardings) -> bool:
    """XLA then partitions a product in another way than a convolution, and may send more data."""
    try:
        return any(shardings.summed_and_kept_axes(conv)[0])
    except Declined:  # The shardings are unknown.
        return True
