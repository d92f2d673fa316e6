"""Chooses the axis along which a product and its users are split, on one device or on a mesh."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stablehlo_passes.analysis.axes import AxisPool, Labelled
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.analysis.rows import RowPlan, plan_rows
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.analysis.tracking import Place
from stablehlo_passes.backends.chunks.loop import chunk_size, in_chunks
from stablehlo_passes.backends.chunks.parts import PartBuilder
from stablehlo_passes.composites.cross_entropy import Logits
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.ops import Reshape, ShardingConstraint
from stablehlo_passes.ir.sharding import Mesh, MeshAxis, shard_count
from stablehlo_passes.recognition.placement import Placement


@dataclass(frozen=True)
class Splitting:
    """A plan that has been proved. With `axes`, it is for each device's shard of the tokens."""

    logits: Logits
    plan: RowPlan
    chunks: int
    mesh: Mesh | None = None
    axes: tuple[MeshAxis, ...] = ()

    @staticmethod
    def of(logits: Logits, chunks: int, shardings: Shardings) -> "Splitting":
        """Declines unless the ops can be split."""
        mesh, sharded = sharded_tokens(logits, shardings)
        if not sharded:
            plans = _plans(logits, _candidates(logits, logits.token_dims))
            local = [plan for plan in plans if not _slices_shards(plan, shardings)]
            if not local:
                raise Declined("its operands' tokens are sharded, and the logits' are not")
            return Splitting(logits, _best_plan(local, chunks), chunks)
        (dim, axes), *others = sharded.items()
        if others or not all(axis.is_whole for axis in axes):
            raise Declined("its tokens are sharded along several dimensions")
        size = logits.product.result.shape[dim]
        plans = _plans(logits, [rows for rows in _candidates(logits, [dim]) if rows.outer == 1])
        for plan in plans:
            places = (rows for step in plan.steps for x in step.results for rows in x.places)
            is_whole = all(rows.outer == 1 and not rows.is_window for rows in places)
            if is_whole and plan.total % shard_count(axes) == 0:
                return Splitting(logits, plan, chunks, mesh, axes)
        raise Declined(f"its {size} sharded rows are shifted, or are not evenly divided")

    def build(self, b: Builder) -> Sequence[Value]:
        """Gives what replaces the outputs."""
        if self.mesh is None:
            return in_chunks(b, self.plan, chunk_size(self.plan.total, self.chunks))
        # In a loop that XLA partitions, the devices would add up each chunk's gradient by itself.
        placement = Placement(self.mesh, self.axes, {self.plan.axis: self.axes}, is_open=True)
        inputs = [x.labelled() for x in self.plan.inputs]
        outputs = [x.labelled() for x in self.plan.outputs]

        def body(inner: LabelledBuilder, shards: Mapping[Labelled, Labelled]) -> list[Labelled]:
            values = self._on_shard(b, [inner.arrange(shards[x], x.layout) for x in inputs])
            return [Labelled(value, x.layout) for value, x in zip(values, outputs, strict=True)]

        results = placement.per_shard(b, inputs, [(x.axes, x.value.dtype) for x in outputs], body)
        return list(map(LabelledBuilder(b).arrange, results, (x.layout for x in outputs)))

    def _on_shard(self, b: Builder, shards: Sequence[Value]) -> list[Value]:
        """Builds the ops whole, only to plan them and to build them again in chunks."""
        plan, start = self.plan, len(b.created)
        count, names = plan.total // shard_count(self.axes), {axis.name for axis in self.axes}
        builder = PartBuilder(b, plan, count, manual_axes=names)
        whole = builder.build(dict(zip(plan.inputs, shards, strict=True)))
        local = self.logits.among(b.created[start:], whole)
        best = _best_plan(_plans(local, _candidates(local, local.token_dims)), self.chunks)
        return in_chunks(b, best, chunk_size(best.total, self.chunks))


def sharded_tokens(
    logits: Logits, shardings: Shardings
) -> tuple[Mesh | None, dict[int, tuple[MeshAxis, ...]]]:
    """The mesh axes for each sharded dimension of tokens in the product's result."""
    product, position = logits.product, 1 - logits.weight_position
    hidden, free, dims = product.operands[position], product.free_dims[position], logits.token_dims
    value, words = product.result, set(range(product.result.rank)) - set(dims)
    is_chosen = any(isinstance(op, ShardingConstraint) for op in logits.ops)
    # With both on one axis XLA gathers an operand, and the smaller can be no worse than its choice.
    may_gather = not is_chosen and logits.weight.type.size <= hidden.type.size
    if shardings.axes(hidden, free) & shardings.axes(value, words) and not may_gather:
        raise Declined("its tokens and its words are sharded along the same axis")
    if not shardings.axes(value, dims) and not is_chosen:
        value, dims = hidden, free
    if (found := shardings.of(value)) is None:
        return None, {}
    pairs = zip(logits.token_dims, (found.dims[dim] for dim in dims), strict=True)
    return found.mesh, {dim: axes for dim, axes in pairs if shard_count(axes) > 1}


def _slices_shards(plan: RowPlan, shardings: Shardings) -> bool:
    return any(
        shardings.splits(x.value, [rows.dim])
        for x in plan.inputs + plan.outputs
        for rows in x.places
    )


def _best_plan(plans: Sequence[RowPlan], chunks: int) -> RowPlan:
    """The one with the smallest chunks, and then with the fewest rows that are computed twice."""

    def cost(plan: RowPlan) -> tuple[float, int]:
        size = chunk_size(plan.total, chunks)
        return round(size / plan.total * chunks, 1), -plan.total % size

    return min(plans, key=cost)


def _plans(logits: Logits, candidates: Iterable[Place]) -> list[RowPlan]:
    plans, reasons, constants = [], [], ConstantValues()
    for rows in candidates:
        try:
            plans.append(plan_rows(logits.ops, rows, logits.outputs, constants))
        except Declined as reason:
            reasons.append(reason)
    if not plans:
        raise reasons[0] if reasons else Declined("it has only one token")
    return plans


def _candidates(logits: Logits, dims: Sequence[int]) -> Iterator[Place]:
    """Each of those dimensions, and the parts into which a later reshape splits it."""
    whole, pool = logits.product.result.type, AxisPool()
    reshaped = (op.result.type for op in logits.ops if isinstance(op, Reshape))
    shapes = [whole.shape, *(each.shape for each in reshaped if each.size == whole.size)]
    found = (
        Place(axis, dim).reshaped(shape, whole.shape)
        for shape in shapes
        for dim, size in enumerate(shape)
        for axis in pool.get("tokens", size)
    )
    return (rows for rows in dict.fromkeys(found) if rows and rows.dim in dims)
