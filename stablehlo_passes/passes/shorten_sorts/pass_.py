"""Sort less of a vocabulary, as sampling a token allows.

    sort(x)[-k:]                     ==  top_k(x, k), in reverse
    sort(x after a top-k filter)     ==  the filler, and then a sort of those k
    sort_by_key(argsort(x), values)  ==  zeros.at[argsort(x)].set(values)

The results have the same bits, with ties and NaN in their places, so a seed gives the same tokens.
The first form on a GPU, and the second anywhere, test their rows on the device. They run the
original sort for a NaN, or for more elements beside the filler than were expected.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from stablehlo_passes.analysis.axes import Axis, AxisPool, Labelled, flatten
from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Op, Rewriter, Value, traits, walls
from stablehlo_passes.ir.walks import reach
from stablehlo_passes.passes.shorten_sorts import forms
from stablehlo_passes.passes.shorten_sorts.orders import SORTS, Order, order_of
from stablehlo_passes.passes.shorten_sorts.spotting import (
    Ends,
    filtered_ends,
    keeps_places,
    sorts_a_permutation,
    used_ends,
)
from stablehlo_passes.recognition.placement import Placement

_SHORTER = 4
"""A form must sort at most one element in this many."""

Form = Callable[[Rewriter, Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class ShortenSorts(Rule[Op]):
    """Sort only the elements that are read, or that a top-k filter has left."""

    name = "shorten-sorts"
    gain = Gain("{count} sort{s} shortened")
    exact = True
    root = Op
    simplifies = True

    def is_candidate(self, op: Op) -> bool:
        """A `top_k` counts if it sorts whole rows."""
        return op.short_name in SORTS and op.is_static and op.result.shape == op.operand.shape

    def may_gain(self, flow: Dataflow) -> bool:
        if not (sorts := [op for op in flow.named(*SORTS) if self.is_candidate(op)]):
            return False
        later = flow.downstream(sorts, lambda op: len(op.operands) == 1)
        is_cut = any(op.operand in later for op in flow.named(*traits.SLICING))
        return is_cut or len(flow.named(*SORTS)) > 1

    def roots(self, context: PassContext) -> list[Op]:
        """The last first, while the sorts that give it its operands are still as they were."""
        return super().roots(context)[::-1]

    def rewrite(self, op: Op, context: PassContext) -> Rewrite | None:
        if (order := order_of(op)) is None:
            return None
        constants, ends = context.constants, Ends(order.length, False)
        form: Form
        if sorts_a_permutation(order, constants):
            text, form = "a scatter moves all", forms.inverting
        elif op.short_name == "sort" and len(op.operands) > 1 and not op.attribute("is_stable"):
            return None  # Only XLA's own sort puts the ties where it would.
        elif _SHORTER * (used := used_ends(order, constants)).count <= order.length:
            text, ends = f"top_k finds {used.count:,}", used
            form = partial(forms.by_top_k, order=order, ends=ends, is_for_cpu=context.target.is_cpu)
        elif (kept := filtered_ends(order, constants)) and _SHORTER * kept.count <= order.length:
            text = f"a sort takes only {kept.count:,}"
            form = partial(forms.of_filtered, order=order, ends=kept)
        else:
            return None
        readers = reach(
            [op], lambda x: filter(keeps_places, (u for y in x.results for u in y.users))
        )
        decline_if_any(walls.reasons(readers if ends.count < order.length else [op]))
        new = dict(zip(op.results, on_each_shard(order, form, ends, context), strict=True))
        return Rewrite(f"{text} of a sort's {order.length:,} elements", new)


def on_each_shard(order: Order, form: Form, ends: Ends, context: PassContext) -> list[Value]:
    """The results, padded to their old shape where the form gives only their ends."""
    op, dim, builder, pool = order.op, order.dim, context.rewriter, AxisPool()
    layout = tuple(map(pool.get, range(op.operand.rank), op.operand.shape))
    batch, row, short = flatten(layout[:dim] + layout[dim + 1 :]), layout[dim], Axis(ends.count, 0)
    operands = [Labelled(x, layout) for x in op.operands]
    placement = Placement.like(Labelled(op.result, layout), context.shardings, "the rows")
    if placement.splits(row) or context.shardings.splits(op.operand, [dim]):
        raise Declined("the sorted dimension is sharded")

    def of_a_shard(b: LabelledBuilder, shards: Mapping[Labelled, Labelled]) -> list[Labelled]:
        results = form(builder, [b.arrange(shards[x], (batch, row)) for x in operands])
        return [Labelled(x, (batch, (short,))) for x in results]

    types = [((*batch, short), x.dtype) for x in op.results]
    results = placement.per_shard(builder, operands, types, of_a_shard)
    unread = order.length - ends.count
    zeros = {dim: (unread, 0, 0) if ends.is_last else (0, unread, 0)}
    cut = (*layout[:dim], (short,), *layout[dim + 1 :])
    return [builder.pad_along(LabelledBuilder(builder).arrange(x, cut), zeros) for x in results]
