"""Builds a matmul again part by part, each on as few rows as it needs.

Tables and sums get two more rows here, a first and a last, for the indices below and above their
range. A gather clamps those and a scatter drops them, but in this form both gradients of a layer
can share one sum over the edges.
"""

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import NamedTuple

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, common, size_of, union, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.analysis.lookups import UNORDERED_SUM, Lookup
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.attributes import Assembly
from stablehlo_passes.ir.ops import Dot
from stablehlo_passes.ir.types import I32, DType, accumulator_of, with_entry
from stablehlo_passes.passes.multiply_before_gather.parts import OperandPart, Range, ResultPart

_HIGHEST = Assembly("#stablehlo<precision HIGHEST>")


class _Sums(dict[Hashable, tuple[Value, Value]]):
    """The sums and counts that earlier rewrites have built."""


class _Segments(NamedTuple):
    sums: Labelled
    counts: Labelled


class Matmul:
    """`own` is the operand that has a row for each edge."""

    def __init__(
        self, op: Dot, own: Labelled, other: Labelled, result: Labelled, context: PassContext
    ) -> None:
        self._op, self._own, self._other, self._result = op, own, other, result
        self._context, self._b = context, LabelledBuilder(context.rewriter)
        self._wide = accumulator_of(max(op.result.dtype, op.lhs.dtype, key=lambda x: x.itemsize))
        self._contracted = without(own.axes, result.axes)

    def of_gathered(self, parts: Sequence[OperandPart]) -> Value | None:
        """The new result, if a part is gathered along axes that are all kept, or all summed."""
        whole, b = parts[0].where.whole, self._b
        is_summed = bool(whole) and _within(whole, self._contracted)
        if not any(map(self._can_move, parts)) or (
            common(whole, self._other.axes) and not is_summed
        ):
            return None
        terms = []
        for part in parts:
            other = self._cut(self._other, part.where) if is_summed else self._other
            summed = common(part.tensor.axes, other.axes)
            summed = without(summed, self._result.axes)
            terms.append(b.convert(self._term(part, other, summed), self._wide))
        joined = reduce(b.add, terms) if is_summed or not whole else self._joined(terms, parts)
        return b.arrange(b.convert(joined, self._op.result.dtype), self._result.layout)

    def _can_move(self, part: OperandPart) -> bool:
        if (lookup := part.lookup) is None or common(lookup.index.axes, part.where.own):
            return False
        is_kept = not common(lookup.picks, self._other.axes)
        is_kept &= not common(lookup.index.axes, self._contracted)
        return is_kept or _within(lookup.picks, self._contracted)

    def _term(self, part: OperandPart, other: Labelled, summed: Axes) -> Labelled:
        b, lookup = self._b, part.lookup
        if lookup is None or not self._can_move(part):
            # The terms may cancel, so none is rounded before they are added.
            return self._dot(reduce(b.convert, part.dtypes, part.tensor), other, summed, self._wide)
        self._require_unsharded(lookup)
        rows = (Axis(size_of(lookup.rows) + 2, "rows"),)
        table = self._with_borders(lookup.table, lookup.dim, rows, part.fill)
        table = reduce(b.convert, part.dtypes, table)
        if not common(lookup.picks, summed):
            product = self._dot(table, other, summed, self._wide)
            return b.take(product, rows, self._shifted(lookup))
        if self._context.target.deterministic:
            raise Declined(UNORDERED_SUM)
        sums, counts = self._segments(other, lookup, rows)
        table = b.select(b.compare("GT", counts, 0), b.convert(table, self._wide), 0)
        return self._dot(table, sums, without(summed, lookup.picks) + rows, self._wide)

    def summed(self, parts: Sequence[ResultPart]) -> dict[Value, Value]:
        """New values for the scatters that sum over the edges, and for the other parts."""
        b, whole, edges = self._b, parts[0].where.whole, without(self._own.axes, self._other.axes)
        moved = [x for x in parts if x.lookup and _within(x.lookup.picks, edges)]
        moved = [x for x in moved if x.lookup and _within(x.lookup.index.axes, self._own.axes)]
        if not moved or common(whole, self._own.axes):
            return {}
        new = {}
        for part in parts:
            b.plain.insert_before(part.scatter if part in moved and part.scatter else self._op)
            other = self._cut(self._other, part.where) if whole else self._other
            if part in moved and part.scatter and part.lookup:
                new[part.scatter.result] = self._sum(part.lookup, part.bias, other)
            else:
                product = self._dot(self._own, other, self._contracted, self._op.result.dtype)
                new[part.tensor.value] = b.arrange(
                    b.convert(product, self._op.result.dtype), part.tensor.layout
                )
        return new

    def _sum(self, lookup: Lookup, bias: Labelled | None, other: Labelled) -> Value:
        self._require_unsharded(lookup)
        b, rows = self._b, (Axis(size_of(lookup.rows) + 2, "rows"),)
        segments = self._segments(self._own, lookup, rows)
        sums, counts = (self._cut(x, Range(rows, 1, lookup.rows)) for x in segments)
        total = self._dot(sums, b.convert(other, self._wide), self._contracted, self._wide)
        if bias:
            total = b.add(total, b.multiply(*(b.convert(x, self._wide) for x in (counts, bias))))
        total = b.select(b.compare("GT", counts, 0), total, 0)
        total = b.add(b.convert(lookup.table, self._wide), total)
        return b.arrange(b.convert(total, lookup.table.value.dtype), lookup.table.layout)

    def _segments(self, x: Labelled, lookup: Lookup, rows: Axes) -> _Segments:
        """For each row, the sum of x over the edges that name it, and the number of those."""
        b, index, known = self._b, lookup.index, self._context.shared(_Sums)
        batch, axes = without(index.axes, lookup.picks), union(x.axes, index.axes)
        roles = tuple(
            (a.size, a in lookup.picks, a in index.axes and index.axes.index(a) + 1) for a in axes
        )
        key = x.value, index.value, roles, size_of(rows), self._wide
        if key not in known or not all(map(self._is_at_hand, known[key])):
            shifted = self._shifted(lookup)
            terms = b.convert(x, self._wide), b.scalar(1, I32)
            sums, counts = (b.put(each, rows, shifted, lookup.picks).value for each in terms)
            known[key] = sums, counts
        sums, counts = known[key]
        layout = (*spread(batch), rows)
        rest = spread(without(x.axes, index.axes))
        return _Segments(Labelled(sums, layout + rest), Labelled(counts, layout))

    def _is_at_hand(self, x: Value) -> bool:
        """A rewrite that was declined has taken its ops back."""
        op = x.producer
        return bool(
            op and not op.is_erased and op.block == self._op.block and op.precedes(self._op)
        )

    def _shifted(self, lookup: Lookup) -> Labelled:
        b, index, size = self._b, lookup.index, size_of(lookup.rows)
        above = b.select(b.is_index(index, size), b.add(b.convert(index, I32), 1), size + 1)
        return b.select(b.compare("LT", index, 0), 0, above)

    def _with_borders(self, table: Labelled, dim: int, rows: Axes, fill: float | None) -> Labelled:
        b, x = self._b.plain, table.value
        if fill is None:
            first, last = (b.slice_along(x, {dim: range(n, n + 1)}) for n in (0, x.shape[dim] - 1))
        else:
            first = last = b.full(x.type.with_shape(with_entry(x.shape, dim, 1)), fill)
        return Labelled(b.concatenate([first, x, last], dim), with_entry(table.layout, dim, rows))

    def _cut(self, x: Labelled, where: Range) -> Labelled:
        layout = x.layout
        if where.whole not in layout:
            layout = (where.whole, *spread(without(x.axes, where.whole)))
        value, dim = self._b.arrange(x, layout), layout.index(where.whole)
        if self._context.shardings.splits(value, [dim]):
            raise Declined("the weights are sharded along the dimension that would be cut")
        kept = range(where.start, where.start + size_of(where.own))
        part = self._b.plain.slice_along(value, {dim: kept})
        return Labelled(part, with_entry(layout, dim, where.own))

    def _joined(self, terms: Sequence[Labelled], parts: Sequence[OperandPart]) -> Labelled:
        whole = parts[0].where.whole
        rest = spread(without(self._result.axes, whole))
        pairs = zip(terms, parts, strict=True)
        values = [self._b.arrange(x, (part.where.own, *rest)) for x, part in pairs]
        return Labelled(self._b.plain.concatenate(values, 0), (whole, *rest))

    def _dot(self, x: Labelled, y: Labelled, summed: Axes, dtype: DType) -> Labelled:
        if self._context.target.is_cpu:  # It has no matmul that takes bf16 and gives f32.
            x, y = (self._b.convert(each, self._wide) for each in (x, y))
            dtype = self._wide
        product = self._b.dot(x, y, summed, dtype, self._op)
        # A product of half-precision numbers is exact in f32, but a GPU would round sums to TF32.
        is_widened = x.value.dtype != self._op.lhs.dtype and self._op.result.dtype == self._wide
        if is_widened and self._context.target.is_cuda and product.value.producer:
            product.value.producer.set_attribute("precision_config", [_HIGHEST] * 2)
        return product

    def _require_unsharded(self, lookup: Lookup) -> None:
        shardings, picked = self._context.shardings, lookup.picked
        edges = [dim for dim, axes in enumerate(picked.layout) if common(axes, lookup.picks)]
        table = lookup.table
        # Other axes, such as a batch of graphs, stay as they are.
        changing = lookup.rows + without(table.axes, (*lookup.index.axes, *self._result.axes))
        own = [dim for dim, axes in enumerate(table.layout) if common(axes, changing)]
        if shardings.splits(picked.value, edges) or shardings.splits(table.value, own):
            raise Declined("its edges or its nodes are sharded, so this would add communication")


def _within(axes: Axes, others: Axes) -> bool:
    return not without(axes, others)
