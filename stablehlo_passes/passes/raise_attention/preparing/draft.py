"""New loops or `shard_map`s beside the old ones, which they replace only if that pays."""

from collections.abc import Callable, Collection, Mapping, Sequence

from stablehlo_passes.analysis.constant_values import origin_of
from stablehlo_passes.ir import Op, Rewriter, TensorType, Value
from stablehlo_passes.ir.ops import While
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.ir.types import I32


def opaque(b: Rewriter, operands: Sequence[Value], results: Sequence[TensorType] = ()) -> Op:
    """An op that keeps its operands from being erased as dead, and whose results are unknown."""
    attrs = {"call_target_name": "keep_alive", "has_side_effect": True}
    return b.create("stablehlo.custom_call", operands, results, attrs)


def copy_loop(
    b: Rewriter,
    loop: While,
    body: Callable[..., Sequence[Value] | None],
    copies: dict[Value, Value],
    dropped: Collection[int] = (),
    added: Sequence[Value] = (),
) -> dict[Value, Value]:
    """Gives the new result for each old one that is kept, and for each `added` initial value.

    `body` copies the ops, and updates the added carries. It finds the loop's arguments in `copies`.
    An invariant is read from outside, so that it is dead once no op reads it.
    """
    initial = [copies.get(x, x) for x in loop.operands]
    kept = [
        x.index
        for x in loop.results
        if x.index not in dropped and (x.is_used or origin_of(x) is None)
    ]

    def region(index: int, *carried: Value) -> Sequence[Value]:
        block, current = loop.regions[index], dict(zip(kept, carried, strict=False))
        copies.update((x, current.get(x.index, initial[x.index])) for x in block.arguments)
        if index == 0:
            copy_ops(b, block.ops[:-1], copies)
            return [copies.get(x, x) for x in block.returned]
        more, returned = body(*carried[len(kept) :]) or (), block.returned
        return [*(copies.get(returned[i], returned[i]) for i in kept), *more]

    results = b.while_loop(
        [*(initial[i] for i in kept), *added],
        lambda *carried: region(0, *carried),
        lambda *carried: region(1, *carried),
        loop.opaque_attributes(),
    )
    return dict(zip([*(loop.results[i] for i in kept), *added], results, strict=True))


def copy_ops(b: Rewriter, ops: Sequence[Op], copies: dict[Value, Value]) -> None:
    for op in ops:
        copies.update(zip(op.results, b.clone_with(op, copies).results, strict=True))


class Draft:
    """Each original's replacement is wrapped in a `case` with one branch, its *holder*.

    So the simplifier merges no new op with an old one, and erasing the holders undoes it all.
    """

    def __init__(
        self, b: Rewriter, originals: Sequence[Op], results: Mapping[Value, Value]
    ) -> None:
        """`results` stand for those of the originals. Each one's new ops are before it."""
        self._b, self._originals, self._old = b, originals, list(results)
        b.insert_after(originals[-1])
        self._anchor = opaque(b, list(results.values()))
        self.holders: list[Op] = []
        self._indices: list[Op] = []

    @property
    def replacements(self) -> dict[Value, Value]:
        return dict(zip(self._old, self._anchor.operands, strict=True))

    @property
    def ops(self) -> list[Op]:
        return [op for holder in self.holders for op in (holder, *holder.nested_ops())]

    def seal(self) -> None:
        """Moves the ops that were built since the last commit into holders."""
        built, block = self._b.created, self._anchor.block
        self._b.commit()
        ops = sorted((x for x in built if not x.is_erased and x.block == block), key=in_block_order)
        for original in self._originals:
            own = [op for op in ops if op.block == block and op.precedes(original)]
            self.holders += [self._hold(own, original)] if own else []
        self._b.created.clear()

    def _hold(self, ops: Sequence[Op], original: Op) -> Op:
        b, inside = self._b, {inner for op in ops for inner in (op, *op.nested_ops())}
        uses = {
            x: [use for use in x.uses if use.op not in inside] for op in ops for x in op.results
        }
        leaving = [x for x in uses if uses[x]]
        b.insert_before(original)
        index = opaque(b, [], [TensorType((), I32)])
        holder = b.create("stablehlo.case", index.results, [x.type for x in leaving], regions=1)
        b.move_before(ops, b.fill_region(holder, 0, [], lambda: leaving).terminator)
        for x, result in zip(leaving, holder.results, strict=True):
            for user, position in uses[x]:
                b.set_operand(user, position, result)
        self._indices.append(index)
        return holder

    def keep(self) -> None:
        self._b.replace_values(self.replacements)
        for original in reversed(self._originals):
            if not original.is_erased:  # One with a collective in it is never taken for dead.
                read = [x.producer for x in original.values_read]
                self._b.erase(original)
                self._b.erase_if_dead(read)
        for holder in self.holders:
            if not holder.is_erased:
                [branch] = holder.regions
                results = branch.returned
                self._b.move_before(branch.ops[:-1], holder)
                self._b.replace(holder, *results)
        self.discard()

    def discard(self) -> None:
        for op in (self._anchor, *reversed(self.holders), *self._indices):
            if not op.is_erased:
                self._b.erase(op)
