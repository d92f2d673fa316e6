"""Proves that some ops treat each row of a product by itself, so that they can run on a part.

A row is one index of an axis, such as one token. The axis is followed from the product's result
through its users. Each of their results then has the rows too, or is a sum over them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stablehlo_passes.analysis.axes import Axis
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.labels import label_counted_dims, labels_of
from stablehlo_passes.analysis.tracking import Place, Step, Tracked, follow
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import (
    Broadcast,
    Convert,
    Dot,
    Elementwise,
    Gather,
    Iota,
    Pad,
    Reduce,
    Reshape,
    Scatter,
    ShardingConstraint,
    Slice,
    Transpose,
)
from stablehlo_passes.ir.walks import reach

_MOST_SMALL_OPS = 8
_CHEAP = (
    Broadcast,
    Elementwise,
    Gather,
    Iota,
    Pad,
    Reduce,
    Reshape,
    Scatter,
    ShardingConstraint,
    Slice,
)


@dataclass
class RowPlan:
    """A tensor without the rows is the same for all, or their sum. One with them may lack some."""

    axis: Axis
    """The product's rows."""
    steps: list[Step] = field(default_factory=list)
    inputs: list[Tracked] = field(default_factory=list)
    outputs: list[Tracked] = field(default_factory=list)
    """The results that other ops use."""
    counted: dict[Step, int] = field(default_factory=dict)
    """For a gather or a scatter, the component of its index that is the number of the row."""

    @property
    def total(self) -> int:
        return self.axis.size


def plan_rows(
    ops: Sequence[Op], rows: Place, outputs: Sequence[Value], constants: ConstantValues
) -> RowPlan:
    """`ops` are a product, whose result has those rows, and then ops that depend on it.

    A large operand that is made from something smaller, such as a one-hot encoding, is planned too.
    Declines if an op mixes rows.
    """
    for with_products in (True, False):
        planner = _Planner(ops, rows, constants, with_products)
        if not planner.repeats_a_product():
            break
    planner.plan.outputs = [planner.traced[value] for value in outputs]
    return planner.plan


class _Planner:
    def __init__(
        self, ops: Sequence[Op], rows: Place, constants: ConstantValues, with_products: bool
    ) -> None:
        self.plan, self._constants = RowPlan(rows.axis), constants
        self._whole, self._with_products = ops[0].result.type, with_products
        self.traced: dict[Value, Tracked] = {}
        """The values that depend on the product."""
        self._provided: set[Tracked] = set()
        self.add(self._step(ops[0], Tracked.at(ops[0].result, rows)))
        for op in ops[1:]:
            self.add(self._step_taking(op))

    def repeats_a_product(self) -> bool:
        """Whether another product that is planned, such as a teacher's, is also needed whole."""
        planned = {step.op for step in self.plan.steps}

        def users(op: Op) -> list[Op]:
            is_followed = op in planned and op.result not in self.traced
            return [user for x in op.results for user in x.users] if is_followed else []

        return not planned.issuperset(reach((op for op in planned if isinstance(op, Dot)), users))

    def add(self, step: Step) -> None:
        for operand in step.operands:
            if operand.value not in self.traced:
                self._provide(operand)
            elif self.traced[operand.value] != operand:
                raise _mixes_rows(step.op)
        self.plan.steps.append(step)
        self.traced.update((part.value, part) for part in step.results)

    def _provide(self, wanted: Tracked) -> None:
        """Make it a part at a time if it is large and that is possible, or else take it whole."""
        pending: list[Tracked | Step] = [wanted]
        while pending:
            if isinstance(item := pending.pop(), Step):
                self.plan.steps.append(item)
            elif item not in self._provided:
                self._provided.add(item)
                if step := self._step_providing(item):
                    pending += [step, *step.operands]
                else:
                    self.plan.inputs.append(item)

    def _step_providing(self, part: Tracked) -> Step | None:
        op = part.value.producer
        if isinstance(op, Transpose) and op.is_static and not op.wall:
            # A product reads its operand in any order, but one that enters a loop would be copied.
            return self._step(op, part)
        if op is None or not part.places:
            return None
        converts_argument = isinstance(op, Convert) and not op.operand.producer and not op.wall
        if not converts_argument and not self._is_from_large(part.value):
            return None
        try:
            return self._step(op, part)
        except Declined:
            return None

    def _is_from_large(self, value: Value) -> bool:
        """Whether cheap ops make it, and it or a value shortly before is about as large."""
        values = {value}
        for _ in range(_MOST_SMALL_OPS):
            ops = [x.producer for x in values if x.producer and self._may_repeat(x.producer)]
            if any(2 * op.result.type.size >= self._whole.size for op in ops):
                return True
            values = {x for op in ops for x in op.operands}
        return False

    def _may_repeat(self, op: Op) -> bool:
        if len(op.results) != 1 or not op.is_static or op.wall:
            return False
        if isinstance(op, Dot):
            return self._with_products and op.result.shape == self._whole.shape
        return isinstance(op, _CHEAP)

    def _step_taking(self, op: Op) -> Step:
        found = [self.traced[x] for x in op.operands if x in self.traced]
        if not all(x.places for x in found):
            raise Declined("it needs a sum over all tokens before it can go on with any one")
        return self._step(op, found[0])

    def _step(self, op: Op, x: Tracked) -> Step:
        if (labels := labels_of(op)) is None and not isinstance(op, Reshape):
            raise Declined(f"{op.short_name} is not known to treat each token by itself")
        counted = label_counted_dims(op, *labels, self._constants) if labels else {}
        step = follow(op, x, labels=labels)
        if not step or (step.is_sum and not (isinstance(op, Dot) or self._is_plain_sum(op))):
            raise _mixes_rows(op)
        # The last token may be dropped, and its gradient padded again. But none may be added.
        if any(max(rows.low, rows.high) > 0 for y in step.tensors for rows in y.places):
            raise _mixes_rows(op)
        for rows in step.tensors[0].places:
            if rows.dim in counted:
                self.plan.counted[step] = counted[rows.dim]
        return step

    def _is_plain_sum(self, op: Op) -> bool:
        return (
            isinstance(op, Reduce) and op.combiner == "add" and self._constants.splat(op.init) == 0
        )


def _mixes_rows(op: Op) -> Declined:
    return Declined(f"{op.short_name} mixes the values of different tokens")
