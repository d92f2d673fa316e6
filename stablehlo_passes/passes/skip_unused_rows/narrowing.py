"""Builds a plan's ops for the selected rows."""

from collections.abc import Iterator

from stablehlo_passes.analysis.labels import resized_clone
from stablehlo_passes.analysis.tracking import Step, Tracked
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Broadcast, Iota
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.ir.walks import reach
from stablehlo_passes.passes.skip_unused_rows.accesses import Access
from stablehlo_passes.passes.skip_unused_rows.selections import Selection
from stablehlo_passes.passes.skip_unused_rows.sweeps import Plan, step_for


class Narrowing:
    """Its public methods give each value that is replaced, with its replacement."""

    def __init__(self, context: PassContext, selection: Selection) -> None:
        self._b, self._shardings, self._selection = context.rewriter, context.shardings, selection
        self._parts: dict[Tracked, Value] = {}

    def before_takes(self, plan: Plan) -> Iterator[tuple[Value, Value]]:
        """Each op is built at the first slice that needs it, where a dynamic start is known."""
        unbuilt = {op: step for op, step in plan.items() if not isinstance(step, Access)}

        def producers(op: Op) -> list[Op]:
            return [x.producer for x in op.operands if x.producer and x.producer in unbuilt]

        for op, access in plan.items():
            if isinstance(access, Access):
                self._b.insert_before(op)
                for source in sorted(reach([op], producers)[1:], key=in_block_order):
                    self._build(unbuilt.pop(source))
                yield op.result, access.build(self._b, self._part(access.whole), self._selection)

    def after_puts(self, plan: Plan) -> Iterator[tuple[Value, Value]]:
        narrowed = {(op, x) for op, step in plan.items() for x in step.operands}
        for op, step in plan.items():
            self._b.insert_before(op)
            if isinstance(step, Access):
                self._keep(step.result, step.build(self._b, op.result, self._selection))
                continue
            new = self._build(step)
            if step.is_sum:
                yield op.result, new
            elif not all((user, step.result) in narrowed for user in op.result.users):
                yield op.result, self._selection.put(self._b, new, step.result)

    def _build(self, step: Step) -> Value:
        self._b.locate_at(step.op)
        operands = list(map(self._part, step.operands))
        tensor = step.result.resized(self._selection.axis, self._selection.count)
        return self._keep(step.result, resized_clone(self._b, step.op, operands, [tensor]).result)

    def _part(self, x: Tracked) -> Value:
        if not x.places or x in self._parts:
            return self._parts[x] if x.places else x.value
        op = x.value.producer
        # Other readers may keep a broadcast, but a second one costs nothing.
        is_free = isinstance(op, Broadcast | Iota) and not op.wall
        if op and is_free and (step := step_for(op, x, self._selection)):
            return self._build(step)
        return self._keep(x, self._selection.take(self._b, x))

    def _keep(self, whole: Tracked, part: Value) -> Value:
        self._shardings.inherit(whole.value, part)  # Another axis may be narrowed next.
        self._parts[whole] = part
        return part
