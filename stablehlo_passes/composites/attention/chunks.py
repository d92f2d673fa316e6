"""A loop over some rows of an attention, for those that a kernel can't compute.

It takes a chunk of queries at a time, and skips the chunks without such a row. So it never stores
the scores whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stablehlo_passes.analysis.axes import Labelled, flatten, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.composites.attention.roles import Roles
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.effects import OWN_REGION
from stablehlo_passes.ir.types import F32, I32

_MAX_SCORES = 1 << 25
_MIN_CHUNKS = 16


class Chunk(NamedTuple):
    """One turn of the loop."""

    b: LabelledBuilder
    part: Callable[[Labelled], Labelled]
    """Takes the chunk's part of any tensor."""
    active: Labelled
    """The rows that are to be computed."""


Update = Callable[[Chunk, Sequence[Labelled]], Sequence[Labelled]]
"""Gets a chunk's parts of the results so far, and gives the new ones. They are f32."""


def for_rows(
    b: LabelledBuilder, roles: Roles, wanted: Labelled, results: Sequence[Labelled], update: Update
) -> list[Labelled]:
    """The results, updated for each chunk that has a `wanted` row."""
    wide = [b.convert(x, F32) for x in results]
    if roles.queries:
        final = _Loop(b, roles, wanted).run(wide, update)
    else:
        final = update(Chunk(b, lambda x: x, wanted), wide)
    return [b.convert(x, like.value.dtype) for x, like in zip(final, results, strict=True)]


class _Loop:
    """Goes from the last wanted query to the first. It carries the next one, as a float."""

    def __init__(self, b: LabelledBuilder, roles: Roles, wanted: Labelled) -> None:
        self._b, self._wanted = b, wanted
        self._axis = axis = roles.queries[0]
        others = b.size(without(flatten(roles.scores), [axis]))
        self._size = max(min(_MAX_SCORES // others, math.ceil(axis.size / _MIN_CHUNKS)), 1)
        self._positions = b.convert(b.positions((axis,)), F32)
        self._has_wanted = b.reduce("or", wanted, without(wanted.axes, [axis]))

    def run(self, results: Sequence[Labelled], update: Update) -> Sequence[Labelled]:
        b, plain = self._b, self._b.plain
        inner = b.resized(self._axis, self._size)
        layouts = [spread(x.axes) for x in results]

        def body(last: Value, *carried: Value) -> list[Value]:
            first = plain.elementwise("maximum", plain.elementwise("add", last, 1 - self._size), 0)
            index = plain.convert(first, I32)

            def starts(x: Labelled) -> list[Value | int]:
                return [index if axis is self._axis else 0 for axis in x.axes]

            def part(x: Labelled) -> Labelled:
                if self._axis not in x.axes:
                    return x
                layout = spread(x.axes)
                sliced = plain.dynamic_slice(b.arrange(x, layout), starts(x), inner.shape(layout))
                return Labelled(sliced, layout)

            # Chunks are taken from the end. The one at the start may overlap its neighbor, whose
            # rows are done and must not be updated again.
            is_due = inner.compare("LE", part(self._positions), Labelled(last, ()))
            old = list(map(Labelled, carried, layouts))
            chunk = Chunk(inner, part, inner.both(part(self._wanted), is_due))
            new = map(inner.arrange, update(chunk, list(map(part, old))), layouts)
            updated = [plain.update(x.value, y, starts(x)) for x, y in zip(old, new, strict=True)]
            return [self._last_before(Labelled(first, ())), *updated]

        _, *final = plain.while_loop(
            [self._last_before(b.scalar(self._axis.size, F32)), *map(b.arrange, results, layouts)],
            lambda last, *_: [plain.compare("GE", last, 0)],
            body,
            {OWN_REGION: True},
        )
        return list(map(Labelled, final, layouts))

    def _last_before(self, end: Labelled) -> Value:
        """The position of the last wanted query before `end`, or -1."""
        b = self._b
        is_due = b.both(self._has_wanted, b.compare("LT", self._positions, end))
        return b.reduce("maximum", b.select(is_due, self._positions, -1), [self._axis]).value
