"""How XLA will spread each value over devices."""

from collections.abc import Iterable
from functools import cached_property

from stablehlo_passes.errors import Declined
from stablehlo_passes.io.outlining import SHARDINGS_UNKNOWN
from stablehlo_passes.ir import Module, Op, Value, sharding
from stablehlo_passes.ir.ops import Function, Product, While
from stablehlo_passes.ir.sharding import Mesh, MeshAxis, Sharding


class Shardings:
    """Infers them once, at the first question, for the values that the module has then."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def of(self, value: Value) -> Sharding | None:
        """None if nothing shards the value. Declines if the module does not tell."""
        if self._module.partitions == 1 and not self._module.attribute(SHARDINGS_UNKNOWN):
            return None
        if isinstance(self._inferred, str):
            raise Declined(self._inferred)
        return self._inferred.get(value)

    def splits(self, value: Value, dims: Iterable[int]) -> bool:
        """Whether one of those dimensions is spread over several devices."""
        return bool(self.axes(value, dims))

    def axes(self, value: Value, dims: Iterable[int]) -> set[str]:
        """The names of the mesh axes over which those dimensions are spread."""
        if value.producer is None and isinstance(loop := value.block.owner, While):
            value = loop.results[value.index]
        own = self.of(value)
        return (
            {axis.name for dim in dims for axis in own.dims[dim] if axis.size > 1} if own else set()
        )

    def summed_and_kept_axes(self, product: Product) -> tuple[list[set[str]], list[set[str]]]:
        """For each operand, the `axes` of its contracted dimensions, and those of its others."""
        sides = list(zip(product.operands, product.contracted_dims, strict=True))
        summed = [self.axes(x, dims) for x, dims in sides]
        return summed, [self.axes(x, set(range(x.rank)) - set(dims)) for x, dims in sides]

    def automatic_axes(self, op: Op) -> tuple[Mesh, tuple[MeshAxis, ...]] | None:
        """The mesh axes over which XLA would partition `op`, or None if there are none."""
        own = self.of(op.result)
        if self._module.partitions == 1:
            return None
        mesh = own.mesh if own else self._any_mesh
        manual = sharding.enclosing_manual_axes(op)
        if mesh is None or all(axis.name in manual or axis.size == 1 for axis in mesh.axes):
            return None
        return mesh, tuple(axis for axis in mesh.axes if axis.name not in manual)

    @cached_property
    def _any_mesh(self) -> Mesh | None:
        assert isinstance(self._inferred, dict)
        return next((each.mesh for each in self._inferred.values() if each.mesh.axes), None)

    @cached_property
    def _inferred(self) -> dict[Value, Sharding] | str:
        """The shardings, or why they are unknown."""
        if self._module.attribute(SHARDINGS_UNKNOWN):
            return (
                "shardings can't be seen from under an outer jit; optimize the outermost function"
            )
        if any(map(_has_gspmd_sharding, self._module.body.walk())):
            return "the module is sharded for GSPMD; turn jax_use_shardy_partitioner on"
        inferred = sharding.propagate(self._module)
        return "the module's shardings can't be propagated" if inferred is None else inferred


def _has_gspmd_sharding(op: Op) -> bool:
    names = op.signature_attributes if isinstance(op, Function) else op.attribute_names
    return "mhlo.sharding" in names
