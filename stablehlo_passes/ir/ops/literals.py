"""Ops that take no operand."""

from jaxlib.mlir import ir as mlir

from stablehlo_passes.ir import attributes, constants
from stablehlo_passes.ir.graph import Op
from stablehlo_passes.ir.ops.names import from_attribute, in_stablehlo
from stablehlo_passes.ir.types import Array


class Constant(Op, names=("stablehlo.constant", "sdy.constant")):
    @property
    def array(self) -> Array | None:
        """Read-only; a splat has zero strides. None if the data is elided or a resource."""
        return constants.read(self.raw, self.result.type) if self.result.is_static else None

    @property
    def is_splat(self) -> bool:
        value = attributes.lookup(self.raw, "value")
        if isinstance(value, attributes.Assembly):
            return value.text.startswith("dense<(")
        return bool(getattr(value, "is_splat", False))

    @property
    def is_resource(self) -> bool:
        """Whether the values are elided, or kept in a `dense_resource`."""
        value = attributes.lookup(self.raw, "value")
        is_dense = isinstance(value, mlir.DenseElementsAttr | attributes.Assembly)
        return not is_dense and str(value).startswith("dense_resource")


class Iota(Op, names=in_stablehlo("iota")):
    dim = from_attribute("iota_dimension", int)
