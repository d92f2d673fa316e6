"""Builds a plan's ops for some of the rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from stablehlo_passes.analysis.labels import resized_clone
from stablehlo_passes.analysis.rows import RowPlan
from stablehlo_passes.analysis.tracking import Step, Tracked
from stablehlo_passes.ir import Builder, TensorType, Value, sharding
from stablehlo_passes.ir.effects import CHUNKED
from stablehlo_passes.ir.ops import Dot, Gather, Pad, Reduce, Scatter, ShardingConstraint, Slice
from stablehlo_passes.ir.types import F32, I32, holds, with_entry


@dataclass(frozen=True)
class Window:
    """Which rows a chunk has. Every tensor has all of them, also those outside its own range."""

    first: Value
    first_new: Value | None
    """Where the count doesn't divide the rows, the last chunk repeats those before this one."""


class PartBuilder:
    """Without a `window`, every tensor must have all the plan's rows, as on one device's shard."""

    def __init__(
        self,
        b: Builder,
        plan: RowPlan,
        count: int,
        window: Window | None = None,
        manual_axes: Collection[str] = (),
    ) -> None:
        self._b, self._plan, self._count, self._window = b, plan, count, window
        self._manual_axes = manual_axes

    def build(self, inputs: Mapping[Tracked, Value]) -> list[Value]:
        """Gives the outputs. A sum over a chunk's rows is in f32 at least."""
        steps, values = self._plan.steps, dict(inputs)
        for step in steps:
            operands = [values[part] for part in step.operands]
            if step.is_sum:
                operands = list(map(self._terms, operands, step.operands))
            values.update(zip(step.results, self._build(step, operands), strict=True))
        return [values[part] for part in self._plan.outputs]

    def _build(self, step: Step, operands: list[Value]) -> list[Value]:
        b, op = self._b, step.op
        b.locate_at(op)
        types = [x.resized(self._plan.axis, self._count) for x in step.results]
        if isinstance(op, ShardingConstraint) and self._manual_axes:
            attribute = sharding.without_axes(op, self._manual_axes)
            return list(b.clone(op, operands, types, {"sharding": attribute}).results)
        if isinstance(op, Slice | Pad) and step.result.places:
            return [self._slice_or_pad(op, step, operands)]
        if step.is_sum and self._window and holds(F32, op.result.dtype):
            if isinstance(op, Reduce):
                return [b.reduce("add", b.convert(operands[0], F32), op.dims)]
            if isinstance(op, Dot) and not op.algorithm_types:
                types = [op.result.type.with_dtype(F32)]
        if isinstance(op, Gather | Scatter) and step in self._plan.counted:
            operands[1] = self._renumbered(operands[1], op, step)
        attrs: dict[str, Any] = {CHUNKED: True} if self._window and isinstance(op, Dot) else {}
        return list(resized_clone(b, op, operands, types, attrs).results)

    def _slice_or_pad(self, op: Slice | Pad, step: Step, operands: list[Value]) -> Value:
        b, x, source = self._b, operands[0], step.operands[0]
        [rows] = source.places
        if isinstance(op, Slice):
            limits = with_entry(op.limits, rows.dim, x.shape[rows.dim])
            return b.slice(x, with_entry(op.starts, rows.dim, 0), limits, op.strides)
        low, high = with_entry(op.low, rows.dim, 0), with_entry(op.high, rows.dim, 0)
        padded = b.pad(x, low, high, op.interior, operands[1])
        if source.places == step.result.places:
            return padded
        fill = b.broadcast(operands[1], padded.shape, ())
        return b.select(self._has_row(padded, source), padded, fill)

    def _terms(self, x: Value, whole: Tracked) -> Value:
        """Zero in the rows that the whole tensor lacks, and in those that an earlier chunk had."""
        if whole.has_window:
            x = self._b.select(self._has_row(x, whole), x, 0)
        if whole.places and self._window and (first_new := self._window.first_new):
            x = self._b.select(self._is_between(x, whole, first_new, self._plan.total), x, 0)
        return x

    def _has_row(self, x: Value, whole: Tracked) -> Value:
        [rows] = whole.places
        return self._is_between(x, whole, -rows.low, self._plan.total + rows.high)

    def _is_between(self, x: Value, whole: Tracked, start: Value | int, stop: int) -> Value:
        assert self._window is not None
        b, [rows] = self._b, whole.places
        shape = whole.unfolded(rows.axis, self._count)[rows.dim :][:3]
        first = b.broadcast(self._window.first, shape, ())
        numbers = b.elementwise("add", b.iota(TensorType(shape, I32), 1), first)
        lowest = b.broadcast(start, shape, ()) if isinstance(start, Value) else start
        inside = b.elementwise(
            "and", b.compare("GE", numbers, lowest), b.compare("LT", numbers, stop)
        )
        return b.broadcast(b.reshape(inside, [inside.type.size]), x.shape, [rows.dim])

    def _renumbered(self, indices: Value, op: Gather | Scatter, step: Step) -> Value:
        """With the rows' numbers counted from the start of this part."""
        b, vector, [rows] = self._b, op.dims.index_vector, step.operands[1].places
        count = len(op.dims.indexed)
        components = [b.slice_along(indices, {vector: range(n, n + 1)}) for n in range(count)]
        components[self._plan.counted[step]] = b.iota(components[0].type, rows.dim)
        return b.concatenate(components, vector)
