"""Goes through a module's exponentials, and raises or remarks on each attention."""

from collections.abc import Callable
from typing import TypeVar

from stablehlo_passes.analysis.axes import AxisPool, AxisWasSplit
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.ir import Op, Source
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.ops import Call, Dot
from stablehlo_passes.ir.types import F32
from stablehlo_passes.passes.raise_attention.concatenations import split_sink_columns
from stablehlo_passes.passes.raise_attention.emission import Emitter
from stablehlo_passes.passes.raise_attention.logits import Path, find_path
from stablehlo_passes.passes.raise_attention.lookalikes import find_lookalike
from stablehlo_passes.passes.raise_attention.masking import BiasForm
from stablehlo_passes.passes.raise_attention.matching import Match, Matcher, Objections
from stablehlo_passes.passes.raise_attention.shard_maps import recompute_scores
from stablehlo_passes.passes.raise_attention.tracing import Trace
from stablehlo_passes.recognition.sources import Sources

T = TypeVar("T")


class Search:
    """One run of the pass."""

    def __init__(
        self, context: PassContext, assume_visible_key: bool, objections: Objections
    ) -> None:
        self._context, self._rewriter = context, context.rewriter
        self._assume_visible_key, self._objections = assume_visible_key, objections
        self._constants, self._shardings = ConstantValues(), Shardings(context.module)
        self._refusals: dict[Source | None, str] = {}
        """Why an attention in a `shard_map` would not be fused even together with its gradient."""

    def run(self) -> None:
        context = self._context
        if not self._anchors():
            return
        self._prepare()
        tried: set[Dot] = set()
        pathless: list[Op] = []
        for anchor in self._anchors():
            path = None if anchor.is_erased or isinstance(anchor, Call) else find_path(anchor)
            if path is None:
                pathless.append(anchor)
            elif path.product not in tried:
                tried.add(path.product)
                with context.attempt(path.product):
                    self._raise(path)
        lookalikes = (find_lookalike(op) for op in pathless if not op.is_erased)
        for product, obstacles in dict(filter(None, lookalikes)).items():
            if product not in tried:
                with context.attempt(product):
                    decline_if_any(obstacles)
        simplify(self._rewriter)  # So that a second run changes nothing.

    def _prepare(self) -> None:
        rewriter = self._rewriter
        simplify(rewriter)
        split_sink_columns(rewriter)
        recompute_scores(rewriter, self._can_raise)
        simplify(rewriter)
        self._shardings = Shardings(self._context.module)

    def _can_raise(self, exponential: Op) -> bool:
        path = find_path(exponential)
        try:
            return bool(path and self._with_match(path, lambda match: match))
        except Declined as refusal:
            self._refusals[path.product.source if path else None] = str(refusal)
            return False

    def _anchors(self) -> list[Op]:
        """The exponentials, and the calls that hide one."""
        ops = ops_outside_own_decompositions(self._context.module)
        exponentials = [op for op in ops if op.short_name in ("exponential", "exp2")]
        hiding = {[*op.ancestors()][-1].attribute("sym_name") for op in exponentials}
        return exponentials + [
            op for op in ops if isinstance(op, Call) and op.callee in hiding and op.results
        ]

    def _raise(self, path: Path) -> None:
        source = path.product.source

        def emit(match: Match) -> None:
            plan = Emitter(match, self._rewriter).emit(path.product)
            description = _describe(match, plan.bias_size)
            self._context.rewritten(description, source, rounding=match.rounding)

        try:
            self._with_match(path, emit)
        except Declined as obstacle:
            raise Declined(self._refusals.get(source, str(obstacle))) from None

    def _with_match(self, path: Path, use: Callable[[Match], T]) -> T | None:
        """None for what does not even resemble attention."""
        try:
            return self._try(path, Sources(self._constants, through_repeats=True), use)
        except Declined:
            # Repeated key heads may be sharded or differentiated as heads of their own.
            self._rewriter.roll_back()
            return self._try(path, Sources(self._constants, through_repeats=False), use)

    def _try(self, path: Path, sources: Sources, use: Callable[[Match], T]) -> T | None:
        pool = AxisPool()
        while True:
            try:
                trace = Trace(path, sources, pool)
                if trace.problems and trace.softmax and trace.softmax.weighting:
                    trace = Trace(path, sources, pool, expected=trace.softmax.weighting)
                if not trace.resembles_attention and not find_lookalike(path.exponential):
                    return None
                matcher = Matcher(trace, sources, self._assume_visible_key)
                return use(matcher.match(self._shardings, self._objections))
            except AxisWasSplit:
                self._rewriter.roll_back()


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
