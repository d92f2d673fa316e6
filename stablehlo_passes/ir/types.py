"""Tensor types, with NumPy dtypes as their element types."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir as mlir
from numpy.typing import NDArray

T = TypeVar("T")
DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
HALF_TYPES = (BF16, F16)

_SMALL_FLOATS = (
    "4E2M1FN 6E2M3FN 6E3M2FN 8E3M4 8E4M3 8E4M3FN 8E4M3FNUZ 8E4M3B11FNUZ 8E5M2 8E5M2FNUZ 8E8M0FNU"
)
_FLOATS: dict[str, DType] = {"bf16": BF16, "f16": F16, "f32": F32, "f64": F64} | {
    f"f{name}": np.dtype(getattr(ml_dtypes, f"float{name[0]}_{name[1:].lower()}"))
    for name in _SMALL_FLOATS.split()
}
_INTEGERS: dict[str, DType] = {
    f"{sign}i{bits}": np.dtype(getattr(ml_dtypes if bits < 8 else np, f"{sign}int{bits}"))
    for sign in ("", "u")
    for bits in (2, 4, 8, 16, 32, 64)
}
ELEMENT_TYPES: dict[str, DType] = {
    "i1": BOOL,
    **_INTEGERS,
    **_FLOATS,
    "complex<f32>": np.dtype(np.complex64),
    "complex<f64>": np.dtype(np.complex128),
}
_NAMES = {dtype: name for name, dtype in ELEMENT_TYPES.items()}


def type_name(dtype: DType) -> str:
    """MLIR's spelling, such as `bf16`."""
    return _NAMES[dtype]


def is_float(dtype: DType) -> bool:
    return _NAMES[dtype] in _FLOATS


def is_integer(dtype: DType) -> bool:
    return _NAMES[dtype] in _INTEGERS


def holds(wide: DType, narrow: DType) -> bool:
    """Whether `wide` is `narrow`, or an f32 or f64 that has every value of that float type."""
    is_wider = wide in (F32, F64) and is_float(narrow) and wide.itemsize > narrow.itemsize
    return is_wider or wide == narrow


def accumulator_of(dtype: DType) -> DType:
    """The type in which a long sum is added up: f32 for any narrower float."""
    return F32 if holds(F32, dtype) else dtype


def has_zero(dtype: DType) -> bool:
    return _NAMES[dtype] != "f8E8M0FNU"


def largest_divisor(number: int, limit: int) -> int:
    """At most `limit`, unless that is under one."""
    return max((n for n in range(1, min(number, limit) + 1) if number % n == 0), default=1)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def with_entry(entries: Sequence[T], dim: int, entry: T) -> tuple[T, ...]:
    return (*entries[:dim], entry, *entries[dim + 1 :])


def long_axes(shape: Iterable[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def bit_width(dtype: DType) -> int:
    if is_float(dtype):
        return int(ml_dtypes.finfo(dtype).bits)
    if is_integer(dtype):
        return int(ml_dtypes.iinfo(dtype).bits)
    return 1 if dtype == BOOL else 8 * dtype.itemsize


@dataclass(frozen=True)
class TensorType:
    """A tensor of a static shape."""

    shape: tuple[int, ...]
    dtype: DType

    def __str__(self) -> str:
        return "x".join([*map(str, self.shape), type_name(self.dtype)])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Iterable[int]) -> "TensorType":
        return TensorType(tuple(shape), self.dtype)

    def with_dtype(self, dtype: DType) -> "TensorType":
        return TensorType(self.shape, dtype)


def from_mlir(raw: Any) -> TensorType | None:
    """None for tokens, tuples, dynamic shapes and quantized elements."""
    if not isinstance(raw, mlir.RankedTensorType) or not raw.has_static_shape:
        return None
    dtype = ELEMENT_TYPES.get(str(raw.element_type))
    if dtype is None or raw.encoding is not None:
        return None
    return TensorType(tuple(raw.shape), dtype)


def element_type_of(raw: Any) -> DType | None:
    return ELEMENT_TYPES.get(str(raw.element_type)) if isinstance(raw, mlir.ShapedType) else None


def to_mlir(tensor: TensorType, context: Any) -> Any:
    return mlir.Type.parse(f"tensor<{tensor}>", context)
