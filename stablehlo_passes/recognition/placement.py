"""Runs a composite on each device's own shard.

XLA can't partition a custom call, and would gather its operands. So a composite that is to become
one is put into a `sdy.manual_computation`, sharded as XLA would have sharded the ops it replaces.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Builder, Op, Value, sharding
from stablehlo_passes.ir.sharding import Dims, Mesh, MeshAxis, shard_count
from stablehlo_passes.ir.types import DType

Body = Callable[[LabelledBuilder, Mapping[Labelled, Labelled]], Sequence[Labelled]]
"""Gets a builder for local tensors, and the local share of each input."""


@dataclass(frozen=True)
class Placement:
    """The mesh axes that shard each logical axis. Without a mesh, nothing is sharded."""

    mesh: Mesh | None = None
    manual_axes: tuple[MeshAxis, ...] = ()
    sharded: dict[Axis, tuple[MeshAxis, ...]] = field(default_factory=dict)
    is_open: bool = False
    """Whether XLA stays free to shard any dimension along the mesh's other axes."""

    @staticmethod
    def like(model: Labelled, shardings: Shardings, what: str) -> "Placement":
        """Shard as XLA would have sharded an op's result. `what` names its axes in a remark."""
        assert model.value.producer is not None
        return Placement.agreeing(model.value.producer, [model], shardings, what)

    @staticmethod
    def agreeing(
        op: Op, tensors: Iterable[Labelled], shardings: Shardings, what: str
    ) -> "Placement":
        """Shard as those tensors around `op` are. Where they disagree, the earlier stay put."""
        automatic = shardings.automatic_axes(op)
        return (
            Placement(*automatic).following(tensors, shardings, what) if automatic else Placement()
        )

    def following(
        self, tensors: Iterable[Labelled], shardings: Shardings, what: str
    ) -> "Placement":
        """Also shards the axes of those tensors, with the mesh axes that are still free."""
        sharded = dict(self.sharded)
        for x in tensors if self.mesh else ():
            for axis, over in sharded_axes(x, shardings, what).items():
                if not any(set(over) & set(taken) for taken in sharded.values()):
                    sharded.setdefault(axis, over)
        return replace(self, sharded=sharded)

    def splits(self, axes: Iterable[Axis]) -> bool:
        return not self.sharded.keys().isdisjoint(axes)

    def per_shard(
        self,
        builder: Builder,
        inputs: Sequence[Labelled],
        results: Sequence[tuple[Axes, DType]],
        body: Body,
    ) -> Sequence[Labelled]:
        """A result that some of the mesh axes don't shard is each device's part of a sum."""
        outer = LabelledBuilder(builder)
        if self.mesh is None:
            return body(outer, {x: x for x in inputs})
        parts = {m: Axis(m.size, "shard") for over in self.sharded.values() for m in over}
        sharded = self.sharded | {part: (mesh_axis,) for mesh_axis, part in parts.items()}
        inner = LabelledBuilder(builder, {a: a.size // shard_count(m) for a, m in sharded.items()})

        def dims(axes: Axes) -> Dims:
            return tuple(sharded.get(axis, ()) for axis in axes)

        def with_parts(axes: Axes) -> Axes:
            used = {mesh_axis for dim in dims(axes) for mesh_axis in dim}
            return (*(part for mesh_axis, part in parts.items() if mesh_axis not in used), *axes)

        wide = [with_parts(axes) for axes, _ in results]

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
            self.is_open,
        )
        pairs = zip(values, wide, strict=True)
        return [outer.reduce("add", Labelled(x, spread(axes)), parts.values()) for x, axes in pairs]


def sharded_axes(x: Labelled, shardings: Shardings, what: str) -> dict[Axis, tuple[MeshAxis, ...]]:
    """Declines if a shard would be no whole block of the axes, which `what` names."""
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
            raise Declined(f"the mesh's axes don't evenly divide {what}")
    return sharded
