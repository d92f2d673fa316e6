"""What is known about one attention, while it is traced and afterwards."""

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Axes, AxisPool, Labelled
from stablehlo_passes.ir import Op, traits
from stablehlo_passes.ir.walks import source_of
from stablehlo_passes.passes.raise_attention.paths import Path
from stablehlo_passes.passes.raise_attention.tracing.chain import Chain
from stablehlo_passes.passes.raise_attention.tracing.exits import Exit, Kind
from stablehlo_passes.passes.raise_attention.tracing.formulas import Softmax
from stablehlo_passes.passes.raise_attention.tracing.rules import RULES
from stablehlo_passes.passes.raise_attention.tracing.terms import ScoreTerms
from stablehlo_passes.recognition import products
from stablehlo_passes.recognition.sources import Sources

DEPTH = "depth"


class ScoreTrace:
    """It starts with only the product of q and k. `trace_scores` fills in the rest."""

    def __init__(self, path: Path, sources: Sources, pool: AxisPool) -> None:
        self.path, self.sources, self.pool = path, sources, pool
        product = path.product
        self.scores = pool.labelled(product.result, range(product.result.rank))
        self.lhs, self.rhs, self.depth = products.label_others(
            product, products.RESULT, self.scores.layout, pool, DEPTH
        )
        self.rules = RULES.extended()
        self.terms = ScoreTerms(self.rules, sources, pool, self.scores.axes)
        self.terms.products.append(product)
        self.chain = Chain(path, self.scores, self.terms)
        self.softmax: Softmax | None = None
        self.value_depth: Axes | None = None
        """The axes of v's head size. The first formula that fits decides them."""
        self.exits: list[Exit] = []
        self.problems: list[str] = []
        self.met: set[Op] = set()
        """The ops that use a traced value."""
        self.replaced: list[Op] = [product]
        """The ops that a fused kernel would replace."""
        self.resembles_attention = False
        """Whether the exponentials are multiplied with values. If not, no remark is made."""

    @property
    def has_bias_gradient(self) -> bool:
        return any(exit.kind is Kind.D_BIAS for exit in self.exits)

    def is_router(self, values: Labelled) -> bool:
        """Whether the softmax weighs experts, and not values that all rows share.

        Either each row has values of its own. Or the probabilities have gone elsewhere, as into a
        top-k, and what looks like values is an operand of the first matmul again, in its gradient.
        """
        has_own = [set(self.scores.axes) <= set(x.axes) for x in (values, self.lhs, self.rhs)]
        given = [
            source_of(x.value, (*traits.VIEWS, "convert")) for x in (values, self.lhs, self.rhs)
        ]
        has_heads = any(x in self.lhs.axes and x in self.rhs.axes for x in self.scores.axes)
        return has_own == [True, False, False] or (
            bool(self.problems) and given[0] in given[1:] and not has_heads
        )

    def value_depth_of(self, tensors: list[Labelled]) -> Axes:
        if self.value_depth is not None:
            return self.value_depth
        found = axes.without(axes.union(*(x.axes for x in tensors)), self.scores.axes)
        return tuple(axis for axis in self.pool.axes if axis in found)
