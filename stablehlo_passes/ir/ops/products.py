"""Matrix products and convolutions."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxlib.mlir.dialects import chlo, stablehlo

from stablehlo_passes.ir.graph import Op, Value
from stablehlo_passes.ir.ops.names import Dims, from_attribute, in_stablehlo
from stablehlo_passes.ir.types import ELEMENT_TYPES, DType


def precision_config(op: Op) -> tuple[str, ...]:
    """As `("DEFAULT", "HIGHEST")`, for a product or a composite that stands for one."""
    options = op.attribute("composite_attributes", {})
    return tuple(op.attribute("precision_config") or options.get("precision_config", ()))


class _TwoOperands(Op):
    @property
    def lhs(self) -> Value:
        return self.operands[0]

    @property
    def rhs(self) -> Value:
        return self.operands[1]

    @property
    @abstractmethod
    def contracted_dims(self) -> tuple[Dims, Dims]: ...

    @property
    def depth(self) -> int:
        """How many terms are summed for each element of the result."""
        return math.prod(self.rhs.shape[dim] for dim in self.contracted_dims[1])

    @property
    def multiplications(self) -> int:
        return self.result.type.size * self.depth

    @property
    def asks_highest_precision(self) -> bool:
        """On a GPU the other two precisions mean the same: TF32 for operands in f32."""
        return "HIGHEST" in precision_config(self)


@dataclass(frozen=True)
class DotDims:
    """The result has the batch dimensions, then the left operand's free ones, then the right's."""

    lhs_batch: Dims
    rhs_batch: Dims
    lhs_contracting: Dims
    rhs_contracting: Dims

    def lhs_free(self, rank: int) -> Dims:
        return tuple(d for d in range(rank) if d not in self.lhs_batch + self.lhs_contracting)

    def rhs_free(self, rank: int) -> Dims:
        return tuple(d for d in range(rank) if d not in self.rhs_batch + self.rhs_contracting)

    @staticmethod
    def of_attribute(raw: Any) -> "DotDims":
        return DotDims(
            tuple(raw.lhs_batching_dimensions),
            tuple(raw.rhs_batching_dimensions),
            tuple(raw.lhs_contracting_dimensions),
            tuple(raw.rhs_contracting_dimensions),
        )

    def to_attribute(self, context: Any) -> Any:
        dims = (self.lhs_batch, self.rhs_batch, self.lhs_contracting, self.rhs_contracting)
        return stablehlo.DotDimensionNumbers.get(*map(list, dims), context=context)


class Dot(_TwoOperands, names=in_stablehlo("dot_general")):
    @cached_property
    def dims(self) -> DotDims:
        raw = self.raw.attributes["dot_dimension_numbers"]
        return DotDims.of_attribute(stablehlo.DotDimensionNumbers(raw))

    @property
    def contracted_dims(self) -> tuple[Dims, Dims]:
        return self.dims.lhs_contracting, self.dims.rhs_contracting

    @property
    def batch_dims(self) -> tuple[Dims, Dims]:
        return self.dims.lhs_batch, self.dims.rhs_batch

    @property
    def free_dims(self) -> tuple[Dims, Dims]:
        return self.dims.lhs_free(self.lhs.rank), self.dims.rhs_free(self.rhs.rank)

    @property
    def algorithm_types(self) -> tuple[DType | None, ...]:
        """The types to which an explicit algorithm rounds the operands and the sum, if any."""
        if "algorithm" not in self.raw.attributes:
            return ()
        raw = stablehlo.DotAlgorithm(self.raw.attributes["algorithm"])
        raw_types = (raw.lhs_precision_type, raw.rhs_precision_type, raw.accumulation_type)
        return tuple(ELEMENT_TYPES.get(str(raw_type)) for raw_type in raw_types)

    @property
    def algorithm_passes(self) -> int:
        """How many products an explicit algorithm adds up, to gain precision."""
        if "algorithm" not in self.raw.attributes:
            return 1
        return int(
            stablehlo.DotAlgorithm(self.raw.attributes["algorithm"]).num_primitive_operations
        )


class RaggedDot(_TwoOperands, names=("chlo.ragged_dot",)):
    """A matmul in which one dimension of the left operand falls into groups of given sizes."""

    DIMS = "ragged_dot_dimension_numbers"

    @cached_property
    def _numbers(self) -> Any:
        return chlo.RaggedDotDimensionNumbers(self.raw.attributes[self.DIMS])

    @property
    def dims(self) -> DotDims:
        return DotDims.of_attribute(self._numbers)

    @property
    def contracted_dims(self) -> tuple[Dims, Dims]:
        return self.dims.lhs_contracting, self.dims.rhs_contracting

    @property
    def sizes(self) -> Value:
        return self.operands[2]

    @property
    def ragged_dim(self) -> int:
        return int(self._numbers.lhs_ragged_dimensions[0])

    @property
    def group_dims(self) -> Dims:
        """The right operand has one, unless the ragged dimension is contracted or a batch."""
        return tuple(self._numbers.rhs_group_dimensions)

    @property
    def labels(self) -> tuple[Dims, Dims, Dims]:
        """As in an einsum, for the operands and the result. Zero stands for the groups."""
        dims, lhs = self.dims, tuple(range(1, self.lhs.rank + 1))
        paired = dims.rhs_batch + dims.rhs_contracting, dims.lhs_batch + dims.lhs_contracting
        shared = {right: lhs[left] for right, left in zip(*paired, strict=True)}
        shared |= dict.fromkeys(self.group_dims, 0)
        rhs = tuple(shared.get(dim, len(lhs) + 1 + dim) for dim in range(self.rhs.rank))
        result = [0] * (self.ragged_dim in dims.lhs_contracting)
        result += (lhs[dim] for dim in dims.lhs_batch + dims.lhs_free(len(lhs)))
        return lhs, rhs, (*result, *(label for label in rhs if label > len(lhs)))

    @property
    def multiplications(self) -> int:
        """As XLA expands it: each row with the matrix of each group."""
        return super().multiplications * (self.sizes.shape[-1] if self.group_dims else 1)


@dataclass(frozen=True)
class ConvDims:
    input_batch: int
    input_feature: int
    input_spatial: Dims
    kernel_input: int
    kernel_output: int
    kernel_spatial: Dims
    output_batch: int
    output_feature: int
    output_spatial: Dims

    @property
    def orders(self) -> tuple[Dims, Dims, Dims]:
        """The transposes that bring the input, the kernel and the result to NHWC, HWIO and NHWC."""
        return (
            (self.input_batch, *self.input_spatial, self.input_feature),
            (*self.kernel_spatial, self.kernel_input, self.kernel_output),
            (self.output_batch, *self.output_spatial, self.output_feature),
        )

    def to_attribute(self, context: Any) -> Any:
        return stablehlo.ConvDimensionNumbers.get(
            *(list(dims) if isinstance(dims, tuple) else dims for dims in vars(self).values()),
            context,
        )


@dataclass(frozen=True)
class Window:
    """A convolution's window. Every field has one entry for each spatial dimension."""

    strides: Dims
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: Dims
    rhs_dilation: Dims
    reversal: tuple[bool, ...]

    def zeros_along(self, dims: Iterable[int]) -> dict[int, tuple[int, int, int]]:
        """The input's padding and dilation, for `Builder.pad_along`, given its spatial `dims`."""
        return {dim: (*self.padding[n], self.lhs_dilation[n] - 1) for n, dim in enumerate(dims)}


class Convolution(_TwoOperands, names=in_stablehlo("convolution")):
    feature_groups = from_attribute("feature_group_count", int)
    batch_groups = from_attribute("batch_group_count", int)

    @cached_property
    def dims(self) -> ConvDims:
        raw = stablehlo.ConvDimensionNumbers(self.raw.attributes["dimension_numbers"])
        return ConvDims(
            raw.input_batch_dimension,
            raw.input_feature_dimension,
            tuple(raw.input_spatial_dimensions),
            raw.kernel_input_feature_dimension,
            raw.kernel_output_feature_dimension,
            tuple(raw.kernel_spatial_dimensions),
            raw.output_batch_dimension,
            raw.output_feature_dimension,
            tuple(raw.output_spatial_dimensions),
        )

    @property
    def contracted_dims(self) -> tuple[Dims, Dims]:
        """The dimensions of the input, and those of the kernel, that are summed over in full."""
        dims = self.dims
        return (dims.input_feature,), (dims.kernel_input, *dims.kernel_spatial)

    @cached_property
    def window(self) -> Window:
        rank = len(self.dims.input_spatial)
        padding = self.attribute("padding")
        pairs = () if padding is None else tuple((low, high) for low, high in padding.tolist())
        return Window(
            self.attribute("window_strides") or (1,) * rank,
            pairs or ((0, 0),) * rank,
            self.attribute("lhs_dilation") or (1,) * rank,
            self.attribute("rhs_dilation") or (1,) * rank,
            self.attribute("window_reversal") or (False,) * rank,
        )

    @property
    def taps(self) -> Dims:
        """The filter's size in each spatial dimension."""
        return tuple(self.rhs.shape[dim] for dim in self.dims.kernel_spatial)

    @property
    def pixels(self) -> Dims:
        """The result's size in each spatial dimension. In a filter's gradient, the filter's."""
        return tuple(self.result.shape[dim] for dim in self.dims.output_spatial)

    @property
    def is_grouped(self) -> bool:
        return self.feature_groups * self.batch_groups > 1

    @property
    def is_pointwise(self) -> bool:
        """Whether it multiplies each pixel with one matrix, and keeps the pixels as they are."""
        window = self.window
        is_plain = {*self.taps, *window.strides, *window.lhs_dilation} == {1}
        return is_plain and not self.is_grouped and not any(map(any, window.padding))


Product = Convolution | Dot
