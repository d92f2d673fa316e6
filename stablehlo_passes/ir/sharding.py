"""Shardy's attributes and ops."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeGuard

from jaxlib.mlir import ir as mlir
from jaxlib.mlir import passmanager
from jaxlib.mlir.dialects import sdy

from stablehlo_passes.ir import annotations
from stablehlo_passes.ir.attributes import Assembly
from stablehlo_passes.ir.builder import BodyBuilder, Builder
from stablehlo_passes.ir.graph import Module, Op, Use, Value
from stablehlo_passes.ir.ops import Function, RaggedDot
from stablehlo_passes.ir.partial_sums import names_reduction
from stablehlo_passes.ir.types import TensorType
from stablehlo_passes.ir.walks import source_of, uses_after

_SHARDING = "sdy.sharding"
_TAG = "stablehlo_passes.op"


@dataclass(frozen=True)
class MeshAxis:
    name: str
    size: int
    is_whole: bool = True
    """False for a part of the mesh's axis."""


@dataclass(frozen=True)
class Mesh:
    axes: tuple[MeshAxis, ...]
    reference: str
    """How a sharding refers to it: by its symbol, or by spelling it out."""


Dims = tuple[tuple[MeshAxis, ...], ...]
"""For each dimension of a tensor, the axes that shard it, major first."""


@dataclass(frozen=True)
class Sharding:
    mesh: Mesh
    dims: Dims


def propagate(module: Module) -> dict[Value, Sharding] | None:
    """The shardings that XLA will infer, found on a copy. None if Shardy rejects the module."""
    ops = module.body.walk()
    holder = mlir.Module.create(mlir.Location.unknown(module.context))
    for name, attribute in module.raw.operation.attributes.items():
        holder.operation.attributes[name] = attribute
    for op in module.body.ops:
        op.raw.clone(ip=mlir.InsertionPoint(holder.body))
    for index, op in enumerate(Module(holder).body.walk()):
        op.set_attribute(_TAG, index)
        if isinstance(op, RaggedDot) and op.is_static:
            op.set_attribute("sdy.sharding_rule", _rule_of(op))
    try:
        pipeline = "builtin.module(sdy-propagation-pipeline)"
        passmanager.PassManager.parse(pipeline, module.context).run(holder.operation)
    except mlir.MLIRError:
        return None

    copy, read = Module(holder), cache(partial(_read, destination=module))
    shardings = {}
    for op in copy.body.walk():
        if (index := op.attribute(_TAG)) is not None:
            for value, raw in _annotations(op, ops[index]):
                shardings[value] = read(raw, copy)
            if op.name == ShardMap.NAME:
                shardings.update(_of_shards(op, ops[index], partial(read, source=copy)))

    # Propagation replaces each constraint, tag and all. An open one takes after its operand.
    for op in ops:
        if op.name == annotations.CONSTRAINT and op.result not in shardings:
            raw = op.raw.attributes["sharding"]
            dims = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(raw).dimension_shardings)
            is_open = not all(dim.is_closed for dim in dims) and op.operand in shardings
            shardings[op.result] = shardings[op.operand] if is_open else read(raw, module)
    return shardings


def _rule_of(op: RaggedDot) -> Assembly:
    """XLA has one for this op, but the bindings lack it."""
    lhs, rhs, result = op.labels
    labels = (lhs, rhs, range(1 - op.sizes.rank, 1), result)
    pairs = zip(labels, (*op.operands, op.result), strict=True)
    sizes = {label: size for own, x in pairs for label, size in zip(own, x.shape, strict=True)}
    # Shardy names its factors i to z, and then z_1 and so on.
    names = {label: chr(ord("i") + n) if n < 18 else f"z_{n - 17}" for n, label in enumerate(sizes)}
    *operands, out = (f"[{', '.join(map(names.__getitem__, own))}]" for own in labels)
    factors = ", ".join(f"{names[label]}={size}" for label, size in sizes.items())
    return Assembly(f"#sdy.op_sharding_rule<({', '.join(operands)})->({out}) {{{factors}}}>")


def _annotations(op: Op, original: Op) -> list[tuple[Value, Any]]:
    attributes = op.raw.attributes
    if isinstance(original, Function) and original.regions and "arg_attrs" in attributes:
        arguments = zip(original.body.arguments, attributes["arg_attrs"], strict=False)
        return [(value, entry[_SHARDING]) for value, entry in arguments if _SHARDING in entry]
    for name in (_SHARDING, "out_shardings"):
        if name in attributes and op.results:
            per_value = sdy.TensorShardingPerValueAttr(attributes[name]).shardings
            return list(zip(original.results, per_value, strict=False))
    return []


def _of_shards(
    op: Op, original: Op, read: Callable[[Any], Sharding]
) -> Iterator[tuple[Value, Sharding]]:
    """The arguments of a `shard_map`'s body that XLA spreads over the mesh's remaining axes."""
    [body] = original.regions
    manual = enclosing_manual_axes(body.first_op)
    per_value = sdy.TensorShardingPerValueAttr(op.raw.attributes["in_shardings"]).shardings
    for argument, whole in zip(body.arguments, map(read, per_value), strict=True):
        dims = tuple(tuple(axis for axis in dim if axis.name not in manual) for dim in whole.dims)
        if any(dims):
            yield argument, Sharding(whole.mesh, dims)


def _read(raw: Any, source: Module, destination: Module) -> Sharding:
    """A sharding of one module, for use in another."""
    sharding = sdy.TensorShardingAttr(raw)
    raw_mesh = _resolved(sharding.mesh_or_ref, source)
    declared = ((name, op) for name, op in destination.symbols.items() if op.name == "sdy.mesh")
    references = {op.raw.attributes["mesh"]: f'@"{name}"' for name, op in declared}
    mesh = Mesh(_mesh_axes(raw_mesh), references.get(raw_mesh, str(raw_mesh).removeprefix("#sdy.")))
    dims = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    return Sharding(mesh, tuple(tuple(_axis(axis, mesh) for axis in dim.axes) for dim in dims))


def _mesh_axes(raw: Any) -> tuple[MeshAxis, ...]:
    axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(raw).axes)
    return tuple(MeshAxis(axis.name, axis.size) for axis in axes)


def _axis(raw: Any, mesh: Mesh) -> MeshAxis:
    reference = sdy.AxisRefAttr(raw)
    if reference.sub_axis_info is not None:
        return MeshAxis(reference.name, sdy.SubAxisInfoAttr(reference.sub_axis_info).size, False)
    return next(axis for axis in mesh.axes if axis.name == reference.name)


def enclosing_manual_axes(op: Op) -> set[str]:
    """The mesh axes along which `op` already sees one device's shard."""
    return {
        str(name)
        for ancestor in op.ancestors()
        if ancestor.name == "sdy.manual_computation"
        for name in sdy.ManualAxesAttr(ancestor.raw.attributes["manual_axes"])
    }


def manual_computation(
    builder: Builder,
    mesh: Mesh,
    manual_axes: Sequence[MeshAxis],
    operands: Sequence[tuple[Value, Dims]],
    results: Sequence[tuple[TensorType, Dims]],
    body: BodyBuilder,
    is_open: bool = False,
) -> Sequence[Value]:
    """Build `body` on one device's shards of the operands.

    With `is_open`, XLA stays free to shard any dimension along the mesh's other axes.
    """

    names = partial(_names, builder, is_open)

    def per_value(values: Sequence[tuple[object, Dims]]) -> Assembly:
        each = (f"<{mesh.reference}, [{', '.join(map(names, dims))}]>" for _, dims in values)
        return Assembly(f"#sdy.sharding_per_value<[{', '.join(each)}]>")

    attrs = {
        "in_shardings": per_value(operands),
        "out_shardings": per_value(results),
        "manual_axes": Assembly(f"#sdy<manual_axes{_names(builder, False, manual_axes)}>"),
    }
    values, types = [value for value, _ in operands], [tensor for tensor, _ in results]
    op = builder.create("sdy.manual_computation", values, types, attrs, regions=1)
    shards = [_shard_type(value.type, dims) for value, dims in operands]
    builder.fill_region(op, 0, shards, body, "sdy.return")
    return op.results


def constrained(builder: Builder, value: Value, sharding: Sharding) -> Value:
    """Its mesh axes must be whole."""
    dims = ", ".join(_names(builder, False, axes) for axes in sharding.dims)
    attrs = {"sharding": Assembly(f"#sdy.sharding<{sharding.mesh.reference}, [{dims}]>")}
    return builder.create(annotations.CONSTRAINT, [value], [value.type], attrs).result


def _names(builder: Builder, is_open: bool, axes: Sequence[MeshAxis]) -> str:
    quoted = [str(mlir.StringAttr.get(axis.name, builder.module.context)) for axis in axes]
    return f"{{{', '.join(quoted + ['?'] * is_open)}}}"


def shard_count(axes: Sequence[MeshAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def _shard_type(tensor: TensorType, dims: Dims) -> TensorType:
    sizes = zip(tensor.shape, dims, strict=True)
    return tensor.with_shape(size // shard_count(axes) for size, axes in sizes)


def mentions_reduction(op: Op) -> bool:
    """Whether a sharding on the op has `unreduced` or `reduced` axes, and so may mean a sum."""
    return any(map(names_reduction, op.opaque_attributes().values()))


def only_places(op: Op | None) -> TypeGuard[Op]:
    """Whether the op is a constraint that says where its operand lies, and nothing more.

    With an explicit mesh one follows every op, so passes look through these.
    """
    return op is not None and op.name == annotations.CONSTRAINT and not op.wall


def unconstrained(value: Value) -> Value:
    """The value before the constraints that only place it."""
    return source_of(value, only_places)


def final_uses(value: Value) -> list[Use]:
    """The value's uses, looking through the constraints that only place it."""
    return uses_after(value, only_places)


def _sharding_of(constraint: Op) -> Any:
    return sdy.TensorShardingAttr(constraint.raw.attributes["sharding"])


def has_one_device(constraint: Op) -> bool:
    """Whether the whole program, and the constraint's mesh, are on a single device."""
    if constraint.module.partitions > 1:
        return False
    mesh = _sharding_of(constraint).mesh_or_ref
    axes = _mesh_axes(_resolved(mesh, constraint.module))
    return bool(axes) and shard_count(axes) == 1  # A mesh without axes may pin to a device.


def _resolved(mesh: Any, module: Module) -> Any:
    if isinstance(mesh, mlir.FlatSymbolRefAttr):
        return mlir.SymbolTable(module.raw.operation)[mesh.value].attributes["mesh"]
    return mesh


def transposed_sharding(constraint: Op, permutation: Sequence[int]) -> Any:
    """The `sharding` that says of the transposed operand what this one says of the operand."""
    old = _sharding_of(constraint)
    dims = [old.dimension_shardings[dim] for dim in permutation]
    return sdy.TensorShardingAttr.get(
        old.mesh_or_ref, dims, old.replicated_axes, context=constraint.module.context
    )


def without_axes(constraint: Op, names: Collection[str]) -> Any:
    """The `sharding` that says the same inside a region in which those mesh axes are manual."""
    old, context = _sharding_of(constraint), constraint.module.context

    def kept(axes: Iterable[Any]) -> list[Any]:
        return [axis for axis in axes if sdy.AxisRefAttr(axis).name not in names]

    dims = [
        sdy.DimensionShardingAttr.get(kept(dim.axes), dim.is_closed, context=context)
        for dim in map(sdy.DimensionShardingAttr, old.dimension_shardings)
    ]
    return sdy.TensorShardingAttr.get(
        old.mesh_or_ref, dims, kept(old.replicated_axes), context=context
    )


def constraint_splits(constraint: Op, dim: int) -> bool:
    """Whether a sharding constraint names a mesh axis for that dimension."""
    dims = _sharding_of(constraint).dimension_shardings
    return bool(sdy.DimensionShardingAttr(dims[dim]).axes)


class Port(NamedTuple):
    """How a tensor enters or leaves a `shard_map`. Equal ports give a device the same shard."""

    whole: TensorType
    shard: TensorType
    sharding: str


class ShardMap:
    """An `sdy.manual_computation` whose operands and results are static."""

    NAME = "sdy.manual_computation"

    def __init__(self, op: Op) -> None:
        self.op = op
        self.body = op.regions[0]
        self.inputs = self._ports("in_shardings", op.operands, self.body.arguments)
        self.outputs = self._ports("out_shardings", op.results, self.body.returned)

    def _shardings(self, name: str) -> list[Any]:
        return list(sdy.TensorShardingPerValueAttr(self.op.raw.attributes[name]).shardings)

    def _ports(self, name: str, wholes: Sequence[Value], shards: Sequence[Value]) -> list[Port]:
        texts = (str(raw).removeprefix("#sdy.sharding") for raw in self._shardings(name))
        return [Port(x.type, y.type, t) for x, y, t in zip(wholes, shards, texts, strict=True)]

    @cached_property
    def manual_mesh(self) -> Mesh:
        """The part of the mesh along which the body sees shards. The op must have a result."""
        raw = sdy.TensorShardingAttr(self._shardings("out_shardings")[0]).mesh_or_ref
        reference = str(raw).removeprefix("#sdy.")
        raw = _resolved(raw, self.op.module)
        manual = set(map(str, sdy.ManualAxesAttr(self.op.raw.attributes["manual_axes"])))
        return Mesh(tuple(axis for axis in _mesh_axes(raw) if axis.name in manual), reference)

    def stacking_port(self, shard: TensorType) -> Port:
        """One that joins the devices' tensors along the first dimension, which moves no data.

        Along the mesh's other axes, XLA stays free to shard any dimension.
        """
        mesh, context = self.manual_mesh, self.op.module.context
        first = "".join(f"{mlir.StringAttr.get(axis.name, context)}, " for axis in mesh.axes)
        dims = f"{{{first}?}}" + ", {?}" * (len(shard.shape) - 1)
        whole = shard.with_shape((shard.shape[0] * shard_count(mesh.axes), *shard.shape[1:]))
        return Port(whole, shard, f"<{mesh.reference}, [{dims}]>")

    def scalar_port(self, scalar: TensorType) -> Port:
        return Port(scalar, scalar, f"<{self.manual_mesh.reference}, []>")

    def build_like(
        self,
        builder: Builder,
        operands: Sequence[tuple[Value, Port]],
        outputs: Sequence[Port],
        body: BodyBuilder,
    ) -> Op:
        """Another one over the same mesh axes."""
        inputs = [port for _, port in operands]
        attrs = self.op.opaque_attributes()
        for name, ports in (("in_shardings", inputs), ("out_shardings", outputs)):
            each = ", ".join(port.sharding for port in ports)
            attrs[name] = Assembly(f"#sdy.sharding_per_value<[{each}]>")
        values, types = [value for value, _ in operands], [port.whole for port in outputs]
        op = builder.create(self.NAME, values, types, attrs, regions=1)
        builder.fill_region(op, 0, [port.shard for port in inputs], body, "sdy.return")
        return op


def with_leading_dim(constraint: Op) -> Any:
    """The `sharding` for an operand with one more dimension in front, which it leaves open."""
    old, context = _sharding_of(constraint), constraint.module.context
    dims = [sdy.DimensionShardingAttr.get([], False, context=context), *old.dimension_shardings]
    return sdy.TensorShardingAttr.get(old.mesh_or_ref, dims, old.replicated_axes, context=context)
