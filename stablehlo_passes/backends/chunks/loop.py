"""A loop over chunks of rows."""

from collections.abc import Sequence

from stablehlo_passes.analysis.rows import Part, RowPlan
from stablehlo_passes.backends.chunks.parts import PartBuilder, Window
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.effects import OWN_REGION
from stablehlo_passes.ir.types import I32


def chunk_size(total: int, chunks: int) -> int:
    return -(-total // chunks)


def in_chunks(b: Builder, plan: RowPlan, size: int) -> list[Value]:
    """Gives the plan's outputs. Each chunk has `size` rows."""
    loop = _Loop(b, plan, size)
    # The first chunk starts the sums, which saves filling them with zeros and reading those.
    first = loop.first_chunk()
    _, *carried = b.while_loop(
        [b.scalar(loop.size, I32), *first],
        lambda first_new, *_: [b.compare("LT", first_new, plan.total)],
        loop.next_chunk,
        {OWN_REGION: True},
    )
    return [loop.finished(x, part) for x, part in zip(carried, plan.outputs, strict=True)]


class _Loop:
    """Tensors enter and leave it with all the plan's rows, in a dimension of their own."""

    def __init__(self, b: Builder, plan: RowPlan, size: int) -> None:
        self._b, self._plan, self.size = b, plan, size
        self._inputs = {part: self._spread(part) for part in plan.inputs}

    def first_chunk(self) -> list[Value]:
        results = self._chunk(Window(self._b.scalar(0, I32), None))
        return [
            self._b.pad_to(x, part.rows.split(part.value.shape, self._plan.total))
            if part.rows
            else x
            for x, part in zip(results, self._plan.outputs, strict=True)
        ]

    def next_chunk(self, first_new: Value, *carried: Value) -> list[Value]:
        b, total = self._b, self._plan.total
        window = Window(first_new, None)
        if total % self.size:
            window = Window(b.elementwise("minimum", first_new, total - self.size), first_new)
        updated = [
            b.update(old, new, _starts(old, part, window))
            if part.rows
            else b.elementwise("add", new, old)
            for old, new, part in zip(carried, self._chunk(window), self._plan.outputs, strict=True)
        ]
        return [b.elementwise("add", first_new, self.size), *updated]

    def finished(self, carried: Value, part: Part) -> Value:
        b, (whole, rows) = self._b, part
        if rows is None:
            return b.convert(carried, whole.dtype)
        starts, limits = [0] * carried.rank, list(carried.shape)
        starts[rows.dim + 1], limits[rows.dim + 1] = rows.start, rows.stop
        return b.reshape(b.slice(carried, starts, limits), whole.shape)

    def _spread(self, part: Part) -> Value:
        b, (whole, rows) = self._b, part
        if rows is None:
            return whole
        split = b.reshape(whole, rows.split(whole.shape, rows.count))
        low, high = [0] * split.rank, [0] * split.rank
        low[rows.dim + 1], high[rows.dim + 1] = rows.start, self._plan.total - rows.stop
        return b.pad(split, low, high)

    def _chunk(self, window: Window) -> list[Value]:
        b, inputs = self._b, dict(self._inputs)
        for part, x in self._inputs.items():
            if rows := part.rows:
                shape = part.value.shape
                taken = b.dynamic_slice(x, _starts(x, part, window), rows.split(shape, self.size))
                inputs[part] = b.reshape(taken, rows.resized(shape, self.size))
        results = PartBuilder(b, self._plan, self.size, window).build(inputs)
        return [
            b.reshape(x, part.rows.split(part.value.shape, self.size)) if part.rows else x
            for x, part in zip(results, self._plan.outputs, strict=True)
        ]


def _starts(x: Value, part: Part, window: Window) -> Sequence[Value | int]:
    assert part.rows is not None
    return [window.first if dim == part.rows.dim + 1 else 0 for dim in range(x.rank)]
