"""Puts new values in the place of the ones that a recognizer has matched, all at once."""

import math
from collections.abc import Iterable, Sequence

from stablehlo_passes.analysis.axes import Labelled, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.errors import decline_if_any
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.ir import Builder, Op, Value, walls
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.ir.precision import Rounding
from stablehlo_passes.ir.types import F32, F64


class Replacement:
    """No op of the module is touched until `apply`, so a recognizer may decline up to then."""

    def __init__(self, context: PassContext, anchor: Op) -> None:
        """The new ops take the anchor's location."""
        self.context, rewriter = context, context.rewriter
        self.builder: Builder = rewriter
        self.b = LabelledBuilder(rewriter)
        self.values: dict[Value, Value] = {}
        """Each matched value, with the one that will take its place."""
        self.rounding: Rounding | None = None
        """Set this if the new ops round more coarsely than the old ones."""
        self._rewriter, self._anchor = rewriter, anchor
        self._moves: list[tuple[Sequence[Op], Op]] = []

    def insert_before_first(self, ops: Iterable[Op]) -> Op:
        """Build before the first of these ops of one block, and give that."""
        first = min(ops, key=in_block_order)
        self._rewriter.insert_before(first)
        self._rewriter.locate_at(self._anchor)
        return first

    def deliver(self, wanted: Labelled, result: Labelled, coefficient: float = 1.0) -> None:
        """Replace `wanted` with a multiple of `result`, summed over the axes that it lacks."""
        b, wide = self.b, F64 if result.value.dtype == F64 else F32
        if summed := without(result.axes, wanted.axes):
            result = b.reduce("add", b.convert(result, wide), summed)
        if not math.isclose(coefficient, 1):
            result = b.multiply(b.convert(result, wide), coefficient)
        self.values[wanted.value] = b.arrange(b.convert(result, wanted.value.dtype), wanted.layout)

    def postpone(self, ops: Sequence[Op], until: Op) -> None:
        """Move ops down, since a value that they use will now be computed later."""
        self._moves.append((ops, until))

    def apply(self) -> None:
        # What cancels in a term, such as a softmax's shift, is dropped without being looked at.
        decline_if_any(walls.reasons(walls.dying(self.values, self._rewriter.created)))
        for ops, until in self._moves:
            self._rewriter.move_before(ops, until)
        self._rewriter.replace_values(self.values)
