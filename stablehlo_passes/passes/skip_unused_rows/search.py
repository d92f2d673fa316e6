"""Finds the ops that a slice or a padding lets work on fewer rows, and what is in their way."""

from collections.abc import Iterator

from stablehlo_passes.analysis.invariance import Invariance
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.analysis.tracking import Step, Tracked
from stablehlo_passes.errors import Cause, Declined, Reason
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Dot, Gather, Scatter
from stablehlo_passes.ir.sharding import final_uses, shard_count
from stablehlo_passes.passes.skip_unused_rows.accesses import Access, accesses_of
from stablehlo_passes.passes.skip_unused_rows.selections import Selection, Window
from stablehlo_passes.passes.skip_unused_rows.sweeps import NeededRows, NonzeroRows, Plan

_SHARDED = "the rows are sharded, so taking some earlier would add communication"
_BETTER_HOISTED = Reason("the whole matmul can be done once, before the loop", Cause.NO_GAIN)


class Search:
    """Accesses to the same rows share their ops, so they are tried together, and only once."""

    def __init__(self, context: PassContext) -> None:
        self._context, self._invariance = context, Invariance(context.constants)
        self._tried: set[tuple[Op, Tracked]] = set()

    def untried(self, op: Op) -> Iterator[tuple[Access, Selection]]:
        """Each with the rows that are needed, which for one of several slices are those of all."""
        for access in accesses_of(op, self._context.constants):
            if (op, access.whole) not in self._tried:
                siblings = self._siblings(access)
                self._tried.update((x.op, x.whole) for x in siblings)
                yield access, _range_of(siblings) or access.selection

    def _siblings(self, access: Access) -> list[Access]:
        uses = final_uses(access.whole.value) if access.is_taking else ()
        readers = (op for op, position in uses if position == 0)
        found = (x for op in readers for x in accesses_of(op, self._context.constants))
        return [x for x in found if x.is_taking and x.whole.places == access.whole.places]

    def plan(self, root: Access, selection: Selection) -> Plan | None:
        """None if it has no matmul."""
        sweep = NeededRows if root.is_taking else NonzeroRows
        stops: dict[Op, str] = {}
        while True:
            plan = sweep(root, selection, stops, self._context.constants).plan()
            accesses = (x for x in plan.values() if isinstance(x, Access))
            self._tried.update((x.op, x.whole) for x in accesses if x.selection == selection)
            if not any(isinstance(op, Dot) for op in plan):
                break
            found = {op: why for op, x in plan.items() if (why := self._obstacle(x, selection))}
            if not found:
                return plan
            stops |= found
        if stops:
            raise Declined(next(iter(stops.values())))
        return None

    def _obstacle(self, step: Step, selection: Selection) -> str | None:
        if step.op.wall:
            return step.op.wall
        if isinstance(step.op, Dot) and self._is_repeated_in_vain(step.op, selection):
            return _BETTER_HOISTED
        return _SHARDED if _has_sharded_rows(step, selection, self._context.shardings) else None

    def _is_repeated_in_vain(self, op: Dot, selection: Selection) -> bool:
        """Whether each turn of a loop reads other rows of a matmul that no turn changes."""
        choice = selection.start if isinstance(selection, Window) else selection.index
        chosen_at = self._invariance.depth(choice) if isinstance(choice, Value) else 0
        return chosen_at > 0 and self._invariance.depth(op.result) < chosen_at


def _range_of(slices: list[Access]) -> Window | None:
    """The rows of several slices, and those between, if all are known."""
    windows = (x.selection for x in slices if isinstance(x.selection, Window))
    ranges = [(x.start, x.start + x.span) for x in windows if isinstance(x.start, int)]
    if len(ranges) < max(len(slices), 2):
        return None
    start = min(start for start, _ in ranges)
    return Window(slices[0].selection.axis, start, max(stop for _, stop in ranges) - start)


def _has_sharded_rows(step: Step, selection: Selection, shardings: Shardings) -> bool:
    for x in step.tensors:
        if x.places and (found := shardings.of(x.value)):
            place = x.place(selection.axis)
            if place.outer % shard_count(found.dims[place.dim]):
                return True
    if not isinstance(step.op, Gather | Scatter):
        return False
    # Its indices, or the rows that they name, may be sharded where its table isn't.
    table, *others = (shardings.axes(x.value, range(x.value.rank)) for x in step.tensors)
    return not all(table.issuperset(axes) for axes in others)
