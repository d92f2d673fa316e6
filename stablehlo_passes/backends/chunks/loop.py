"""A loop over chunks of rows."""

from stablehlo_passes.analysis.rows import RowPlan
from stablehlo_passes.analysis.tracking import Tracked
from stablehlo_passes.backends.chunks.parts import PartBuilder, Window
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.effects import OWN_REGION
from stablehlo_passes.ir.types import I32


def chunk_size(total: int, chunks: int) -> int:
    return -(-total // chunks)


def in_chunks(b: Builder, plan: RowPlan, size: int) -> list[Value]:
    """Gives the plan's outputs. Each chunk has `size` rows.

    Tensors enter and leave the loop with all the plan's rows, in a dimension of their own.
    """
    axis, wholes = plan.axis, {x: _spread(b, x) if x.places else x.value for x in plan.inputs}

    def chunk(window: Window) -> list[Value]:
        inputs = dict(wholes)
        for x, whole in wholes.items():
            if x.places:
                taken = b.part_at(whole, x.place(axis).dim + 1, window.first, size)
                inputs[x] = b.reshape(taken, x.resized(axis, size).shape)
        results = PartBuilder(b, plan, size, window).build(inputs)
        return [
            b.reshape(part, x.unfolded(axis, size)) if x.places else part
            for part, x in zip(results, plan.outputs, strict=True)
        ]

    def next_chunk(first_new: Value, *carried: Value) -> list[Value]:
        window = Window(first_new, None)
        if plan.total % size:
            window = Window(b.elementwise("minimum", first_new, plan.total - size), first_new)
        updated = [
            b.update_at(old, new, x.place(axis).dim + 1, window.first)
            if x.places
            else b.elementwise("add", new, old)
            for old, new, x in zip(carried, chunk(window), plan.outputs, strict=True)
        ]
        return [b.elementwise("add", first_new, size), *updated]

    # The first chunk starts the sums, which saves filling them with zeros and reading those.
    pairs = zip(chunk(Window(b.scalar(0, I32), None)), plan.outputs, strict=True)
    first = [
        b.pad_to(part, x.unfolded(axis, plan.total)) if x.places else part for part, x in pairs
    ]
    _, *carried = b.while_loop(
        [b.scalar(size, I32), *first],
        lambda first_new, *_: [b.compare("LT", first_new, plan.total)],
        next_chunk,
        {OWN_REGION: True},
    )
    return [_finished(b, x, part) for x, part in zip(carried, plan.outputs, strict=True)]


def _spread(b: Builder, x: Tracked) -> Value:
    [rows] = x.places
    unfolded = b.reshape(x.value, x.unfolded(rows.axis, rows.size))
    return b.pad_along(unfolded, {rows.dim + 1: (-rows.low, -rows.high, 0)})


def _finished(b: Builder, carried: Value, x: Tracked) -> Value:
    if not x.places:
        return b.convert(carried, x.value.dtype)
    [rows] = x.places
    kept = range(-rows.low, rows.axis.size + rows.high)
    return b.reshape(b.slice_along(carried, {rows.dim + 1: kept}), x.value.shape)
