"""Finds the ops that can work on some rows alone: back from slices, and on from zero padding.

Each sweep has a property of tensors: that nothing reads their other rows, or that those are zero.
It starts at one access, and spreads over the ops whose results have the property. To prove it of a
result may lead to other accesses to the same rows, which then join the plan.
"""

from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Collection, Sequence
from functools import cache
from typing import ClassVar

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.tracking import Step, Tracked, follow
from stablehlo_passes.ir import Op, traits
from stablehlo_passes.ir.ops import Convert, Dot, Reduce
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.ir.types import is_float
from stablehlo_passes.passes.skip_unused_rows.accesses import Access, accesses_of, is_zero
from stablehlo_passes.passes.skip_unused_rows.selections import Selection

_DEEPEST_PROOF = 64
"""In ops, away from the plan. The bound keeps each sweep from running through a whole model."""
_LINEAR_IN_THE_FIRST = traits.REORDERING | traits.SLICING | {"gather", "negate"}
_SUMS = {"add", "concatenate", "pad", "reduce", "select", "subtract"}

Plan = dict[Op, Step]
"""The accesses and the ops between them, in the order of their block."""


def step_for(op: Op, x: Tracked, selection: Selection) -> Step | None:
    """How the op treats the rows of one of its tensors, if it can do without the other rows."""
    step = follow(op, x) if len(op.results) == 1 and op.is_static else None
    if step is None or any(y.has_window for y in step.tensors):
        return None
    tensors = tuple(y if selection.axis in y.axes else Tracked(y.value) for y in step.tensors)
    if any(y.places and not y.has(x.axes) for y in tensors):
        return None  # Each sequence of the batch has other rows.
    return Step(op, tensors[:-1], tensors[-1:])


class Sweep(ABC):
    is_backward: ClassVar[bool]

    def __init__(
        self, root: Access, selection: Selection, stops: Collection[Op], constants: ConstantValues
    ) -> None:
        self._root, self._selection, self._constants = root, selection, constants
        self._block, self._stops = root.op.block, stops
        self._known: dict[Tracked, bool] = {}
        self._step = cache(self._find_step)

    def plan(self) -> Plan:
        plan: Plan = {}
        pending, seen = [(self._root.op, self._root.whole)], set()
        while pending:
            # In this order, a proof ends at once wherever it meets the plan.
            op, x = pending.pop(-1 if self.is_backward else 0)
            if (
                op in plan
                or not (step := self._step(op, x))
                or not self._fits(step, _DEEPEST_PROOF)
            ):
                continue
            plan[op], self._known[step.result] = step, True
            operands = (y for y in step.operands if self.is_backward or self._known.get(y))
            sources = [(y.value.producer, y) for y in operands if y.places]
            readers = [(user, y) for y in step.results if y.places for user in y.value.users]
            for other, y in sources + readers:
                if other and other.block == self._block and (other, y) not in seen:
                    seen.add((other, y))
                    insort(pending, (other, y), key=lambda pair: in_block_order(pair[0]))
        return {op: plan[op] for op in sorted(plan, key=in_block_order)}

    def _find_step(self, op: Op | None, x: Tracked) -> Step | None:
        if op is None or op in self._stops or op.block != self._block:
            return None
        for access in accesses_of(op, self._constants):
            is_alike = access.is_taking == self.is_backward and access.whole == x
            if is_alike and self._selection.holds(access.selection):
                return access
        return step_for(op, x, self._selection)

    def _fits(self, step: Step, depth: int) -> bool:
        return isinstance(step, Access) or self._can_skip_rows(step, depth)

    def _has_property(self, x: Tracked, depth: int) -> bool:
        if x.places and x not in self._known:
            self._known[x] = depth > 0 and self._prove(x, depth - 1)
        return bool(x.places) and self._known[x]

    def _fits_at(self, op: Op | None, x: Tracked, depth: int) -> bool:
        step = self._step(op, x)
        return step is not None and self._fits(step, depth)

    @abstractmethod
    def _can_skip_rows(self, step: Step, depth: int) -> bool: ...

    @abstractmethod
    def _prove(self, x: Tracked, depth: int) -> bool: ...


class NeededRows(Sweep):
    """The ops of whose results nothing but those rows is read."""

    is_backward = True

    def _can_skip_rows(self, step: Step, depth: int) -> bool:
        # A broadcast along the rows has readers all over the model, and each can have a copy.
        return any(x.places for x in step.operands) and self._has_property(step.result, depth)

    def _prove(self, x: Tracked, depth: int) -> bool:
        return all(self._fits_at(user, x, depth) for user in x.value.users)


class NonzeroRows(Sweep):
    """The ops that are linear in values which are zero outside those rows, as a gradient's are."""

    is_backward = False

    def _can_skip_rows(self, step: Step, depth: int) -> bool:
        op, name = step.op, step.op.short_name

        def are_zero(terms: Sequence[Tracked]) -> bool:
            return all(self._has_property(x, depth) for x in terms)

        if isinstance(op, Dot) or name == "multiply":
            known_first = sorted(step.operands, key=lambda x: not self._known.get(x))
            return any(self._has_property(x, depth) for x in known_first)
        if name == "divide":  # Zero over zero is a NaN, which a program may well test for.
            is_plain = is_float(op.result.dtype) and not are_zero(step.operands[1:])
            return is_plain and are_zero(step.operands[:1])
        if isinstance(op, Convert):
            return all(is_float(x.value.dtype) for x in step.tensors) and are_zero(step.operands)
        if name in _SUMS and (not isinstance(op, Reduce) or op.combiner == "add"):
            terms = step.operands[name == "select" :]
            return are_zero([x for x in terms if not is_zero(x.value, self._constants)])
        return (op.is_marker or name in _LINEAR_IN_THE_FIRST) and are_zero(step.operands[:1])

    def _prove(self, x: Tracked, depth: int) -> bool:
        return self._fits_at(x.value.producer, x, depth)
