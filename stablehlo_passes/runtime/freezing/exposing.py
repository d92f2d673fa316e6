"""Exposes work on the weights that the module hides, so that it too can be done once."""

import dataclasses

from stablehlo_passes.ir import Rewriter
from stablehlo_passes.ir.ops import Convert, Convolution, Reshape
from stablehlo_passes.ir.types import HALF_TYPES
from stablehlo_passes.runtime.freezing.splitting import FrozenValues


def convert_stacked_weights_whole(rewriter: Rewriter, frozen: FrozenValues) -> None:
    """convert(weights[i]) == convert(weights)[i], as in a scan over layers."""
    for convert in rewriter.module.find(Convert):
        if not convert.is_static or convert.wall or convert.result in frozen:
            continue
        source = convert.operand
        picked = (
            source.producer.operand if isinstance(source.producer, Reshape) else source
        ).producer
        if picked is None or picked.short_name != "dynamic_slice" or picked.wall:
            continue
        stack, *indices = picked.operands
        dtype = convert.result.dtype
        if frozen.reads_weights(stack) and dtype.itemsize < stack.dtype.itemsize:
            rewriter.insert_before(convert)
            operands = [rewriter.convert(stack, dtype), *indices]
            layer = rewriter.clone(picked, operands, [picked.result.type.with_dtype(dtype)])
            rewriter.replace(convert, rewriter.reshape(layer.result, source.shape))
            rewriter.commit()


def transpose_kernels_for_cudnn(rewriter: Rewriter, frozen: FrozenValues) -> None:
    """XLA:GPU would transpose each half-precision kernel to OHWI on every call."""
    for conv in rewriter.module.find(Convolution):
        if not conv.is_static or conv.rhs not in frozen or conv.rhs.dtype not in HALF_TYPES:
            continue
        # XLA runs a transposed convolution as an input gradient, whose kernel has another order.
        if max(conv.window.lhs_dilation, default=1) > 1:
            continue
        dims, last = conv.dims, conv.rhs.rank - 1
        rewriter.insert_before(conv)
        order = (dims.kernel_output, *dims.kernel_spatial, dims.kernel_input)
        kernel = rewriter.transpose(conv.rhs, order)
        dims = dataclasses.replace(
            dims, kernel_output=0, kernel_spatial=tuple(range(1, last)), kernel_input=last
        )
        result = rewriter.convolution_like(conv, conv.lhs, kernel, conv.result.type, dims)
        rewriter.replace(conv, result)
        rewriter.commit()
