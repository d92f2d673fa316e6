"""The base class of the passes that raise plain arithmetic to a composite."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from stablehlo_passes.analysis.axes import AxisWasSplit
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Pass, PassContext
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.recognition.replacement import Replacement

GuessT = TypeVar("GuessT")
MatchT = TypeVar("MatchT")


@dataclass
class Search:
    """What one run of a recognizer knows about the module."""

    context: PassContext
    constants: ConstantValues

    @property
    def shardings(self) -> Shardings:
        return self.context.shardings


class NearMiss(Declined):
    """A guess that fits in part. Of several at one anchor, the one that got furthest is told."""

    def __init__(self, reason: str, progress: int) -> None:
        super().__init__(reason)
        self.progress = progress


class Recognizer(Pass, Generic[GuessT, MatchT]):
    """Tries guesses at each anchor until one is proved, and replaces what that one matched.

    A guess is cheap and may be wrong. Only `match` has to be right.
    """

    exact = False
    anchors: ClassVar[tuple[str, ...]]
    """The short names of the ops at which to look. Choose ops that are rare elsewhere."""
    kind: ClassVar[str | None] = None
    """The kind of composite that it emits, if a `Lowering` takes that."""
    reads_constants_through_walls: ClassVar[bool] = False
    """If so, `match` must decline for those walls, and it can name them exactly."""

    @abstractmethod
    def guesses(self, anchor: Op, search: Search) -> Iterable[GuessT]:
        """The likeliest first."""

    @abstractmethod
    def match(self, guess: GuessT, search: Search) -> MatchT | None:
        """Prove a guess. Raise `Declined` for a near miss, and give None for anything else."""

    @abstractmethod
    def emit(self, match: MatchT, replacement: Replacement) -> Sequence[str]:
        """Build the new ops, and describe each rewrite for the report."""

    def run(self, context: PassContext) -> None:
        simplify(context.rewriter)
        constants = ConstantValues(through_walls=self.reads_constants_through_walls)
        self.visit_anchors(Search(context, constants))
        simplify(context.rewriter)  # So that a second run changes nothing.

    def visit_anchors(self, search: Search) -> None:
        for op in ops_outside_own_decompositions(search.context.module):
            if not op.is_erased and op.short_name in self.anchors and op.is_static:
                with search.context.attempt(op):
                    self.raise_at(op, search)

    def raise_at(self, anchor: Op, search: Search, place: Op | None = None) -> None:
        """The report and the new ops have the location of `place`, or else the anchor's."""
        context, located = search.context, place or anchor
        source = located.source

        def replace(match: MatchT) -> None:
            replacement = Replacement(context, located)
            descriptions = self.emit(match, replacement)
            replacement.apply()
            for description in descriptions:
                context.rewritten(description, source, rounding=replacement.rounding)

        self.with_match(anchor, search, replace)

    def with_match(self, anchor: Op, search: Search, use: Callable[[MatchT], None]) -> bool:
        """Use the first guess that neither `match` nor `use` declines. False if none came close."""
        reasons: list[Declined] = []
        for guess in self.guesses(anchor, search):
            try:
                if self._try(guess, search, use):
                    return True
            except Declined as reason:
                search.context.rewriter.roll_back()
                reasons.append(reason)
        if reasons:
            raise self.most_telling(reasons)
        return False

    def most_telling(self, reasons: Sequence[Declined]) -> Declined:
        """Which guess's reason becomes the remark. A plain `Declined` beats any `NearMiss`."""
        return max(reasons, key=lambda x: x.progress if isinstance(x, NearMiss) else float("inf"))

    def _try(self, guess: GuessT, search: Search, use: Callable[[MatchT], None]) -> bool:
        """A split makes an axis smaller, and the guess's `AxisPool` remembers it. So this ends."""
        while True:
            try:
                match = self.match(guess, search)
                if match is not None:
                    use(match)
                return match is not None
            except AxisWasSplit:
                search.context.rewriter.roll_back()
