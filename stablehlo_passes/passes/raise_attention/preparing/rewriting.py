"""Tries other forms of the loops and `shard_map`s with attention, and keeps those that are fused.

A loop over chunks is removed (`lanes`). A scan or a `shard_map` that passes the scores to its
gradient has them computed again there (`scans`, `shard_maps`). A loop that does both gets both, or
else the second alone.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from stablehlo_passes.analysis.evaluation import inputs_of
from stablehlo_passes.analysis.memory import peak_inside
from stablehlo_passes.analysis.turns import Turns
from stablehlo_passes.composites.attention.description import Form
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.lowering import lowering_for
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.ir import Op, Source, Value
from stablehlo_passes.ir.effects import OWN_REGION, is_pure, ops_outside_own_decompositions
from stablehlo_passes.ir.ops import Barrier, Dot, While
from stablehlo_passes.ir.precision import Rounding
from stablehlo_passes.ir.sharding import ShardMap
from stablehlo_passes.ir.types import is_float
from stablehlo_passes.ir.walks import reach, source_of
from stablehlo_passes.passes.raise_attention import reasons
from stablehlo_passes.passes.raise_attention.lookalikes import find_lookalike
from stablehlo_passes.passes.raise_attention.paths import Path
from stablehlo_passes.passes.raise_attention.preparing import scans, shard_maps
from stablehlo_passes.passes.raise_attention.preparing.concatenations import (
    paths_among,
    split_sink_columns,
)
from stablehlo_passes.passes.raise_attention.preparing.draft import Draft, copy_loop, copy_ops
from stablehlo_passes.passes.raise_attention.preparing.lanes import Lanes
from stablehlo_passes.recognition.recognizer import Search

_LARGEST_BIAS = 1 << 31
"""A kernel may refuse a larger one, and the composite would then store all the scores."""


class Raised(NamedTuple):
    """An attention that is fused in a draft, and not yet reported."""

    form: Form
    bias_size: int
    description: str
    source: Source | None
    rounding: Rounding


@dataclass(frozen=True)
class _Attempt:
    originals: tuple[Op, ...]
    """A loop or a `shard_map`, and its gradient if that reads the scores."""
    products: tuple[Dot, ...]
    removes_loops: bool

    def is_current(self) -> bool:
        """Another draft may have made its originals dead, or equal to others."""
        return not any(op.is_erased for op in self.originals)

    def without(self, failed: Container[Dot]) -> "_Attempt | None":
        """What to try next, after the attentions of those products have failed."""
        if self.removes_loops:
            return replace(self, removes_loops=False) if len(self.originals) == 2 else None
        rest = tuple(x for x in self.products if x not in failed)
        return replace(self, products=rest) if rest else None


_Copies = dict[Op, Dot]
"""Each product of q and k in a draft, with the original."""


class RegionRewriter:
    def __init__(
        self, search: Search, raise_at: Callable[[Path, bool], Raised | None], must_pay: bool
    ) -> None:
        """`raise_at` is told whether the attention must pay by itself."""
        self._context, self._constants = search.context, search.constants
        self._b, self._raise_at, self._must_pay = search.context.rewriter, raise_at, must_pay
        self._refusals: dict[Source | None, Declined] = {}
        self._room = 0.0

    def run(self) -> dict[Source | None, Declined]:
        """Gives the reasons why drafts were discarded, by the line of the attention's product."""
        # Inner regions go first, since an outer one's draft copies them.
        for depth in sorted({depth for depth, _ in self._regions()}, reverse=True):
            attempts = list(self._attempts([x for at, x in self._regions() if at == depth]))
            while attempts:
                attempts = self._try_all(attempts)
        return self._refusals

    def _regions(self) -> list[tuple[int, Op]]:
        ops = ops_outside_own_decompositions(self._context.module)
        regions = (op for op in ops if isinstance(op, While) or op.name == ShardMap.NAME)
        return [(len([*op.ancestors()]), op) for op in regions if not op.attribute(OWN_REGION)]

    def _attempts(self, regions: list[Op]) -> Iterator[_Attempt]:
        """No two share an op."""
        taken: set[Op] = set()
        for op in regions:
            paths, is_map = paths_among(op.regions[-1].ops), op.name == ShardMap.NAME
            products = [*dict.fromkeys(x.product for x in paths if is_map or _may_be_attention(x))]
            if not products or op in taken or not _can_copy(op):
                continue
            if is_map:
                gradients, is_chunked = {x: shard_maps.gradient_of(op, x) for x in products}, False
            elif turns := Turns.of(op, self._constants):
                gradients = {x: scans.gradient_of(turns, x) for x in products}
                # A loop around several softmaxes is there for the memory of a whole model.
                is_chunked = len(paths) == 1 and self._may_remove(turns, products[0])
            else:
                continue
            backward = next((x for x in gradients.values() if x and x not in taken), None)
            if backward and _can_copy(backward):
                taken.add(backward)
                passing = tuple(x for x in products if gradients[x] is backward)
                yield _Attempt((op, backward), passing, is_chunked and _is_plain(backward))
            elif is_chunked and not scans.stacks_of_softmax(self._turns(op), products[0]):
                yield _Attempt((op,), tuple(products), removes_loops=True)

    def _may_remove(self, turns: Turns, product: Dot) -> bool:
        if self._must_pay and self._context.target.is_cpu:
            return False  # Chunks that fit the cache are what a CPU wants.
        return _works_on_chunks(turns, product) and not self._slices_shards(turns.loop)

    def _slices_shards(self, loop: While) -> bool:
        """Whether the chunked axis is sharded. All chunks at once would need other collectives."""
        reads = (op for op in loop.body.ops if op.short_name == "dynamic_slice" and op.is_static)
        try:
            return any(
                self._context.shardings.splits(op.operand, [dim])
                for op in reads
                for dim, size in enumerate(op.result.shape)
                if size < op.operand.shape[dim]
            )
        except Declined:  # The matcher will say that the shardings are unknown.
            return True

    def _try_all(self, attempts: list[_Attempt]) -> list[_Attempt]:
        """Gives the attempts that follow. Drafts are built together, to infer shardings once."""
        context, drafts, following = self._context, [], []
        if any(attempt.removes_loops for attempt in attempts):
            self._room = self._free_memory()
        for attempt in filter(_Attempt.is_current, attempts):
            draft, copies = self._draft(attempt)
            if copies:
                drafts.append((attempt, draft, copies))
            else:
                draft.discard()
                following.append(attempt.without(attempt.products))
        context.module.is_simplified = False
        simplify(self._b)
        context.infer_shardings_again()
        try:
            for attempt, draft, copies in drafts:
                if attempt.is_current():
                    with context.attempt(attempt.originals[0]):
                        following.append(self._judge(attempt, draft, copies))
        finally:
            for _, draft, _ in drafts:
                draft.discard()
            self._b.erase_unused_functions()
            context.infer_shardings_again()
        return [attempt for attempt in following if attempt]

    def _draft(self, attempt: _Attempt) -> tuple[Draft, _Copies]:
        """It has no copies if it could not be built."""
        b, loop = self._b, attempt.originals[0]
        made: tuple[dict[Value, Value], ...]
        if len(attempt.originals) == 2:
            pair = self._recomputation(loop, attempt.originals[1], attempt.products)
            results, made = pair.build(), pair.copies
        else:
            assert isinstance(loop, While)
            b.insert_before(loop)
            made = (self._apart_from_the_forward_pass(loop),)
            results = copy_loop(b, loop, lambda: copy_ops(b, loop.body.ops[:-1], made[0]), made[0])
        draft = Draft(b, attempt.originals, {x: y for x, y in results.items() if x.is_used})
        scores = {each[x.result]: x for each in made for x in attempt.products if x.result in each}
        try:
            if attempt.removes_loops:
                scores = self._remove_loops(scores)
        except Declined:
            scores = {}
        draft.seal()
        return draft, {x.producer: y for x, y in scores.items() if x.producer}

    def _recomputation(
        self, forward: Op, backward: Op, products: tuple[Dot, ...]
    ) -> scans.Recomputation | shard_maps.Recomputation:
        if forward.name == ShardMap.NAME:
            return shard_maps.Recomputation(self._b, forward, backward, products)
        turns = self._turns(forward), self._turns(backward)
        return scans.Recomputation(self._b, *turns, products, self._context.shardings)

    def _apart_from_the_forward_pass(self, loop: While) -> dict[Value, Value]:
        """New inputs for a gradient's loop that repeats the forward pass, as under a checkpoint.

        Without a barrier in the body, only the loop kept the two from being merged.
        """
        ops = loop.body.ops
        has_gradient = sum(isinstance(op, Dot) and bool(op.dims.lhs_batch) for op in ops) > 2
        if not has_gradient or any(isinstance(op, Barrier) for op in ops):
            return {}
        inputs = [
            x for x in dict.fromkeys(inputs_of(loop)) if not self._constants.is_from_constants(x)
        ]
        floats = [x for x in inputs if x.is_static and is_float(x.dtype)]
        return dict(zip(floats, self._b.barrier(*floats) if floats else (), strict=True))

    def _remove_loops(self, scores: dict[Value, Dot]) -> dict[Value, Dot]:
        """The gradient's goes first, since its indices may be in the other's stacks."""
        found = {}
        for x, original in reversed(scores.items()):
            if x.producer and not x.producer.is_erased:
                turns = self._turns(x.block.owner)
                lanes = Lanes(self._b, turns)
                results = {y: lanes.result(y.index) for y in turns.loop.results if y.is_used}
                if x not in lanes.laned:
                    raise Declined("the scores can't be computed for all turns at once")
                found[source_of(lanes.laned[x], {"transpose"})] = original
                self._b.replace_values(results)
        return found

    def _turns(self, loop: Op) -> Turns:
        turns = Turns.of(loop, self._constants)
        assert turns is not None
        return turns

    def _judge(self, attempt: _Attempt, draft: Draft, copies: _Copies) -> _Attempt | None:
        """Raises the attention in the draft, and keeps that or gives the next attempt."""
        # Only a loop with no side effect is priced whole. In any other draft, each call must pay.
        prices_whole = all(isinstance(op, While) and is_pure(op) for op in attempt.originals)
        split_sink_columns(self._b, draft.ops)
        paths: dict[Op, Path] = {path.product: path for path in paths_among(draft.ops)}
        raised: list[Raised] = []
        refusals: dict[Dot, Declined] = {}
        for product, original in copies.items():
            if product.is_erased or original in refusals:
                continue
            try:
                path = paths.get(product)
                found = path and self._raise_at(path, self._must_pay and not prices_whole)
                if not found or not product.is_erased:
                    raise Declined(reasons.UNKNOWN_GRADIENT)
                raised.append(found)
            except Declined as refusal:
                refusals[original] = refusal
        try:
            if raised and not refusals and prices_whole and self._must_pay:
                self._require_gain(draft, [x.form for x in raised])
            if raised and not refusals and attempt.removes_loops:
                self._require_room(draft, raised)
        except Declined as refusal:
            refusals = dict.fromkeys(attempt.products, refusal)
        if refusals:
            self._b.roll_back()
            draft.discard()
            self._refusals.update((x.source, refusal) for x, refusal in refusals.items())
            return attempt.without(refusals)
        for x in attempt.products:
            self._refusals.pop(x.source, None)
        if raised:
            draft.keep()
        for each in raised:
            self._context.rewritten(each.description, each.source, rounding=each.rounding)
        return None

    def _require_gain(self, draft: Draft, forms: list[Form]) -> None:
        """Prices the new loops, with the kernels in them, against the old ones."""
        form = min(forms, key=lambda x: (min(x.sizes.queries, x.sizes.keys), not x.is_training))
        lowering = lowering_for("attention", form, self._context.target)
        self._b.created += draft.ops
        try:
            lowering.require_gain(form, draft.replacements, self._context)
        finally:
            self._b.created.clear()

    def _free_memory(self) -> float:
        try:
            return self._context.target.memory - self._context.costs.peak_bytes
        except Declined:
            return 0

    def _require_room(self, draft: Draft, raised: list[Raised]) -> None:
        """The estimate is rough, so only half of the free memory may be taken."""
        for each in raised:  # A composite that no kernel takes would store all the scores.
            lowering_for("attention", each.form, self._context.target)
        needed = max(peak_inside(x, self._context.costs.bytes_of) for x in draft.holders)
        pairs = max(map(_pairs_stored, raised))
        needed += 4 * pairs
        if needed > self._room / 2 or pairs > _LARGEST_BIAS:
            raise Declined(reasons.no_room_for_all_chunks(needed))


def _pairs_stored(raised: Raised) -> int:
    """How many numbers the kernel's calls need that have an entry for each query and key."""
    form, sizes = raised.form, raised.form.sizes
    square = sizes.queries * sizes.keys
    if form.has_bias_gradient or form.dropout_size:
        return sizes.batch * sizes.heads * square
    return form.has_bias * raised.bias_size * (sizes.queries if raised.bias_size % square else 1)


def _may_be_attention(path: Path) -> bool:
    """A loop that runs only for its residuals has no product with v, but still has heads."""
    return bool(path.product.dims.lhs_batch or find_lookalike(path.exponential))


def _can_copy(region: Op) -> bool:
    """A copy of a partial sum would not be known as one."""
    return not any(x.is_partial_sum for op in region.nested_ops() for x in op.results)


def _is_plain(loop: Op) -> bool:
    return is_pure(loop) and not any(op.wall for op in loop.nested_ops())


def _works_on_chunks(turns: Turns, product: Dot) -> bool:
    """A quick test that spares a scan over layers its draft. `Lanes` has the proof."""

    def sources(x: Value) -> list[Value]:
        x = turns.source(x)
        return x.producer.operands if x.producer and x.block == turns.body else []

    read = map(turns.source, reach([product.result], sources))
    carries = (x for x in read if x.producer is None and x.block == turns.body)
    return (
        turns.count > 1
        and all(turns.table(x) is not None for x in carries)
        and _is_plain(turns.loop)
    )
