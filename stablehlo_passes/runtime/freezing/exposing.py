"""Exposes work on the weights that the module hides, so that it too can be done once."""

import dataclasses
from functools import cache

from stablehlo_passes.analysis.convolutions import runs_as_plain_loops_on_cpu
from stablehlo_passes.backends import xla_cpu
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Rewriter, Value
from stablehlo_passes.ir.ops import Convert, Convolution, Dims, Reshape
from stablehlo_passes.ir.types import F32, F64, HALF_TYPES, DType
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


def prepare_kernels(rewriter: Rewriter, frozen: FrozenValues, target: Target) -> None:
    """Gives each convolution its kernel in the order and the type that XLA would copy it to."""

    @cache  # Convolutions that share a kernel share its stored copy.
    def prepared(kernel: Value, order: Dims, dtype: DType) -> Value:
        rewriter.insert_where_defined(kernel)
        return rewriter.convert(rewriter.transpose(kernel, order), dtype)

    if target.is_cpu:
        xla_cpu.fence_convolutions(rewriter.module)  # Once widened, they would not be found.
    for conv in rewriter.module.find(Convolution):
        dims = conv.dims
        if target.is_cuda and conv.rhs in frozen and _is_transposed_for_cudnn(conv):
            order = (dims.kernel_output, *dims.kernel_spatial, dims.kernel_input)
            dtype = conv.rhs.dtype
        elif target.is_cpu and frozen.reads_weights(conv.rhs) and _is_widened_on_cpu(conv):
            order, dtype = dims.orders[1], F32
        else:
            continue
        _give_kernel(rewriter, conv, prepared(frozen.origin(conv.rhs), order, dtype), order)


def _is_transposed_for_cudnn(conv: Convolution) -> bool:
    """XLA:GPU would transpose a half-precision kernel to OHWI on every call."""
    # XLA runs a transposed convolution as an input gradient, whose kernel has another order.
    is_transposed = max(conv.window.lhs_dilation, default=1) > 1
    return conv.is_static and conv.rhs.dtype in HALF_TYPES and not is_transposed


def _is_widened_on_cpu(conv: Convolution) -> bool:
    """XLA:CPU would widen a kernel in half precision to f32 and HWIO on every call."""
    # Plain loops take any order, and skip padding that the library would multiply.
    if not conv.is_static or conv.wall or runs_as_plain_loops_on_cpu(conv):
        return False
    is_in_half_precision = {conv.lhs.dtype, conv.rhs.dtype} <= {*HALF_TYPES}
    return is_in_half_precision and conv.result.dtype != F64 and not conv.result.is_partial_sum


def _give_kernel(rewriter: Rewriter, conv: Convolution, kernel: Value, order: Dims) -> None:
    """The same convolution, with a kernel that is its own in that order, and perhaps wider."""
    old, image, result = conv.dims, conv.lhs, conv.result.type
    dims = dataclasses.replace(
        old,
        kernel_input=order.index(old.kernel_input),
        kernel_output=order.index(old.kernel_output),
        kernel_spatial=tuple(map(order.index, old.kernel_spatial)),
    )
    rewriter.insert_before(conv)
    if kernel.dtype != conv.rhs.dtype:
        image, result = rewriter.convert(image, kernel.dtype), result.with_dtype(kernel.dtype)
    y = rewriter.convolution_like(conv, image, kernel, result, dims)
    rewriter.replace(conv, rewriter.convert(y, conv.result.dtype))
    rewriter.commit()
