"""Runs all turns of a loop at once, as `vmap` would: each value gets a first dimension, of lanes.

A turn may slice its own chunk out of a tensor, write its own chunk of a carry, and add to a sum.
Nothing else that depends on a carry gets lanes, which proves that the turns are independent.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial, reduce

import numpy as np

from stablehlo_passes.analysis.turns import Turns
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Rewriter, Value, batching, traits
from stablehlo_passes.ir.ops import Barrier, Dot, Reduce
from stablehlo_passes.ir.sharding import final_uses, unconstrained
from stablehlo_passes.ir.types import BF16, F32, F64, accumulator_of
from stablehlo_passes.ir.walks import reach, source_of

_WIDE_RANGE = {BF16, F32, F64}


class Lanes:
    """Builds the ops before the loop. `result` declines if it needs one that can't have lanes."""

    def __init__(self, b: Rewriter, turns: Turns) -> None:
        self._b, self._turns, self._count = b, turns, turns.count
        self._shared: dict[Value, Value] = {}
        """The copies of the values that are the same in every turn."""
        self.laned: dict[Value, Value] = {}
        self._sum = cache(self._new_sum)
        ops = turns.body.ops[:-1]
        # A gradient's loop runs backwards. Its lanes go forwards, to keep a mask causal.
        reads = (turns.starts(op) for op in ops if op.short_name == "dynamic_slice")
        steps = (int(np.sign(np.diff(x).sum())) for x in reads if x is not None)
        self._order = slice(None, None, next(filter(None, steps), 1))
        b.insert_before(turns.loop)
        for x in turns.body.arguments:
            self._take_table(x)
        for op in ops:
            b.locate_at(op)
            with suppress(Declined):
                self._visit(op)

    def result(self, index: int) -> Value:
        b, turns = self._b, self._turns
        carry, initial = turns.body.arguments[index], turns.loop.operands[index]
        step = turns.last_step(index)
        if turns.source(carry) is not carry:
            return initial
        if step and step.short_name == "dynamic_update_slice" and self._updates(step, carry):
            return self._written(initial, step)
        terms, current = [], carry
        while current is not unconstrained(turns.body.returned[index]):
            uses = final_uses(current)
            if len(uses) != 1 or uses[0].op.short_name != "add" or uses[0].op.block != turns.body:
                raise Declined("a turn depends on the one before")
            add, position = uses[0]
            terms.append(add.operand_at(1 - position))
            current = add.result
        if len(terms) > 1 and not self._may_be_summed_apart(terms):
            raise Declined("a turn adds terms that may cancel")
        return reduce(partial(b.elementwise, "add"), map(self._sum, terms), initial)

    def _visit(self, op: Op) -> None:
        b = self._b
        if isinstance(op, Barrier):
            # It still keeps a `jax.checkpoint` from being merged with the forward pass.
            passed = {x: y for x in op.results if (y := self._copy(op.operand_at(x.index)))}
            for x, y in zip(passed, b.barrier(*passed.values()) if passed else (), strict=True):
                is_laned = op.operand_at(x.index) in self.laned
                (self.laned if is_laned else self._shared)[x] = y
        elif len(op.results) != 1 or not op.is_static or self._take_table(op.result):
            return
        elif op.short_name == "dynamic_slice" and not self._are_shared(op.operands):
            self.laned[op.result] = self._read(op)
        elif op.has_regions and not (isinstance(op, Reduce) and op.combiner):
            return
        elif self._are_shared(op.operands):
            self._shared[op.result] = b.clone(op, list(map(self._get, op.operands))).result
        else:
            self.laned[op.result] = batching.batched(b, op, list(map(self._get, op.operands)))

    def _take_table(self, x: Value) -> bool:
        """What is computed from the counter becomes a constant, so that masks stay known."""
        table = self._turns.table(x)
        if table is None or (table == table[0]).all():
            return False
        self.laned[x] = self._b.constant(table[self._order].reshape(-1, *x.shape).copy())
        return True

    def _copy(self, x: Value) -> Value | None:
        if copy := self.laned.get(x) or self._shared.get(x):
            return copy
        source = self._turns.source(x, stops_outside=True)
        return source if source.block != self._turns.body else None

    def _get(self, x: Value) -> Value:
        if (copy := self._copy(x)) is None:
            raise Declined("a value can't be computed for all turns at once")
        return copy

    def _are_shared(self, values: Sequence[Value]) -> bool:
        return all(x not in self.laned and self._copy(x) for x in values)

    def _lanes(self, x: Value) -> Value:
        return batching.with_lanes(self._b, self._get(x), x, self._count)

    def _tiling(self, op: Op, part: Value) -> tuple[int, list[int], bool]:
        """For chunks that adjoin: their dimension, the first's start, and whether they descend."""
        if (starts := self._turns.starts(op)) is not None:
            steps = np.diff(starts[:, self._order])
            for dim in np.flatnonzero(steps.any(axis=1)).tolist():
                is_even = np.count_nonzero(steps) == self._count - 1 and len(set(steps[dim])) == 1
                if is_even and abs(steps[dim, 0]) == part.shape[dim]:
                    return dim, starts.min(axis=1).tolist(), bool(steps[dim, 0] < 0)
        raise Declined("the chunks don't adjoin")

    def _read(self, op: Op) -> Value:
        b, turns, shape = self._b, self._turns, op.result.shape
        dim, first, descends = self._tiling(op, op.result)
        whole = unconstrained(op.operand)
        # The gradient of an update reads a chunk of the cotangent, and then clears that chunk.
        if whole in turns.body.arguments and (step := turns.last_step(whole.index)):
            is_update = step.short_name == "dynamic_update_slice" and self._updates(step, whole)
            if is_update and step.operands[1].shape == shape:
                starts = turns.starts(step), turns.starts(op)
                if starts[0] is not None and (starts[0] == starts[1]).all():
                    whole = turns.loop.operands[whole.index]
        if not self._are_shared([whole]):
            raise Declined("each turn slices another tensor")
        limits = np.add(first, batching.joined(shape, dim, self._count)).tolist()
        chunks = batching.split(b, b.slice(self._get(whole), first, limits), dim, self._count)
        return b.reverse(chunks, 0) if descends else chunks

    def _written(self, whole: Value, update: Op) -> Value:
        b, part = self._b, update.operands[1]
        dim, first, descends = self._tiling(update, part)
        chunks = self._lanes(part)
        joined = batching.join(b, b.reverse(chunks, 0) if descends else chunks, dim)
        return joined if joined.shape == whole.shape else b.update(whole, joined, first)

    def _updates(self, update: Op, carry: Value) -> bool:
        return unconstrained(update.operand) is carry

    def _new_sum(self, x: Value) -> Value:
        """The sum over the turns.

        It is moved into the product or the sum that makes `x`. That stores no term, and is how
        the matcher expects the gradient of a k, v or bias that all turns share.
        """
        b, op, constants = self._b, x.producer, self._turns.constants
        if op is None or op.block != self._turns.body or self._are_shared([x]):
            return self._added_up(self._lanes(x), [0], x)
        first, *others = op.operands or [x]
        if op.short_name == "dynamic_update_slice" and constants.splat(first) == 0:
            return self._written(b.full(x.type, 0), op)
        if isinstance(op, Dot) and all(y in self.laned for y in op.operands):
            return batching.product(b, op, self._get(first), self._get(others[0]), sums_lanes=True)
        if isinstance(op, Reduce) and op.combiner == "add" and constants.splat(op.init) == 0:
            if first.type.size > x.type.size:
                return self._added_up(self._lanes(first), [0, *(d + 1 for d in op.dims)], x)
            return b.reshape(self._sum(first), x.shape)
        if op.short_name == "add" and self._may_be_summed_apart(op.operands):
            return b.elementwise("add", self._sum(first), self._sum(others[0]))
        # Only a product's terms are rounded as coarsely as their sum would be.
        is_widening = x.dtype.itemsize > first.dtype.itemsize
        if self._is_linear(op) and (not is_widening or isinstance(self._origin(x), Dot)):
            return b.clone(op, [self._sum(first), *map(self._get, others)]).result
        return self._added_up(self._lanes(x), [0], x)

    def _is_linear(self, op: Op) -> bool:
        """In its first operand. In f16 a sum could overflow before it is scaled or widened."""
        if op.short_name in traits.VIEWS:
            return True
        is_scaling = op.short_name in ("multiply", "divide") and self._are_shared(op.operands[1:])
        is_plain = (is_scaling or op.short_name == "convert") and op.is_static
        return is_plain and {op.operand.dtype, op.result.dtype} <= _WIDE_RANGE

    def _origin(self, x: Value) -> Op | None:
        return source_of(x, self._is_linear).producer

    def _may_be_summed_apart(self, terms: Sequence[Value]) -> bool:
        """Whether each is a sum already, or a chunk among zeros, as the parts of a gradient are.

        Other terms may cancel within a turn, where their sums over the turns would lose digits.
        """

        def parts(x: Value) -> list[Value]:
            op = self._origin(x)
            return op.operands if op and op.short_name == "add" else []

        origins = map(self._origin, reach(terms, parts))
        names = ("add", "dot_general", "dynamic_update_slice", "reduce")
        return terms[0].dtype in _WIDE_RANGE and all(x and x.short_name in names for x in origins)

    def _added_up(self, terms: Value, dims: list[int], like: Value) -> Value:
        b = self._b
        wide = b.convert(terms, accumulator_of(terms.dtype))
        return b.convert(b.reduce("add", wide, dims), like.dtype)
