"""Gather and scatter."""

from dataclasses import dataclass

from jaxlib.mlir.dialects import stablehlo

from stablehlo_passes.ir.graph import Op
from stablehlo_passes.ir.ops.names import Dims, from_attribute, in_stablehlo


@dataclass(frozen=True)
class IndexingDims:
    """The dimension numbers of a gather or a scatter, which mirror each other."""

    window: Dims
    """The dimensions of the result, or of the updates, that run within a window."""
    collapsed: Dims
    """The operand's dimensions that a window leaves out."""
    operand_batch: Dims
    index_batch: Dims
    indexed: Dims
    """For each component of an index, the operand's dimension."""
    index_vector: int


class Gather(Op, names=in_stablehlo("gather")):
    slice_sizes: Dims = from_attribute("slice_sizes", tuple)

    @property
    def dims(self) -> IndexingDims:
        raw = stablehlo.GatherDimensionNumbers(self.raw.attributes["dimension_numbers"])
        return IndexingDims(
            tuple(raw.offset_dims),
            tuple(raw.collapsed_slice_dims),
            tuple(raw.operand_batching_dims),
            tuple(raw.start_indices_batching_dims),
            tuple(raw.start_index_map),
            raw.index_vector_dim,
        )


class Scatter(Op, names=in_stablehlo("scatter")):
    @property
    def dims(self) -> IndexingDims:
        raw = stablehlo.ScatterDimensionNumbers(self.raw.attributes["scatter_dimension_numbers"])
        return IndexingDims(
            tuple(raw.update_window_dims),
            tuple(raw.inserted_window_dims),
            tuple(raw.input_batching_dims),
            tuple(raw.scatter_indices_batching_dims),
            tuple(raw.scattered_dims_to_operand_dims),
            raw.index_vector_dim,
        )
