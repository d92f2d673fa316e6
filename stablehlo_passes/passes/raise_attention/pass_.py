"""Find attention in plain arithmetic, with its gradient, and emit composites.

    dropout(softmax(mask(cap(scale * q·kᵀ) + bias)))·v   ==   attention(q, k, v, bias, keep)

`paths` finds a product that leads to a summed exponential. `tracing` follows all that is computed
from it and proves which values are attention's results, `matching` checks that the composite can
give them, and `emitting` replaces them. Before that, `preparing` tries other forms of the loops and
`shard_map`s that save the scores or work in chunks.

With `only-profitable`, the cost model prices the lowered calls with all the kernels around them.
Under 16 queries or keys nothing is fused. Any estimated gain is enough in half precision without a
bias or dropout, and in training with at least 8 times as many keys as the head size, which saves
much memory. For a CPU it takes 512 queries and keys, and 4 times the head size. In half precision
it also takes a causal mask or a window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from stablehlo_passes.analysis.axes import AxisPool
from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.composites.attention.description import Form
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.framework.lowering import lowering_for, lowerings_for
from stablehlo_passes.framework.passes import Gain, PassContext, Tuning, option
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.ir import Op, Source
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.ops import Call, Dot
from stablehlo_passes.ir.types import F32
from stablehlo_passes.passes.raise_attention.emitting.emitter import Emitter
from stablehlo_passes.passes.raise_attention.lookalikes import find_lookalike
from stablehlo_passes.passes.raise_attention.matching.masking import BiasForm
from stablehlo_passes.passes.raise_attention.matching.matcher import Match, Matcher
from stablehlo_passes.passes.raise_attention.paths import Path, find_path
from stablehlo_passes.passes.raise_attention.preparing.concatenations import split_sink_columns
from stablehlo_passes.passes.raise_attention.preparing.rewriting import Raised, RegionRewriter
from stablehlo_passes.passes.raise_attention.survey import has_at_least, may_have_attention
from stablehlo_passes.passes.raise_attention.tracing.tracer import trace_scores
from stablehlo_passes.recognition.recognizer import Recognizer, Search
from stablehlo_passes.recognition.replacement import Replacement
from stablehlo_passes.recognition.sources import Sources


@dataclass(frozen=True)
class Guess:
    """That a product's result is the scores, and reaches the softmax along this path."""

    path: Path
    sources: Sources
    pool: AxisPool


@dataclass(frozen=True)
class RaiseAttention(Recognizer[Guess, Match]):
    """Find attention in plain arithmetic, with its gradient, and emit composites."""

    name = "raise-attention"
    gain = Gain("{count} of {tried} attention layer{s} fused")
    anchors = ("exponential", "exp2")
    kind: ClassVar[str] = "attention"
    tuned_by = Tuning([{"only_profitable": False, "min_scores": 0}])

    assume_visible_key: bool = option(
        False, "promise that the masks and biases leave every query at least one key"
    )
    only_profitable: bool = option(False, "raise only what the target's kernel runs, and gains by")
    min_scores: int = option(0, "leave an attention with fewer scores, with no remark", minimum=0)

    def guesses(self, anchor: Op, search: Search) -> Iterator[Guess]:
        """Key heads that are repeated are first taken for one head that several queries share.

        That fails where the copies are sharded or differentiated as heads of their own.
        """
        if path := find_path(anchor):
            for through_repeats in (True, False):
                yield Guess(path, Sources(search.constants, through_repeats), AxisPool())

    def match(self, guess: Guess, search: Search) -> Match | None:
        path, sources, pool = guess.path, guess.sources, guess.pool
        trace = trace_scores(path, sources, pool)
        if trace.problems and trace.softmax and trace.softmax.weighting:
            trace = trace_scores(path, sources, pool, expected=trace.softmax.weighting)
        if not trace.resembles_attention and not find_lookalike(path.exponential):
            return None

        target = search.context.target

        def require_support(form: Form) -> None:
            if self.only_profitable:
                lowering_for(self.kind, form, target)

        # Outside a named pipeline any lowering may follow, so its precision can't be relied on.
        lowerings = lowerings_for(self.kind, target)
        keeps_f32 = self.only_profitable and all(x.keeps_f32 for x in lowerings)
        keeps_extremes = any(x.keeps_extremes for x in lowerings)
        matcher = Matcher(trace, self.assume_visible_key, keeps_f32, keeps_extremes)
        return matcher.match(search.shardings, require_support)

    def most_telling(self, reasons: Sequence[Declined]) -> Declined:
        """The last guess assumes the least."""
        return reasons[-1]

    def emit(self, match: Match, replacement: Replacement) -> list[str]:
        plan = Emitter(match, replacement).emit()
        if self.only_profitable:
            self._require_gain(match.form, replacement)
        return [_describe(match, plan.bias_size)]

    def _require_gain(self, form: Form, replacement: Replacement) -> None:
        lowering = lowering_for(self.kind, form, replacement.context.target)
        lowering.require_gain(form, replacement.values, replacement.context)

    def may_gain(self, flow: Dataflow) -> bool:
        return may_have_attention(flow, self.min_scores)

    def run(self, context: PassContext) -> None:
        if self._anchors_in(context):
            super().run(context)

    def visit_anchors(self, search: Search) -> None:
        """Each product is tried once, and has the remark: its line is the one that users know."""
        context, refusals = search.context, self._prepare(search)
        tried: set[Dot] = set()
        pathless: list[Op] = []
        for anchor in self._anchors_in(context):
            path = None if anchor.is_erased or isinstance(anchor, Call) else find_path(anchor)
            if path is None:
                pathless.append(anchor)
            elif path.product not in tried:
                tried.add(path.product)
                with context.attempt(path.product):
                    try:
                        self.raise_at(anchor, search, place=path.product)
                    except Declined as obstacle:
                        raise refusals.get(path.product.source, obstacle) from None
        lookalikes = (find_lookalike(op) for op in pathless if not op.is_erased)
        for product, obstacles in dict(filter(None, lookalikes)).items():
            if product not in tried:
                with context.attempt(product):
                    decline_if_any(obstacles)

    def _prepare(self, search: Search) -> dict[Source | None, Declined]:
        """Brings sinks, loops and `shard_map`s into forms that can be traced.

        Gives the reasons why an attention would not be fused even in such a form. They tell more
        than that its scores leave the loop or the `shard_map`.
        """
        rewriter, raise_in_draft = search.context.rewriter, partial(self._raise_in_draft, search)
        split_sink_columns(rewriter)
        refusals = RegionRewriter(search, raise_in_draft, self.only_profitable).run()
        simplify(rewriter)
        search.context.infer_shardings_again()
        return refusals

    def _raise_in_draft(self, search: Search, path: Path, is_priced: bool) -> Raised | None:
        """Replaces an attention in a draft, and leaves the report to the caller."""
        raised: list[Raised] = []

        def replace(match: Match) -> None:
            replacement = Replacement(search.context, path.product)
            source, plan = path.product.source, Emitter(match, replacement).emit()
            if is_priced:
                self._require_gain(match.form, replacement)
            replacement.apply()
            text = _describe(match, plan.bias_size)
            raised.append(Raised(match.form, plan.bias_size, text, source, match.rounding))

        self.with_match(path.exponential, search, replace)
        search.context.rewriter.commit()
        return raised[0] if raised else None

    def _anchors_in(self, context: PassContext) -> list[Op]:
        """The exponentials, and the calls that hide one."""
        ops = ops_outside_own_decompositions(context.module)
        fewest = 0 if context.is_required else self.min_scores
        exponentials = [x for x in ops if x.short_name in self.anchors and has_at_least(x, fewest)]
        hiding = {[*op.ancestors()][-1].attribute("sym_name") for op in exponentials}
        return exponentials + [
            op for op in ops if isinstance(op, Call) and op.callee in hiding and op.results
        ]


def _describe(match: Match, bias_size: int) -> str:
    form, options = match.form, match.form.options
    sizes = form.sizes
    scores = sizes.batch * sizes.heads * sizes.queries * sizes.keys

    def with_cost(name: str, size: int) -> str:
        return (
            f"{name} as large as the scores"
            if size == scores > sizes.queries * sizes.keys
            else name
        )

    features = {
        "f32": form.dtype == F32,
        "causal": options.causal,
        f"window {options.window}": options.window,
        f"capped at {options.cap:g}": options.cap,
        with_cost("a bias", bias_size): match.masking.bias is not BiasForm.NONE,
        with_cost("a dropout mask", form.dropout_size): form.dropout_size,
        "a sink": form.has_sink,
        "its gradient": form.is_training,
    }
    present = ", ".join(name for name, is_present in features.items() if is_present)
    return f"attention{f' ({present})' if present else ''}: {sizes}"
