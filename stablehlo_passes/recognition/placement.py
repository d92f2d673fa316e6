"""Runs attention on each device's own sequences and heads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.composites.attention.roles import Roles
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Builder, Value, sharding
from stablehlo_passes.ir.sharding import Dims, Mesh, MeshAxis, shard_count
from stablehlo_passes.ir.types import DType

Body = Callable[[LabelledBuilder, Mapping[Labelled, Labelled]], Sequence[Labelled]]
"""Gets a builder for local tensors, and the local share of each input."""


@dataclass(frozen=True)
class Placement:
    """The mesh axes that shard each axis of the scores. Without a mesh, nothing is sharded."""

    mesh: Mesh | None = None
    manual_axes: tuple[MeshAxis, ...] = ()
    sharded: dict[Axis, tuple[MeshAxis, ...]] = field(default_factory=dict)

    @staticmethod
    def like(
        scores: Labelled, factors: Sequence[Labelled], roles: Roles, shardings: Shardings
    ) -> "Placement":
        """Shard as XLA would have sharded the scores."""
        assert scores.value.producer is not None
        automatic = shardings.automatic_axes(scores.value.producer)
        if automatic is None:
            return Placement()
        sharded = _sharded_axes(scores, shardings)
        if not sharded.keys().isdisjoint(roles.queries + roles.keys):
            raise Declined("the sequence is sharded; shard the batch or the heads instead")
        if any(axis in roles.depth for x in factors for axis in _sharded_axes(x, shardings)):
            raise Declined("the head size is sharded; shard the batch or the heads instead")
        return Placement(*automatic, sharded)

    def per_shard(
        self,
        builder: Builder,
        inputs: Sequence[Labelled],
        results: Sequence[tuple[Axes, DType]],
        body: Body,
    ) -> Sequence[Labelled]:
        """A result that lacks a sharded axis is each device's part of a sum, and is added up."""
        outer = LabelledBuilder(builder)
        if self.mesh is None:
            return body(outer, {x: x for x in inputs})
        parts = {axis: Axis(shard_count(over), "shard") for axis, over in self.sharded.items()}
        sharded = self.sharded | {parts[axis]: over for axis, over in self.sharded.items()}
        inner = LabelledBuilder(builder, {a: a.size // shard_count(m) for a, m in sharded.items()})
        wide = [tuple(parts[a] for a in without(parts, axes)) + axes for axes, _ in results]

        def dims(axes: Axes) -> Dims:
            return tuple(sharded.get(axis, ()) for axis in axes)

        def local_body(*shards: Value) -> Sequence[Value]:
            local = {x: Labelled(y, spread(x.axes)) for x, y in zip(inputs, shards, strict=True)}
            pairs = zip(body(inner, local), wide, strict=True)
            return [inner.arrange(result, spread(axes)) for result, axes in pairs]

        values = sharding.manual_computation(
            builder,
            self.mesh,
            self.manual_axes,
            [(outer.arrange(x, spread(x.axes)), dims(x.axes)) for x in inputs],
            [
                (outer.tensor_type(spread(axes), dtype), dims(axes))
                for axes, (_, dtype) in zip(wide, results, strict=True)
            ],
            local_body,
        )
        pairs = zip(values, wide, strict=True)
        return [outer.reduce("add", Labelled(x, spread(axes)), parts.values()) for x, axes in pairs]


def _sharded_axes(x: Labelled, shardings: Shardings) -> dict[Axis, tuple[MeshAxis, ...]]:
    found = shardings.of(x.value)
    sharded = {}
    for dim, mesh_axes in zip(x.layout, found.dims if found else (), strict=False):
        remaining = [mesh_axis for mesh_axis in mesh_axes if mesh_axis.size > 1]
        for axis in dim:
            taken: list[MeshAxis] = []
            while remaining and axis.size % shard_count([*taken, remaining[0]]) == 0:
                taken.append(remaining.pop(0))
            if taken:
                sharded[axis] = tuple(taken)
            if shard_count(taken) != axis.size:
                break
        if remaining or not all(mesh_axis.is_whole for mesh_axis in mesh_axes):
            raise Declined("the mesh's axes don't evenly divide the batch and the key heads")
    return sharded
