"""Unroll a short loop of elementwise ops on integers, such as that of JAX's random numbers.

For a CPU, JAX writes the threefry generator as a loop of five turns, each of which reads and writes
its whole state. Unrolled, the turns become one kernel that keeps the state in registers. The bits
are the same. Loops over floats are left alone, since fusing their turns could change the rounding.
"""

from dataclasses import dataclass

from stablehlo_passes.analysis.turns import Turns
from stablehlo_passes.errors import Cause, Declined, Reason
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Op, Value, walls
from stablehlo_passes.ir.ops import Elementwise, While

_MOST_OPS = 512
"""In all turns together. Threefry has about 300."""
_FEWEST_ELEMENTS = 1 << 15
"""A smaller state stays in the cache, and the loop takes microseconds."""
_IN_STEP = {"broadcast_in_dim", "constant", "iota"}


@dataclass(frozen=True)
class UnrollIntegerLoops(Rule[While]):
    """Unroll a short elementwise loop on integers, such as threefry's, so that its turns fuse."""

    name = "unroll-integer-loops"
    gain = Gain("{count} loop{s} over integers unrolled")
    exact = True
    root = While
    simplifies = True

    def is_candidate(self, op: While) -> bool:
        if not op.is_static or not all(map(_is_integer, op.results)):
            return False
        return _largest(op) >= (_FEWEST_ELEMENTS if self.only_profitable else 2)

    def rewrite(self, op: While, context: PassContext) -> Rewrite | None:
        b, ops, size = context.rewriter, op.body.ops[:-1], _largest(op)
        inside = (*op.regions[0].ops[:-1], *ops)
        if not all(walls.is_annotation(each) or _fuses(each, size) for each in inside):
            return None
        for each in (op, *inside):
            each.require_no_wall()
        if not (turns := Turns.of(op, context.constants)):
            is_hidden = Turns.of(op, context.constants_through_walls)
            if is_hidden and (reasons := walls.between((), op.values_read)):
                raise Declined(reasons[0])
            return None
        if turns.count * len(ops) > _MOST_OPS:
            raise Declined(Reason(f"{turns.count} turns are too many to unroll", Cause.INHERENT))

        state = op.operands
        for _ in range(turns.count):
            copies = dict(zip(op.body.arguments, state, strict=True))
            for each in ops:
                copies[each.result] = b.clone_with(each, copies).result
            state = [copies.get(x, x) for x in op.body.returned]
        new = {old: x for old, x in zip(op.results, state, strict=True) if old.is_used}
        # A kernel has one result, so two that are only combined would each take all the turns.
        if last := _combination(op):
            new = {last.result: b.clone_with(last, new).result}
        # Without a barrier, XLA would do all the turns again in each kernel that reads the result.
        stored = {old: b.barrier(x)[0] for old, x in new.items()}
        return Rewrite(f"unrolled a loop of {turns.count} turns", stored) if stored else None


def _is_integer(x: Value) -> bool:
    return x.element_type is not None and x.element_type.kind in "biu"


def _largest(loop: While) -> int:
    return max((x.type.size for x in loop.results), default=0)


def _fuses(op: Op, size: int) -> bool:
    """Whether each element of a state of that size still depends on no other one."""
    if len(op.results) != 1 or not op.is_static or not _is_integer(op.result):
        return False
    if op.short_name in ("slice", "reshape"):
        return op.operand.type.size < size
    return isinstance(op, Elementwise) or op.short_name in _IN_STEP


def _combination(loop: While) -> Op | None:
    """The elementwise op that alone reads the loop's results, and reads nothing else."""
    users = {user for x in loop.results for user in x.users}
    if len(users) != 1 or not isinstance(last := users.pop(), Elementwise) or last.wall:
        return None
    return last if all(x.producer is loop for x in last.operands) else None
