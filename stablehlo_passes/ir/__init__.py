"""The IR as passes see it. Only this package touches jaxlib's MLIR bindings."""

from stablehlo_passes.ir import partial_sums  # noqa: F401 (it sets `Module.find_partial_sums`)
from stablehlo_passes.ir.builder import Builder
from stablehlo_passes.ir.graph import Block, Module, Op, Value
from stablehlo_passes.ir.locations import Source
from stablehlo_passes.ir.rewriter import Rewriter
from stablehlo_passes.ir.types import TensorType

__all__ = ["Block", "Builder", "Module", "Op", "Rewriter", "Source", "TensorType", "Value"]
