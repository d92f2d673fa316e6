"""Proves that some ops treat each row of a product by itself, so that they can run on a part.

A row is one index of an axis, such as one token. The axis is followed from the product's result
through its users. Each of their results then has the rows too, or is a sum over them.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import (
    Broadcast,
    Convert,
    Dims,
    Dot,
    Elementwise,
    Gather,
    Iota,
    Pad,
    Reduce,
    Reshape,
    Scatter,
    ShardingConstraint,
    Slice,
    Transpose,
)
from stablehlo_passes.ir.types import Array
from stablehlo_passes.ir.walks import reach
from stablehlo_passes.ir.walls import before_annotations

_MOST_SMALL_OPS = 8
_CHEAP = (
    Broadcast,
    Elementwise,
    Gather,
    Iota,
    Pad,
    Reduce,
    Reshape,
    Scatter,
    ShardingConstraint,
    Slice,
)

Labels = list[Hashable]
"""One for each dimension of a tensor. Equal labels in one op are one axis."""


@dataclass(frozen=True)
class Rows:
    """A tensor has the rows from `start` to `stop` in dimension `dim`.

    That dimension may hold other axes too: `outer` indices before the rows, and `inner` after.
    """

    dim: int
    start: int
    stop: int
    outer: int = 1
    inner: int = 1

    @property
    def count(self) -> int:
        return self.stop - self.start

    def resized(self, shape: Dims, count: int) -> Dims:
        return (*shape[: self.dim], self.outer * count * self.inner, *shape[self.dim + 1 :])

    def split(self, shape: Dims, count: int) -> Dims:
        """The shape in which the rows have dimension `dim + 1` to themselves."""
        return (*shape[: self.dim], self.outer, count, self.inner, *shape[self.dim + 1 :])

    def reshaped(self, old: Dims, new: Dims) -> "Rows | None":
        """None if the reshape spreads the rows over several dimensions."""
        before = math.prod(old[: self.dim]) * self.outer
        for dim, size in enumerate(new):
            outer, rest = divmod(before, math.prod(new[:dim]))
            if outer and not rest and size % (outer * self.count) == 0:
                return replace(self, dim=dim, outer=outer, inner=size // (outer * self.count))
        return None


class Part(NamedTuple):
    """A value, and where it has the rows. Without any, it is the same for all, or their sum."""

    value: Value
    rows: Rows | None


@dataclass(frozen=True)
class Step:
    op: Op
    operands: Sequence[Part]
    results: Sequence[Part]
    counted: int | None = None
    """For a gather or a scatter, the component of its index that is the number of the row."""

    @property
    def is_sum(self) -> bool:
        return self.results[0].rows is None and any(part.rows for part in self.operands)


@dataclass
class RowPlan:
    total: int
    """The number of the product's rows."""
    steps: list[Step] = field(default_factory=list)
    inputs: list[Part] = field(default_factory=list)
    outputs: list[Part] = field(default_factory=list)
    """The results that other ops use."""


def plan_rows(
    ops: Sequence[Op], rows: Rows, outputs: Sequence[Value], constants: ConstantValues
) -> RowPlan:
    """`ops` are a product, whose result has those rows, and then ops that depend on it.

    A large operand that is made from something smaller, such as a one-hot encoding, is planned too.
    Declines if an op mixes rows.
    """
    for with_products in (True, False):
        planner = _Planner(ops, rows, constants, with_products)
        if not planner.repeats_a_product():
            break
    planner.plan.outputs = [planner.traced[value] for value in outputs]
    return planner.plan


class _Planner:
    def __init__(
        self, ops: Sequence[Op], rows: Rows, constants: ConstantValues, with_products: bool
    ) -> None:
        self.plan, self._constants = RowPlan(rows.count), constants
        self._whole, self._with_products = ops[0].result.type, with_products
        self.traced: dict[Value, Part] = {}
        """The values that depend on the product."""
        self._provided: set[Part] = set()
        self.add(self.step_giving(ops[0], rows))
        for op in ops[1:]:
            self.add(self.step_taking(op))

    def repeats_a_product(self) -> bool:
        """Whether another product that is planned, such as a teacher's, is also needed whole."""
        planned = {step.op for step in self.plan.steps}

        def users(op: Op) -> list[Op]:
            is_followed = op in planned and op.result not in self.traced
            return [user for x in op.results for user in x.users] if is_followed else []

        return not planned.issuperset(reach((op for op in planned if isinstance(op, Dot)), users))

    def add(self, step: Step) -> None:
        for operand in step.operands:
            if operand.value not in self.traced:
                self._provide(operand)
            elif self.traced[operand.value] != operand:
                raise _mixes_rows(step.op)
        self.plan.steps.append(step)
        self.traced.update((part.value, part) for part in step.results)

    def _provide(self, wanted: Part) -> None:
        """Make it a part at a time if it is large and that is possible, or else take it whole."""
        pending: list[Part | Step] = [wanted]
        while pending:
            if isinstance(item := pending.pop(), Step):
                self.plan.steps.append(item)
            elif item not in self._provided:
                self._provided.add(item)
                if step := self._step_providing(item):
                    pending += [step, *step.operands]
                else:
                    self.plan.inputs.append(item)

    def _step_providing(self, part: Part) -> Step | None:
        op, rows = part.value.producer, part.rows
        if isinstance(op, Transpose) and op.is_static and not op.wall:
            # A product reads its operand in any order, but one that enters a loop would be copied.
            return (
                self.step_giving(op, rows) if rows else Step(op, [Part(op.operand, None)], [part])
            )
        if op is None or rows is None:
            return None
        converts_argument = isinstance(op, Convert) and not op.operand.producer and not op.wall
        if not converts_argument and not self._is_from_large(part.value):
            return None
        try:
            return self.step_giving(op, rows)
        except Declined:
            return None

    def _is_from_large(self, value: Value) -> bool:
        """Whether cheap ops make it, and it or a value shortly before is about as large."""
        values = {value}
        for _ in range(_MOST_SMALL_OPS):
            ops = [x.producer for x in values if x.producer and self._may_repeat(x.producer)]
            if any(2 * op.result.type.size >= self._whole.size for op in ops):
                return True
            values = {x for op in ops for x in op.operands}
        return False

    def _may_repeat(self, op: Op) -> bool:
        if len(op.results) != 1 or not op.is_static or op.wall:
            return False
        if isinstance(op, Dot):
            return self._with_products and op.result.shape == self._whole.shape
        return isinstance(op, _CHEAP)

    def step_giving(self, op: Op, rows: Rows) -> Step:
        if isinstance(op, Reshape):
            if not (before := rows.reshaped(op.result.shape, op.operand.shape)):
                raise _mixes_rows(op)
            return Step(op, [Part(op.operand, before)], [Part(op.result, rows)])
        if isinstance(op, Iota) and op.dim == rows.dim:
            raise _mixes_rows(op)
        if isinstance(op, Slice | Pad):
            source = Part(op.operand, self._moved(op, rows, backward=True))
            fill = [Part(x, None) for x in op.operands[1:]]
            return Step(op, [source, *fill], [Part(op.result, rows)])
        return self._labelled_step(op, len(op.operands), rows)

    def step_taking(self, op: Op) -> Step:
        found = [(n, self.traced[x]) for n, x in enumerate(op.operands) if x in self.traced]
        if any(part.rows is None for _, part in found):
            raise Declined("it needs a sum over all tokens before it can go on with any one")
        position, (value, rows) = found[0]
        assert rows is not None
        if isinstance(op, Reshape):
            if not (after := rows.reshaped(value.shape, op.result.shape)):
                raise _mixes_rows(op)
            return Step(op, [Part(value, rows)], [Part(op.result, after)])
        if isinstance(op, Slice | Pad) and position == 0 and op.result.rank:
            others = [Part(x, None) for x in op.operands[1:]]
            return Step(op, [Part(value, rows), *others], [Part(op.result, self._moved(op, rows))])
        return self._labelled_step(op, position, rows)

    def _labelled_step(self, op: Op, position: int, rows: Rows) -> Step:
        """The rows are those of the value at that position among the operands and the results."""
        operands, results = _labels(op)
        counted = self._count_rows(op, operands, results)
        step = _step_along(op, [*operands, *results][position][rows.dim], rows, operands, results)
        if step.is_sum and not (isinstance(op, Dot) or self._is_plain_sum(op)):
            raise _mixes_rows(op)
        # A scatter's updates and target must both have the rows, though its indices need not.
        if isinstance(op, Scatter) and not (step.operands[0].rows and step.operands[-1].rows):
            raise _mixes_rows(op)
        target = step.operands[0].rows if counted else None
        return replace(step, counted=counted.get(target.dim) if target else None)

    def _moved(self, op: Slice | Pad, rows: Rows, backward: bool = False) -> Rows:
        """Dropping the last token, and padding its gradient again, only changes the range."""
        dim = rows.dim
        if isinstance(op, Slice):
            low, is_dense = -op.starts[dim], op.strides[dim] == 1
        else:
            low, is_dense = op.low[dim], not op.interior[dim]
        if is_dense and not low and op.result.shape[dim] == op.operand.shape[dim]:
            return rows
        start, value = (rows.start + low, op.operand) if backward else (rows.start - low, op.result)
        moved = replace(rows, start=start, stop=start + value.shape[dim])
        is_inside = 0 <= moved.start < moved.stop <= self.plan.total
        if not (is_dense and is_inside and rows.outer == rows.inner == 1):
            raise _mixes_rows(op)
        return moved

    def _is_plain_sum(self, op: Op) -> bool:
        return (
            isinstance(op, Reduce) and op.combiner == "add" and self._constants.splat(op.init) == 0
        )

    def _count_rows(self, op: Op, operands: list[Labels], results: list[Labels]) -> dict[int, int]:
        """In `x[arange(n), labels]`, the first dimension of x is a batch dimension in all but name.

        Labels it so, and gives the component of the index for each such dimension.
        """
        counted: dict[int, int] = {}
        if not isinstance(op, Gather | Scatter) or len(op.dims.indexed) == 1:
            return counted
        pairs = zip(op.dims.indexed, index_components(op), strict=False)
        for component, (dim, index) in enumerate(pairs):
            array = self._constants.array(index) if dim in op.dims.collapsed else None
            for along, size in enumerate(index.shape):
                is_free = (
                    operands[1][along] not in operands[0] and 1 < size == op.operand.shape[dim]
                )
                if array is not None and is_free and counts(array, along):
                    operands[0][dim] = operands[1][along]
                    counted[dim] = component
        if isinstance(op, Scatter):
            results[0] = operands[0]
        return counted


def _step_along(
    op: Op, label: Hashable, rows: Rows, operands: Sequence[Labels], results: Sequence[Labels]
) -> Step:
    def parts(values: Sequence[Value], labels: Sequence[Labels]) -> list[Part]:
        return [
            Part(x, replace(rows, dim=own.index(label)) if label in own else None)
            for x, own in zip(values, labels, strict=True)
        ]

    return Step(op, parts(op.operands, operands), parts(op.results, results))


def _labels(op: Op) -> tuple[list[Labels], list[Labels]]:
    """The labels of each operand, and the labels of each result."""

    def same(x: Value, but: Sequence[int] = ()) -> Labels:
        return [object() if dim in but else dim for dim in range(x.rank)]

    operands, results = op.operands, op.results
    match op:
        case Elementwise() | ShardingConstraint() | Iota():
            return [same(x) for x in operands], [same(op.result)]
        case Transpose():
            return [same(op.operand)], [list(op.permutation)]
        case Broadcast():
            sizes = zip(op.dims, op.operand.shape, strict=True)
            own: Labels = [dim if op.result.shape[dim] == n else object() for dim, n in sizes]
            return [own], [same(op.result)]
        case Reduce():
            kept: Labels = [dim for dim in range(op.operand.rank) if dim not in op.dims]
            return [same(x) for x in operands], [kept] * len(results)
        case Dot():
            return _labels_of_dot(op)
        case Gather() | Scatter() if len(results) == 1:
            return _labels_of_indexing(op)
    if op.short_name in ("concatenate", "sort", "chlo.top_k"):
        along = [op.attribute("dimension", -1) % op.operand.rank]
        return [same(x, along) for x in operands], [same(x, along) for x in results]
    raise Declined(f"{op.short_name} is not known to treat each token by itself")


def _labels_of_dot(op: Dot) -> tuple[list[Labels], list[Labels]]:
    dims = op.dims
    lhs: Labels = [("lhs", dim) for dim in range(op.lhs.rank)]
    rhs: Labels = [("rhs", dim) for dim in range(op.rhs.rank)]
    shared = dims.lhs_batch + dims.lhs_contracting, dims.rhs_batch + dims.rhs_contracting
    for left, right in zip(*shared, strict=True):
        rhs[right] = lhs[left]
    result = [lhs[dim] for dim in dims.lhs_batch + dims.lhs_free(op.lhs.rank)]
    return [lhs, rhs], [result + [rhs[dim] for dim in dims.rhs_free(op.rhs.rank)]]


def _labels_of_indexing(op: Gather | Scatter) -> tuple[list[Labels], list[Labels]]:
    dims = op.dims
    target: Labels = [("target", dim) for dim in range(op.operand.rank)]
    index: Labels = [("index", dim) for dim in range(op.operands[1].rank)]
    for dim, along in zip(dims.operand_batch, dims.index_batch, strict=True):
        target[dim] = index[along]
    picks = (label for dim, label in enumerate(index) if dim != dims.index_vector)
    picked = op.result if isinstance(op, Gather) else op.operands[2]
    windowed = (d for d in range(len(target)) if d not in dims.collapsed + dims.operand_batch)
    spans = iter(
        target[dim]
        if dim not in dims.indexed and picked.shape[along] == op.operand.shape[dim]
        else object()
        for dim, along in zip(windowed, dims.window, strict=True)
    )
    labels = [next(spans if dim in dims.window else picks) for dim in range(picked.rank)]
    if isinstance(op, Gather):
        return [target, index], [labels]
    return [target, index, labels], [target]


def index_components(op: Gather | Scatter) -> list[Value]:
    """One value for each indexed dimension, or none if they can't be told apart."""
    indices, dims = op.operands[1], op.dims
    if len(dims.indexed) == 1:
        return [indices]
    joined = before_annotations(indices).producer
    if joined is None or joined.short_name != "concatenate" or not joined.is_static:
        return []
    is_split = joined.attribute("dimension") == dims.index_vector and all(
        part.shape[dims.index_vector] == 1 for part in joined.operands
    )
    return joined.operands if is_split else []


def counts(array: Array, dim: int) -> bool:
    """Whether it is 0, 1, 2 and so on along that dimension."""
    return bool((np.moveaxis(array, dim, -1) == np.arange(array.shape[dim])).all())


def _mixes_rows(op: Op) -> Declined:
    return Declined(f"{op.short_name} mixes the values of different tokens")
