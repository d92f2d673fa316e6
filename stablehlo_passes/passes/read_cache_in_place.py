"""Let decoding's products read a cache of keys or values as it lies, with no transposed copy.

A cache is `[batch, position, head, depth]`. cuBLAS wants a product's batch dimensions first, so for
each token XLA transposes all of it. Here the heads are no batch dimension: every query meets every
head, and what does not belong together is masked. That multiplies the arithmetic by the number of
heads, and for a few queries it still takes less time than reading the cache once.
Queries times heads may be at most 128.

For the keys, the mask is a zero in the query, and zero times NaN is NaN. So where a score is NaN,
the guard computes each head's scores from its own keys alone.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from stablehlo_passes.analysis.axes import Axes, Axis, AxisPool, Labelled, common, flatten, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Cause, Declined, Reason, decline_if_any
from stablehlo_passes.framework.passes import Gain, PassContext, option
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Builder, Value, walls
from stablehlo_passes.ir.ops import Broadcast, Dot, DotDims, Reshape
from stablehlo_passes.ir.types import F32, F64, is_float
from stablehlo_passes.recognition.placement import Placement
from stablehlo_passes.recognition.products import label_others

_MOST_COLUMNS = 128
"""Queries times heads. Up to that, a product's time is that of reading its large operand."""


@dataclass(frozen=True)
class ReadCacheInPlace(Rule[Dot]):
    """Let decoding's products read a cache of keys or values with no transposed copy."""

    name = "read-cache-in-place"
    gain = Gain("{count} cache{s} read in place")
    exact = False
    root = Dot

    min_bytes: int = option(0, "leave smaller caches alone", minimum=0)

    def is_candidate(self, op: Dot) -> bool:
        return op.is_static and bool(op.dims.lhs_batch)

    def rewrite(self, op: Dot, context: PassContext) -> Rewrite | None:
        read = _Read.of(op)
        if not read or read.cache.value.type.nbytes < self.min_bytes * context.module.partitions:
            return None
        read.require_support(context.shardings)
        result = read.build(LabelledBuilder(context.rewriter), read.placement(context.shardings))
        return Rewrite(f"reads a cache of {read.cache.value.type} in place", result)


class _Read:
    """A batched product of a few rows with a cache whose last dimensions are head and depth."""

    def __init__(self, op: Dot, side: int, cache: Value) -> None:
        """`cache` is the operand on that side, or what it is before the model repeats its heads."""
        self._op, self._large, pool = op, op.operands[side], AxisPool()
        self.cache = pool.labelled(cache, range(cache.rank))
        *batch, position, head, depth = self.cache.layout
        repeats = pool.get("repeats", self._large.shape[-2] // cache.shape[-2])
        layout = (*batch, position, head + repeats, depth)
        self._small, self._result, _ = label_others(op, side, layout, pool, "queries")
        self._rows = repeats + without(self._small.axes, flatten(layout))
        self._has_keys = op.contracted_dims[side] == (cache.rank - 1,)

    @staticmethod
    def of(op: Dot) -> "_Read | None":
        for side, large in enumerate(op.operands):
            interleaved = [*range(large.rank - 3), large.rank - 2]
            is_interleaved = large.rank > 2 and sorted(op.batch_dims[side]) == interleaved
            if not is_interleaved or len(op.contracted_dims[side]) != 1 or not large.type.size:
                continue
            cache = _before_repeating(large)
            length, heads, _ = cache.shape[-3:]
            small = op.operands[1 - side]
            queries = math.prod(small.shape[dim] for dim in op.free_dims[1 - side])
            rows = queries * large.shape[-2] // heads
            # XLA fuses a product of one row as a sum, which needs no transpose.
            if rows > 1 and 1 < heads <= _MOST_COLUMNS // rows and length > rows * heads:
                return _Read(op, side, cache)
        return None

    def require_support(self, shardings: Shardings) -> None:
        op, cache = self._op, self.cache.value
        decline_if_any(walls.between({cache, self._small.value}, op.results)[:1])
        if not all(is_float(x.dtype) for x in (*op.operands, op.result)):
            raise Declined(Reason("the product is not of floats", Cause.INHERENT))
        if any(shardings.splits(x, range(cache.rank)[-3:]) for x in (self._large, cache)):
            raise Declined(
                "its heads, positions or depth are sharded, so this would add communication"
            )

    def placement(self, shardings: Shardings) -> Placement:
        """The batch's shards, each of which has a guard of its own."""
        batch, dims = flatten(self.cache.layout[:-3]), len(self._op.dims.lhs_batch)
        layout = tuple(common(dim, batch) for dim in self._result.layout[:dims])
        return Placement.like(Labelled(self._op.result, layout), shardings, "the batch")

    def build(self, b: LabelledBuilder, placement: Placement) -> Value:
        *batch, position, head, depth = self.cache.layout
        own = flatten(batch) + head + self._rows
        met = (Axis(b.size(head), "the cache's head"),)

        def on_diagonal(x: Labelled) -> Labelled:
            x = b.arranged(x, spread(own + met + depth))
            return b.select(b.compare("EQ", b.positions(head), b.positions(met)), x, 0)

        # Each operand gets one dimension for heads and depth, or XLA would transpose it after all.
        cache = Labelled(self.cache.value, (*batch, position, met, depth))
        flat = b.arranged(cache, (*batch, position, met + depth))
        if self._has_keys:
            q = b.arranged(self._small, (*batch, head, self._rows, depth))
            scores = self._product(b, on_diagonal(q), flat, met + depth)
            result = self._guarded(b.plain, placement, b.arranged(scores, spread(scores.axes)), q)
        else:
            result = b.reduce(
                "add", on_diagonal(self._product(b, self._small, flat, position)), met
            )
        return b.arrange(result, self._result.layout)

    def _product(self, b: LabelledBuilder, x: Labelled, flat: Labelled, summed: Axes) -> Labelled:
        """With the original's precision and type of result."""
        *batch, position, columns = flat.layout
        rows, leading = self.cache.layout[-2] + self._rows, tuple(range(len(batch)))
        layout = (*batch, rows, position if self._has_keys else columns)
        dims = DotDims(leading, leading, (len(batch) + 1,), (flat.layout.index(summed),))
        attrs = {"dot_dimension_numbers": dims.to_attribute(b.plain.module.context)}
        operands = [b.arrange(x, (*batch, rows, summed)), flat.value]
        result = b.tensor_type(layout, self._op.result.dtype)
        return Labelled(b.plain.clone(self._op, operands, [result], attrs).result, layout)

    def _guarded(self, b: Builder, placement: Placement, fast: Labelled, q: Labelled) -> Labelled:
        """The slow branch is a sum of products, for which XLA reserves no copy of the cache."""
        k = self.cache
        wide = F64 if any(x.value.dtype == F64 for x in (fast, q, k)) else F32

        def of_a_shard(b: LabelledBuilder, shards: Mapping[Labelled, Labelled]) -> list[Labelled]:
            def original(inner: Mapping[Labelled, Labelled]) -> list[Labelled]:
                keys, queries = (b.convert(inner[shards[x]], wide) for x in (k, q))
                # In any order of axes but the cache's, XLA would store these products.
                products = b.multiply(b.arranged(keys, (*k.layout, self._rows)), queries)
                return [b.reduce("add", products, k.layout[-1])]

            is_nan = b.compare("NE", shards[fast], shards[fast])
            return b.guarded(is_nan, [shards[fast]], [shards[q], shards[k]], original)

        return placement.per_shard(b, [fast, q, k], [(fast.axes, fast.value.dtype)], of_a_shard)[0]


def _before_repeating(large: Value) -> Value:
    """`jnp.repeat` of heads is a broadcast to `[..., head, repeat, depth]`, and a reshape."""
    merge = walls.before_annotations(large).producer
    spread = (
        walls.before_annotations(merge.operand).producer if isinstance(merge, Reshape) else None
    )
    if not isinstance(spread, Broadcast) or not spread.is_static:
        return large
    *leading, heads, repeats, depth = (1, 1, 1, *spread.result.shape)[-max(spread.result.rank, 3) :]
    kept = (*range(len(leading) + 1), len(leading) + 2)
    is_repeat = spread.dims == kept and spread.operand.shape == (*leading, heads, depth)
    is_merged = repeats > 1 and large.shape == (*leading, heads * repeats, depth)
    return spread.operand if is_repeat and is_merged else large
