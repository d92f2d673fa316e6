"""Brings the softmax into the gradient of a scan, where the matcher can see both together.

`jax.grad` makes two loops of one. The forward one stacks its residuals, and the backward one reads
them in reverse. Here the stacks hold q, k, v and the masks instead, as `Residuals` chooses, and the
backward loop computes the softmax again.
"""

from collections.abc import Iterator, Sequence

from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.analysis.turns import Turns
from stablehlo_passes.ir import Op, Rewriter, Value
from stablehlo_passes.ir.ops import Barrier, Dot
from stablehlo_passes.ir.sharding import final_uses, unconstrained
from stablehlo_passes.ir.walks import source_of
from stablehlo_passes.passes.raise_attention.preparing.draft import copy_loop, copy_ops, opaque
from stablehlo_passes.passes.raise_attention.preparing.residuals import Residuals, softmax_values
from stablehlo_passes.passes.raise_attention.preparing.twins import Twins


def gradient_of(forward: Turns, product: Dot) -> Op | None:
    """The loop that alone reads the stacks of that product's scores or softmax."""
    users = {use.op for x in stacks_of_softmax(forward, product) for use in final_uses(x)}
    backward = Turns.of(users.pop(), forward.constants) if len(users) == 1 else None
    if backward and backward.count == forward.count and backward.loop.block == forward.loop.block:
        return backward.loop
    return None


def stacks_of_softmax(turns: Turns, product: Dot) -> list[Value]:
    softmax = softmax_values(product)[0]
    return [x for x, row in _stacks(turns) if row in softmax]


def _stacks(turns: Turns) -> Iterator[tuple[Value, Value]]:
    """Each result that is a stack, with its row."""
    return ((x, found[0]) for x in turns.loop.results if (found := turns.stacked(x.index)))


class Recomputation:
    """Builds a new pair of loops, each before the old one."""

    def __init__(
        self,
        b: Rewriter,
        forward: Turns,
        backward: Turns,
        products: Sequence[Dot],
        shardings: Shardings,
    ) -> None:
        def gathers(op: Op) -> bool:
            """Shardy may show the gather at a view before the constraint that asks for it."""
            sources = (source_of(x, {"reshape", "transpose"}) for x in op.operands)
            large = (x for x in sources if x.type.size >= op.result.type.size)
            return any(
                shardings.shard_count([x]) > shardings.shard_count(op.results) for x in large
            )

        self._b, self._forward, self._backward = b, forward, backward
        self._twins = twins = Twins(forward, backward)
        residuals = Residuals(forward.body, products, self._is_free, twins.recomputed, gathers)
        shared = set(twins.backward.values())
        wanted = (x for x in residuals.of_attention if twins.forward.get(x) in shared)
        passed, self._repeated = residuals.recipe(wanted)
        self._stacked = [x for x in passed if not self._is_free(x)]
        self._made = [*passed, *(op.result for op in self._repeated)]
        self.copies: tuple[dict[Value, Value], dict[Value, Value]] = {}, {}
        """Those of the forward body's values, in each new loop."""

    def build(self) -> dict[Value, Value]:
        """Gives what replaces the loops' results.

        The backward loop comes first, since it shows which of the old stacks are still read.
        """
        b, forward, backward = self._b, self._forward.loop, self._backward.loop
        b.insert_before(backward)
        types = [x.type.with_shape((self._forward.count, *x.shape)) for x in self._stacked]
        stand_in, start = opaque(b, [], types), len(b.created)
        copies = {x: unconstrained(x) for x in backward.operands}
        copies = {x: y for x, y in copies.items() if y.producer is forward}
        results = copy_loop(b, backward, lambda: self._backward_body(stand_in, copies), copies)
        b.erase_if_dead([op for op in b.created[start:] if op.block != backward.block])
        readers = [
            x for op in b.created[start:] if not op.is_erased for x in (op, *op.nested_ops())
        ]

        b.insert_before(forward)
        unread = [x.index for x, _ in _stacks(self._forward) if self._is_unread(x)]
        empty = [b.full(tensor, 0) for tensor in types]
        new = copy_loop(b, forward, self._forward_body, self.copies[0], unread, empty)
        renames = new | {x: new[y] for x, y in zip(stand_in.results, empty, strict=True)}
        for op in readers:
            for position, x in enumerate(op.operands):
                if x in renames:
                    b.set_operand(op, position, renames[x])
        b.erase(stand_in)
        kept = {x: new[x] for x in forward.results if not self._is_only_for_the_gradient(x)}
        return kept | results

    def _is_free(self, x: Value) -> bool:
        """Whether the backward loop can have the value without a stack."""
        return x is self._forward.counter or self._forward.source(x).block != self._forward.body

    def _is_only_for_the_gradient(self, result: Value) -> bool:
        return all(use.op is self._backward.loop for use in final_uses(result))

    def _is_unread(self, stack: Value) -> bool:
        carry = self._forward.body.arguments[stack.index]
        update = self._forward.last_step(stack.index)
        uses = (*final_uses(carry), *final_uses(update.result)) if update else ()
        return self._is_only_for_the_gradient(stack) and len(uses) == 2

    def _forward_body(self, *stacks: Value) -> Sequence[Value]:
        b, copies = self._b, self.copies[0]
        copy_ops(b, self._forward.body.ops[:-1], copies)
        turn = copies[self._forward.counter]
        return [
            b.update(stack, b.reshape(copies[x], (1, *x.shape)), self._row(turn, x))
            for stack, x in zip(stacks, self._stacked, strict=True)
        ]

    def _backward_body(self, stacks: Op, copies: dict[Value, Value]) -> None:
        b, forward, made = self._b, self._forward, self.copies[1]
        step = b.convert(copies[self._backward.counter], forward.counter.dtype)
        turn = b.elementwise("subtract", b.scalar(forward.count - 1, step.dtype), step)
        made.update(
            (x, forward.source(x, stops_outside=True)) for x in self._made if self._is_free(x)
        )
        made.update((x, turn) for x in self._made if forward.source(x) is forward.counter)
        for stack, x in zip(stacks.results, self._stacked, strict=True):
            made[x] = b.reshape(b.dynamic_slice(stack, self._row(turn, x), (1, *x.shape)), x.shape)
        copy_ops(b, self._repeated, made)

        # The matcher knows q in the gradient only if it is the very value that is in the product.
        by_number = {self._twins.forward[x]: made[x] for x in reversed(self._made)}
        by_shape = {(self._twins.forward[x], x.shape): made[x] for x in self._made}
        rerouted = set()
        for x, number in self._twins.backward.items():
            # An index stays as it is, or the loop might no longer be seen to count.
            if x.producer and number in by_number and self._backward.table(x) is None:
                copies[x] = by_shape.get((number, x.shape)) or b.reshape(by_number[number], x.shape)
                rerouted.add(x)
        for op in self._backward.body.ops[:-1]:
            rest = [x for x in op.results if x not in rerouted]
            if len(rest) == len(op.results):
                copy_ops(b, [op], copies)
            elif rest:
                assert isinstance(op, Barrier)
                operands = (op.operand_at(x.index) for x in rest)
                passed = b.barrier(*(copies.get(x, x) for x in operands))
                copies.update(zip(rest, passed, strict=True))

    def _row(self, turn: Value, x: Value) -> list[Value]:
        return [turn, *[self._b.scalar(0, turn.dtype)] * x.rank]
