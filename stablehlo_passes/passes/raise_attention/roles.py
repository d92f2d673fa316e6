"""Sorts the axes of an attention into the few that a kernel has."""

from collections.abc import Sequence
from dataclasses import dataclass

from stablehlo_passes.analysis.axes import Axes, Labelled, Layout, size_of, union, without
from stablehlo_passes.ir.attention import Sizes
from stablehlo_passes.ir.types import DType


@dataclass(frozen=True)
class Roles:
    batch: Axes
    key_heads: Axes
    group: Axes
    """The heads that share one key head."""
    queries: Axes
    keys: Axes
    depth: Axes
    value_depth: Axes

    @staticmethod
    def assign(
        scores: Axes,
        keys: Axes,
        q: Labelled,
        keyed: Sequence[Labelled],
        masked: Axes,
        depth: Axes,
        value_depth: Axes,
    ) -> "Roles":
        """Any choice is correct. This one lets a causal mask be seen, and avoids transposes."""
        rows = without(scores, keys)
        own = without(rows, union(*(x.axes for x in keyed)))
        dims = dict.fromkeys(tuple(a for a in own if a.origin == axis.origin) for axis in own)
        likeliest = sorted(dims, key=lambda dim: (dim[0] not in masked, -size_of(dim)))
        # On a grid, the queries span as many dimensions as the keys do.
        chosen = union(*likeliest[: len({axis.origin for axis in keys})])
        queries = tuple(axis for axis in own if axis in chosen)

        order = union(without(rows, q.axes), q.axes)
        shared = tuple(axis for axis in order if axis in rows and axis not in own)
        after_queries = order[order.index(queries[0]) :] if queries else ()
        key_heads = tuple(axis for axis in shared if axis in after_queries)
        if len(shared) > 1 and key_heads in ((), shared):
            key_heads = shared[-1:]
        batch, group = without(shared, key_heads), without(own, queries)
        return Roles(batch, key_heads, group, queries, keys, depth, value_depth)

    @property
    def heads(self) -> Axes:
        return self.key_heads + self.group

    @property
    def q(self) -> Layout:
        return (self.batch, self.queries, self.heads, self.depth)

    @property
    def k(self) -> Layout:
        return (self.batch, self.keys, self.key_heads, self.depth)

    @property
    def v(self) -> Layout:
        return (self.batch, self.keys, self.key_heads, self.value_depth)

    @property
    def out(self) -> Layout:
        return (self.batch, self.queries, self.heads, self.value_depth)

    @property
    def lse(self) -> Layout:
        return (self.batch, self.heads, self.queries)

    def bias(self, varying: Axes) -> Layout:
        """The smallest layout for a bias that varies along those axes."""
        batch, heads = (dim if set(dim) & set(varying) else () for dim in (self.batch, self.heads))
        return (batch, heads, self.queries, self.keys)

    def sizes(self, dtype: DType) -> Sizes:
        dims = (self.batch, self.heads, self.key_heads, self.queries, self.keys, self.depth)
        return Sizes(dtype, *map(size_of, (*dims, self.value_depth)))
