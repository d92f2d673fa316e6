"""Write pooling, and the gradient of max-pooling, as elementwise ops on shifted slices.

    y[i]  = max over taps t of  x[stride * i + t]
    dx[stride * j + r] = sum over q of  dy[j - q]  if  winner[j - q] == stride * q + r

XLA:CPU pools one element at a time. For the gradient it also writes out a tensor of indices for
each dimension, and scatters. The shifted slices become vectorized loops. The same element wins
among ties and NaN. Half precision is summed in f32. A window may have up to 64 taps.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stablehlo_passes.errors import Cause, Declined, Reason
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Block, Builder, Op, Value
from stablehlo_passes.ir.builder import spaced
from stablehlo_passes.ir.ops import Compare, Pooling, SelectAndScatter
from stablehlo_passes.ir.sharding import unconstrained
from stablehlo_passes.ir.types import BF16, F32, F64, HALF_TYPES, I32

_MOST_TAPS = 64
"""Each adds ops to compile."""
_FEWEST_READS, _FEWEST_FORWARD_READS = 1 << 15, 1 << 18
"""Less than this takes microseconds as it is."""
_LARGE_WINDOW, _OVERLAP = 9, 2
"""Except in bf16, pooling gains only with this many taps, and this many reads of each element."""


@dataclass(frozen=True)
class UnrollPooling(Rule[Pooling]):
    """Write pooling and its gradient as elementwise ops, which a CPU vectorizes."""

    name = "unroll-pooling"
    gain = Gain("{count} pooling op{s} unrolled")
    exact = False
    root = Pooling

    def is_candidate(self, op: Pooling) -> bool:
        if len(op.results) > 1 or op.result.element_type not in (*HALF_TYPES, F32, F64):
            return False
        if not 1 < math.prod(op.window.shape) <= _MOST_TAPS:
            return False
        return not self.only_profitable or (op.is_static and _is_slow(op))

    def rewrite(self, op: Pooling, context: PassContext) -> Rewrite:
        op.require_static()
        op.require_no_wall()
        b, window, combiner = context.rewriter, op.window, _combiner(op)
        if not all(x.type.size for x in (*op.operands, op.result)):
            raise Declined(Reason("the image is empty", Cause.INHERENT))
        if combiner not in ("add", "maximum", "minimum") or op.operand.dtype != op.result.dtype:
            raise Declined(Reason("it is no plain sum, maximum or minimum", Cause.INHERENT))
        dims = [d for d, size in enumerate(window.shape) if size > 1 or window.strides[d] > 1]
        dims += [d for d, pair in enumerate(zip(window.low, window.high, strict=True)) if any(pair)]
        if any(context.shardings.splits(x, dims) for x in (*op.operands, op.result) if x.rank):
            raise Declined("shifting a sharded image would add communication")
        wide = F64 if op.result.dtype == F64 else F32
        operands = [b.convert(x, wide) for x in op.operands]
        is_gradient = isinstance(op, SelectAndScatter)
        result = (_gradient if is_gradient else _pooled)(b, op, combiner, *operands)
        size = "x".join(str(size) for size in window.shape if size > 1)
        text = f"unrolled {'the gradient of ' * is_gradient}pooling over {size}"
        return Rewrite(text, b.convert(result, op.result.dtype))


def _is_slow(op: Pooling) -> bool:
    window, taps = op.window, math.prod(op.window.shape)
    if isinstance(op, SelectAndScatter):
        is_image = op.operand.rank > 2 or taps >= _LARGE_WINDOW
        return is_image and op.operands[1].type.size * taps >= _FEWEST_READS
    # XLA has better ways to do a whole reduction or a cumulative one.
    slides = [size for size, n in zip(window.shape, op.operand.shape, strict=True) if 1 < size < n]
    if not slides or op.result.type.size * taps < _FEWEST_FORWARD_READS:
        return False
    overlap = taps / math.prod(window.strides)
    if op.result.dtype == BF16:
        return overlap > 1 and (len(slides) > 1 or _combiner(op) != "add")
    return len(slides) > 1 and taps >= _LARGE_WINDOW and overlap >= _OVERLAP


def _pooled(b: Builder, op: Pooling, combiner: str, x: Value, init: Value) -> Value:
    window, shape = op.window, op.result.shape
    between = [step - 1 for step in window.base_dilation]
    # XLA:CPU skips the padding, so a sum has its initial value only once.
    x = b.pad(_stored(b, x), window.low, window.high, between, -0.0 if combiner == "add" else init)
    total = b.broadcast(init, shape, ())
    for _, shifted in _taps(b, x, window.shape, shape, window.strides, window.dilation):
        total = b.elementwise(combiner, total, shifted)
    return _stored(b, total)


def _gradient(b: Builder, op: Pooling, combiner: str, x: Value, dy: Value, init: Value) -> Value:
    """The result is cut into cells of one stride, and each looks at the windows that reach it."""
    window, strides, ones = op.window, op.window.strides, (1,) * x.rank
    if any((*window.low, *window.high)):  # JAX pads the operand instead.
        raise Declined(Reason("the gradient has padding of its own", Cause.INHERENT))
    reaches = [-(-size // step) for size, step in zip(window.shape, strides, strict=True)]
    cells = [-(-size // step) for size, step in zip(x.shape, strides, strict=True)]
    # Taps are numbered in a window of whole cells, so that a place beyond the real one never wins.
    whole = np.multiply(reaches, strides)
    numbers = np.arange(whole.prod(), dtype=I32).reshape(whole)

    direction = _direction(op)
    (_, best), *others = _taps(b, _stored(b, x), window.shape, dy.shape, strides, ones)
    winner = b.full(dy.type.with_dtype(I32), 0)
    for tap, shifted in others:
        stays = b.compare(direction, best, shifted)
        best, winner = b.select(stays, best, shifted), b.select(stays, winner, numbers[tap])

    low = [reach - 1 for reach in reaches]
    high = [count - size for count, size in zip(cells, dy.shape, strict=True)]
    padded = (b.pad(_stored(b, y), low, high, fill=fill) for y, fill in ((winner, -1), (dy, 0)))
    winners, shares = (_taps(b, y, reaches, cells, ones, ones) for y in padded)
    split = [size for pair in zip(cells, strides, strict=True) for size in pair]
    outer, inner = range(0, len(split), 2), range(1, len(split), 2)
    places = b.broadcast(b.constant(numbers[tuple(map(slice, strides))].copy()), split, inner)
    # XLA would drop the addition of a zero that it can see, and so leave a -0.0.
    total = b.broadcast(_stored(b, init), split, ())
    for (shift, chosen), (_, share) in zip(winners, shares, strict=True):
        place = b.elementwise("add", places, numbers[tuple(np.subtract(low, shift) * strides)])
        wins = b.compare("EQ", b.broadcast(chosen, split, outer), place)
        added = b.elementwise(combiner, total, b.broadcast(share, split, outer))
        total = b.select(wins, added, total)
    joined = [count * step for count, step in zip(cells, strides, strict=True)]
    return b.slice_to(b.reshape(_stored(b, total), joined), x.shape)


def _direction(op: Pooling) -> str:
    """That of the comparison by which the earlier of two elements stays the winner."""
    test = _sole_op(op.regions[0])
    if not isinstance(test, Compare) or "TOTALORDER" in str(test.attribute("compare_type")):
        raise Declined(Reason("no plain comparison chooses the winner", Cause.INHERENT))
    return test.direction


def _combiner(op: Pooling) -> str:
    return found.short_name if (found := _sole_op(op.regions[-1])) else ""


def _sole_op(body: Block) -> Op | None:
    """The op that makes a region's result from its arguments. An explicit mesh constrains it."""
    op = unconstrained(body.returned[0]).producer
    return op if op and op.operands == body.arguments else None


def _taps(
    b: Builder,
    x: Value,
    window: Sequence[int],
    shape: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
) -> Iterator[tuple[tuple[int, ...], Value]]:
    """Each tap in row-major order, with what it sees of `x`."""
    for tap in itertools.product(*map(range, window)):
        seen = map(spaced, map(operator.mul, tap, dilation), shape, strides)
        yield tap, b.slice_along(x, dict(enumerate(seen)))


def _stored(b: Builder, x: Value) -> Value:
    """So that XLA computes it once, and not again for each tap or each reader."""
    return b.barrier(x)[0] if x.producer else x
