"""How coarsely ops round."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes

from stablehlo_passes.ir import locations, traits, types
from stablehlo_passes.ir.graph import Op, Value
from stablehlo_passes.ir.ops import Convolution, Dot
from stablehlo_passes.ir.types import DType

IS_MIXED = "stablehlo_passes.mixed_precision"
"""An attribute of a module whose precision has been lowered."""


class Origin(NamedTuple):
    """Finds an op again in another copy of its module, even after inlining.

    Layers that run the same line of code on tensors of one size have the same origin.
    """

    name: str
    frame: locations.Source | None
    sizes: tuple[int, ...]

    @staticmethod
    def of(op: Op) -> "Origin":
        sizes = tuple(result.type.size for result in op.results if result.is_static)
        return Origin(op.name, locations.innermost_frame(op.raw.location), sizes)


@dataclass(frozen=True)
class Rounding:
    """What a rewrite rounds to `dtype` although the original may not. `check` allows for it."""

    dtype: DType
    operands_of: frozenset[Origin]
    results_of: frozenset[Origin]

    @staticmethod
    def to(
        dtype: DType, *, operands_of: Iterable[Op] = (), results_of: Iterable[Op] = ()
    ) -> "Rounding":
        """The ops are those that the rewrite replaces, and must not be erased yet."""
        return Rounding(
            dtype, frozenset(map(Origin.of, operands_of)), frozenset(map(Origin.of, results_of))
        )


def epsilon(dtype: DType) -> float:
    """The spacing of the type's numbers at 1; zero for integers."""
    return float(ml_dtypes.finfo(dtype).eps) if types.is_float(dtype) or dtype.kind == "c" else 0.0


def uses_tf32(op: Op) -> bool:
    """Whether it is a product whose f32 operands a GPU may round to TF32."""
    if op.short_name not in traits.PRODUCTS or not any(has_type(x, types.F32) for x in op.operands):
        return False
    return not (isinstance(op, Dot | Convolution) and op.asks_highest_precision)


def has_type(value: Value, *dtypes: DType) -> bool:
    return value.is_static and value.dtype in dtypes
