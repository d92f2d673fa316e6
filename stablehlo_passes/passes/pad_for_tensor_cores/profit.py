"""Where padding pays on a GPU."""

import math

from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir.ops import Convolution, Dims, Product
from stablehlo_passes.ir.types import BF16, F32, HALF_TYPES, is_integer, type_name
from stablehlo_passes.passes.pad_for_tensor_cores.sides import tensors

WIDE_MULTIPLE = 64
"""Rows of this many half-precision elements start on a 128-byte cache line."""
WIDE_FROM = 8 * WIDE_MULTIPLE
"""The shortest side that is padded so far."""

# At worst, a pad or a slice is a kernel of its own that copies its tensor. The product must take
# long enough to win back the launches, and the copies.
_MIN_OPERATIONS = 1e9
_MIN_OPERATIONS_PER_COPIED_BYTE = 128


def require_no_padding_by_xla(op: Product) -> None:
    dtype = op.lhs.dtype
    if isinstance(op, Convolution) and dtype not in (BF16, F32):
        raise Declined(f"padding a convolution in {type_name(dtype)} is left to XLA")
    if dtype not in (*HALF_TYPES, F32) and not is_integer(dtype):
        raise Declined(f"padding a matrix product in {type_name(dtype)} is left to XLA")


def require_gain(op: Product, shapes: list[Dims], target: Target) -> None:
    if target.capability < (80 if op.lhs.dtype in (BF16, F32) else 70):
        raise Declined(f"{target} has no tensor cores for {type_name(op.lhs.dtype)}")
    operations = 2 * op.result.type.size * _terms_per_result(op)
    if operations < _MIN_OPERATIONS:
        raise Declined("the product is too small for padding to pay")
    copied = sum(
        tensor.type.nbytes
        for tensor, shape in zip(tensors(op), shapes, strict=True)
        if shape != tensor.shape
    )
    if operations < _MIN_OPERATIONS_PER_COPIED_BYTE * copied:
        raise Declined("the product is bound by memory, so the padded copies would not pay")


def _terms_per_result(op: Product) -> float:
    if isinstance(op, Convolution):
        taps = op.rhs.type.size / op.rhs.shape[op.dims.kernel_output]
        return taps / math.prod(op.window.lhs_dilation)
    return math.prod(op.lhs.shape[dim] for dim in op.dims.lhs_contracting)
