"""Cheaper ways to a sort's results. Each takes the operands with the sorted dimension last."""

from collections.abc import Callable, Sequence

from stablehlo_passes.analysis.pricing.fusion import is_fusible
from stablehlo_passes.errors import Cause, Declined, Reason
from stablehlo_passes.ir import Builder, Rewriter, Value
from stablehlo_passes.ir.effects import OWN_REGION
from stablehlo_passes.ir.types import F32, I32
from stablehlo_passes.passes.shorten_sorts.orders import Order, in_total_order
from stablehlo_passes.passes.shorten_sorts.spotting import Ends


def inverting(b: Rewriter, operands: Sequence[Value]) -> list[Value]:
    """Sorting by a permutation puts each element at its key."""
    keys = operands[0]
    dim = keys.rank - 1
    moved = (b.put(x, keys, x, dim, combiner=None) for x in operands[1:])
    return [b.iota(keys.type, dim), *moved]


def by_top_k(
    b: Rewriter, operands: Sequence[Value], order: Order, ends: Ends, is_for_cpu: bool
) -> list[Value]:
    """Only those ends of the results.

    The GPU's `top_k` misplaces NaN and tells no zero from the other, so its result is taken
    only if the keys have neither a NaN nor a negative zero. The CPU's ranks all bit patterns.
    """
    x, last = operands[0], operands[0].rank - 1

    def chosen(scores: Value) -> list[Value]:
        # The last of equal elements are the first in reverse.
        _, indices = b.top_k(b.reverse(scores, last) if ends.is_last else scores, ends.count)
        if ends.is_last:
            indices = b.elementwise("subtract", b.full(indices.type, order.length - 1), indices)
            indices = b.reverse(indices, last)
        return permuted(b, operands, indices, order)

    keys = order.keys(b, x)
    if (is_narrow := keys.dtype.itemsize <= 2) or (is_for_cpu and keys.dtype == F32):
        ranks = order.ranks(b, x)
        ranks = b.elementwise("not", ranks) if ends.is_last else ranks
        return chosen(
            b.convert(ranks, F32) if is_narrow else b.bitcast(in_total_order(b, ranks), F32)
        )
    if keys.dtype != F32:
        raise Declined(
            Reason("XLA has a fast top_k only for floats of up to 32 bits", Cause.NO_GAIN)
        )
    is_odd = b.elementwise(
        "or", b.compare("NE", keys, keys), b.compare("EQ", b.bitcast(keys, I32), -(2**31))
    )
    scores = keys if order.is_descending != ends.is_last else b.elementwise("negate", keys)
    # Inside a branch, the GPU's `top_k` would make the host wait for the test.
    fast = chosen(scores)
    return _unless(
        b, is_odd, lambda: [_cut(b, each, ends) for each in _sorted(b, operands, order)], fast.copy
    )


def of_filtered(b: Rewriter, operands: Sequence[Value], order: Order, ends: Ends) -> list[Value]:
    """Moves the elements that differ from the filler to their end, and sorts that end alone."""
    ranks, last = order.ranks(b, operands[0]), operands[0].rank - 1
    others = range(last)

    def along_rows(x: Value) -> Value:
        return b.broadcast(x, ranks.shape, others)

    # The filler comes first if the other elements come last.
    ranks = ranks if ends.is_last else b.elementwise("not", ranks)
    is_kept = b.compare("NE", ranks, along_rows(b.reduce("maximum", ranks, [last])))
    kept = b.reduce("add", b.convert(is_kept, I32), [last])

    def fast() -> list[Value]:
        goes_first = b.elementwise("not", is_kept) if ends.is_last else is_kept
        up_to_here = b.cumulative_sum(b.convert(goes_first, I32))
        numbers = b.iota(up_to_here.type, last)
        in_front = along_rows(b.reduce("maximum", up_to_here, [last]))
        behind = b.elementwise("add", in_front, b.elementwise("subtract", numbers, up_to_here))
        places = b.select(goes_first, b.elementwise("subtract", up_to_here, 1), behind)
        indices = b.put(numbers, places, numbers, last, combiner=None)
        moved = permuted(b, operands, indices, order)
        short = _sorted(b, [_cut(b, x, ends) for x in moved[: len(operands)]], order)
        if order.op.name == "chlo.top_k":
            short[1] = b.take(_cut(b, indices, ends), short[1], last)
        # An update in place would make the host wait for the test.
        rest = (_cut(b, x, Ends(order.length - ends.count, not ends.is_last)) for x in moved)
        pairs = zip(rest, short, strict=True) if ends.is_last else zip(short, rest, strict=True)
        return [b.concatenate(pair, last) for pair in pairs]

    is_too_many = b.compare("GT", kept, ends.count)
    return _unless(b, is_too_many, lambda: _sorted(b, operands, order), fast)


def _unless(
    b: Rewriter, is_wrong: Value, slow: Callable[[], list[Value]], fast: Callable[[], list[Value]]
) -> list[Value]:
    with b.tentatively():
        types = [x.type for x in fast()]
    condition = b.reduce("or", is_wrong, range(is_wrong.rank))
    return list(b.if_else(condition, types, slow, fast, {OWN_REGION: True}))


def _sorted(b: Rewriter, operands: Sequence[Value], order: Order) -> list[Value]:
    """The original op, on rows of any length."""
    op, shape = order.op, operands[0].shape
    attrs = {"k": shape[-1]} if op.name == "chlo.top_k" else {"dimension": len(shape) - 1}
    return list(
        b.clone(op, operands, [x.type.with_shape(shape) for x in op.results], attrs).results
    )


def permuted(b: Rewriter, operands: Sequence[Value], indices: Value, order: Order) -> list[Value]:
    taken = [b.take(x, indices, x.rank - 1) for x in operands]
    return [*taken, indices] if order.op.name == "chlo.top_k" else taken


def stored(b: Builder, x: Value) -> Value:
    """Keeps XLA from computing the elements twice, for their ranks and inside a gather."""
    return b.barrier(x)[0] if x.producer and is_fusible(x.producer) else x


def _cut(b: Rewriter, x: Value, ends: Ends) -> Value:
    start = (x.shape[-1] - ends.count) * ends.is_last
    return b.slice_along(x, {x.rank - 1: range(start, start + ends.count)})
