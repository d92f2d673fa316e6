"""Lowers the cross-entropy composite to a loop over chunks of tokens."""

from collections.abc import Iterator, Mapping, Sequence

from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends.chunks import profit
from stablehlo_passes.backends.chunks.splitting import Splitting, sharded_tokens
from stablehlo_passes.composites import cross_entropy
from stablehlo_passes.composites.cross_entropy import Logits
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.framework.lowering import Lowering
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Op, Value, walls
from stablehlo_passes.ir.ops import Composite
from stablehlo_passes.ir.sharding import shard_count

Form = tuple[Logits, Shardings]

_FEWEST_CHUNKS = 4
_TOKENS_IN_A_CHUNK = 2048


class CrossEntropyInChunks(Lowering[Form], kind="cross_entropy"):
    pass_name = "chunk-cross-entropy"

    def __init__(self, context: PassContext, chunks: int = 0) -> None:
        super().__init__(context)
        self._chunks = chunks
        self._inlined: dict[Op, Logits] = {}

    @classmethod
    def obstacles(cls, form: Form, target: Target) -> Iterator[str]:
        logits, shardings = form
        try:
            Splitting.of(logits, _FEWEST_CHUNKS, shardings)
        except Declined as reason:
            yield from reason.reasons

    @classmethod
    def require_gain(cls, form: Form, values: Mapping[Value, Value], context: PassContext) -> None:
        if not context.is_required:
            profit.require_gain(Splitting.of(form[0], _chunks_for(*form), form[1]), context)

    def composites(self) -> Sequence[Op]:
        """Inlines them all first, since their ops' constants and shardings come from outside."""
        for op in self.context.module.find(Composite):
            with self.context.attempt(op):
                if logits := cross_entropy.inline(self.context.rewriter, op):
                    self._inlined[logits.product] = logits
        return list(self._inlined)

    def emit(self, op: Op) -> None:
        logits, rewriter = self._inlined[op], self.context.rewriter
        decline_if_any(walls.reasons(logits.ops))
        chunks = self._chunks or _chunks_for(logits, self.shardings)
        splitting = Splitting.of(logits, chunks, self.shardings)
        rewriter.insert_after(logits.ops[-1])
        results = splitting.build(rewriter)
        self.context.rewritten(f"{logits}, in up to {chunks} chunks", op.source)
        rewriter.replace_values(dict(zip(logits.outputs, results, strict=True)))


def _chunks_for(logits: Logits, shardings: Shardings) -> int:
    axes = [axis for each in sharded_tokens(logits, shardings)[1].values() for axis in each]
    return max(_FEWEST_CHUNKS, logits.tokens // shard_count(axes) // _TOKENS_IN_A_CHUNK)
