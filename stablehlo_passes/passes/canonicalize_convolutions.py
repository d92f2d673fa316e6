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

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.convolutions import (
    CONTROL_FLOW,
    channels_last,
    runs_as_plain_loops_on_cpu,
)
from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends import cpu_borders
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Pass, PassContext, Tuning, option
from stablehlo_passes.framework.reporting.gains import Gain
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.ops import Convolution, Dims, DotDims
from stablehlo_passes.ir.types import BF16, F32, HALF_TYPES

# The library multiplies tiles of channels, and for fewer than these plain loops are as fast, or up
# to 25 times faster. Measured with jax 0.10.2 and 0.11.2 on an AMD EPYC.
_LEAST_CHANNEL_PAIRS = 16
_LEAST_CHANNEL_PAIRS_OTHERWISE = 256
"""In three dimensions, and for types such as f64, the kernels are slower."""
_LEAST_TERMS_IN_A_SUM = 24
_LEAST_WEIGHTS = 288
_LEAST_MULTIPLICATIONS = 1 << 16
_LEAST_MATMUL_INPUTS = 128
"""From here a matrix product measured 1.2 to 1.8 times faster. With fewer channels it can lose."""


@dataclass(frozen=True)
class CanonicalizeConvolutions(Pass):
    """Bring the input, kernel and output of convolutions to NHWC, HWIO and NHWC."""

    name = "canonicalize-convolutions"
    gain = Gain(
        "{count} convolution{s} given a faster form",
        minor="order$",
        inevitable="as fast",
    )
    exact = True
    tuned_by = Tuning()

    only_profitable: bool = option(
        False, "only for a CPU, in loops and branches, and with enough channels for its kernels"
    )
    pointwise_as_matmul: bool = option(
        False, "write a 1x1 convolution in f32 as a matrix product, also outside loops"
    )

    def may_gain(self, survey: Dataflow, target: Target) -> bool:
        has_loops = bool(survey.named(*CONTROL_FLOW))
        return any(
            self._is_for_matmul(op) or (has_loops and op.dims != channels_last(op))
            for op in survey.products
            if isinstance(op, Convolution)
        )

    def _is_for_matmul(self, conv: Convolution) -> bool:
        if not (self.pointwise_as_matmul and conv.is_static and conv.is_pointwise):
            return False
        is_f32 = all(x.dtype == F32 for x in (*conv.operands, conv.result))
        return is_f32 and (not self.only_profitable or _is_faster_as_matmul(conv))

    def run(self, context: PassContext) -> None:
        # Shardings are known only for the original values, so every decision comes first.
        shardings, target = Shardings(context.module), context.target
        values = ConstantValues(given=context.module.frozen_arguments)
        chosen = []
        for op in ops_outside_own_decompositions(context.module):
            if not isinstance(op, Convolution):
                continue
            as_matmul = self._is_for_matmul(op) and not _may_split_channels(op, shardings)
            is_slow = target.is_cpu and runs_as_plain_loops_on_cpu(op)
            if as_matmul or is_slow or (op.dims != channels_last(op) and not self.only_profitable):
                with context.attempt(op):
                    op.require_no_wall()
                    if self.only_profitable and not _fills_the_kernel(op):
                        raise Declined(
                            "the convolution is so small that it is as fast in its own layout"
                        )
                    needs_guard = cpu_borders.needs_guard(op, target, shardings, values)
                    chosen.append((op, as_matmul, is_slow, needs_guard))
        for op, as_matmul, is_slow, needs_guard in chosen:
            if not op.is_erased:
                with context.attempt(op):
                    source, b = op.source, context.rewriter
                    b.replace(op, _rewritten(b, op, as_matmul, is_slow, needs_guard))
                    context.rewritten(_description(as_matmul, is_slow), source)


def _rewritten(
    b: Builder, op: Convolution, as_matmul: bool, is_slow: bool, needs_guard: bool
) -> Value:
    old = op.dims
    x_axes = (old.input_batch, *old.input_spatial, old.input_feature)
    y_axes = (old.output_batch, *old.output_spatial, old.output_feature)
    x = b.transpose(op.lhs, x_axes)
    w = b.transpose(op.rhs, (*old.kernel_spatial, old.kernel_input, old.kernel_output))
    if as_matmul:
        matrix, summed = b.reshape(w, w.shape[-2:]), DotDims((), (), (x.rank - 1,), (0,))
        y = b.dot(x, matrix, summed, F32, precision_of=op)
    else:
        result = op.result.type.with_shape(op.result.shape[axis] for axis in y_axes)
        y = b.convolution_like(op, x, w, result, dims=channels_last(op))
    if is_slow and x.dtype == BF16:
        # XLA:CPU could now fuse it with the next convolution, which in bf16 can give NaN.
        [y] = b.barrier(y)

    def original() -> Value:
        """From the transposed input, so that no image has to be stored in both orders."""
        return b.transpose(b.clone(op, [_transposed_back(b, x, x_axes), op.rhs]).result, y_axes)

    if needs_guard:
        y = cpu_borders.guarded(b, y, w, original)
    return _transposed_back(b, y, y_axes)


def _transposed_back(b: Builder, x: Value, axes: Dims) -> Value:
    return b.transpose(x, map(axes.index, range(len(axes))))


def _description(as_matmul: bool, is_slow: bool) -> str:
    if as_matmul:
        return "wrote a 1x1 convolution as a matrix product"
    reason = ", which XLA:CPU does not do in a loop or a branch" * is_slow
    return f"brought a convolution to channels-last order{reason}"


def _may_split_channels(conv: Convolution, shardings: Shardings) -> bool:
    """XLA then partitions a product in another way than a convolution, and may send more data."""
    try:
        return any(shardings.summed_and_kept_axes(conv)[0])
    except Declined:  # The shardings are unknown.
        return True


def _is_faster_as_matmul(conv: Convolution) -> bool:
    """With channels first, the transposes around the product take most of the gain."""
    dims, last = conv.dims, conv.lhs.rank - 1
    is_wide = conv.rhs.shape[dims.kernel_input] >= _LEAST_MATMUL_INPUTS
    has_pixels = any(conv.lhs.shape[dim] > 1 for dim in dims.input_spatial)
    is_channels_last = dims.input_feature == dims.output_feature == last
    return is_channels_last and is_wide and has_pixels and _fills_the_kernel(conv)


def _fills_the_kernel(conv: Convolution) -> bool:
    dims, kernel = conv.dims, conv.rhs.shape
    inputs, outputs = kernel[dims.kernel_input], kernel[dims.kernel_output] // conv.feature_groups
    terms = inputs * math.prod(conv.taps)
    is_usual = len(conv.taps) < 3 and conv.lhs.dtype in (F32, *HALF_TYPES)
    return (
        inputs * outputs >= (_LEAST_CHANNEL_PAIRS if is_usual else _LEAST_CHANNEL_PAIRS_OTHERWISE)
        and terms >= _LEAST_TERMS_IN_A_SUM
        and terms * outputs >= _LEAST_WEIGHTS
        and terms * conv.result.type.size >= _LEAST_MULTIPLICATIONS
    )
