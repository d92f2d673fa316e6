"""Builds a mixture's results from the chosen pairs alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stablehlo_passes.analysis.axes import Axes, AxisPool, Labelled, common, union, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.analysis.labels import labels_of
from stablehlo_passes.analysis.lookups import UNORDERED_SUM
from stablehlo_passes.analysis.slots import InSlots, Slots
from stablehlo_passes.analysis.tracking import Tracked
from stablehlo_passes.composites import ragged_product
from stablehlo_passes.composites.ragged_product import ASKS_FOR_AN_ALGORITHM, RaggedProduct
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.lowering import lowering_for
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.ir import Op, Value, sharding
from stablehlo_passes.ir.ops import Dot
from stablehlo_passes.ir.types import DType, accumulator_of
from stablehlo_passes.passes.raise_experts.mixture import End, Mixture
from stablehlo_passes.passes.raise_experts.routing import Routing


class _Step(NamedTuple):
    """Work that each device does on its own slots."""

    build: Callable[..., Labelled]
    """Gets a builder and the slots of one device, and then that device's share of each input."""
    inputs: Sequence[Labelled]
    like: Sequence[Labelled] = ()
    """Axes other than the tokens and the experts are sharded as in these original tensors."""

    @staticmethod
    def giving(x: Labelled) -> "_Step":
        return _Step(lambda _, __, share: share, [x])


class Emitter(InSlots):
    def __init__(self, context: PassContext, mixture: Mixture, routing: Routing) -> None:
        super().__init__(LabelledBuilder(context.rewriter), routing.slots, mixture.is_rebuilt)
        self._context, self._mixture, self._routing = context, mixture, routing
        self._slot = (routing.slots.axis,)
        self.products: list[RaggedProduct] = []

    def result_of(self, end: End) -> Value:
        """What takes the place of the op's result."""
        end.op.require_no_wall()
        if end.kind == "sum":
            return self._sum(end.op, end.tensors)
        [x] = end.tensors
        whole = x.labelled()
        picked = self.labelled(x, whole.layout)
        if end.kind == "zeros":
            return self._add_up(_Step.giving(picked), whole)
        # XLA fuses this gather into the program's own, so it is never computed for all pairs.
        inputs = [picked, self._routing.slot_of_pair]
        step = _Step(lambda b, _, rows, slot: b.take(rows, self._slot, slot), inputs, [whole])
        table = self.b.arrange(self._run(step, whole.axes, x.value.dtype), whole.layout)
        return self.b.plain.clone(end.op, [table, end.op.operands[1]]).result

    def take(self, x: Labelled, original: Value) -> Labelled:
        like = [x] if x.value is original else []
        step = _Step(lambda b, slots, y: slots.take(b, y), [self._pinned(x, original)], like)
        return self._run(step, self._in_slots(x), original.dtype)

    def rebuild(self, op: Op, operands: list[Tracked], x: Tracked) -> Value:
        if not isinstance(op, Dot):
            return super().rebuild(op, operands, x)
        tensors = [*operands, x]
        wholes, dtype = _labelled(op, tensors), op.result.dtype
        if step := self._ragged(op, tensors, wholes, dtype):
            result = self._run(step, self._in_slots(wholes[-1]), dtype)
        else:
            result = self.b.convert(self._plain(op, tensors, wholes, dtype), dtype)
        return self.b.arrange(result, self.slots.layout_for(wholes[-1].layout))

    def _sum(self, op: Op, tensors: list[Tracked]) -> Value:
        b, wholes, dtype = self.b, _labelled(op, tensors), op.result.dtype
        whole, wide = wholes[-1], accumulator_of(dtype)
        if not isinstance(op, Dot):
            terms = b.convert(self.labelled(tensors[0], wholes[0].layout), wide)
            terms = b.reduce("add", terms, without(terms.axes, self._in_slots(whole)))
        elif not (step := self._ragged(op, tensors, wholes, wide)):
            terms = self._plain(op, tensors, wholes, wide)
        elif self.products[-1].sums_rows:
            return b.arrange(self._run(step, whole.axes, dtype), whole.layout)
        else:
            return self._add_up(step, whole)
        if common(terms.axes, self._slot):
            return self._add_up(_Step.giving(terms), whole)
        return b.arrange(b.convert(terms, dtype), whole.layout)

    def _ragged(
        self, op: Dot, tensors: list[Tracked], wholes: list[Labelled], dtype: DType
    ) -> _Step | None:
        """For a matmul with the experts' matrices, or for the gradient of those."""
        mixture, routing = self._mixture, self._routing
        if (weights := mixture.weights_among(op, tensors)) is None:
            return None
        lhs, rhs = (
            tensors[n].in_window(self.b.plain, wholes[n].layout)
            if n == weights
            else self.labelled(tensors[n], wholes[n].layout)
            for n in ((1, 0) if weights == 0 else (0, 1))
        )
        result = self._in_slots(wholes[-1])
        if weights == 2:
            result, dtype = wholes[-1].axes, op.result.dtype
        operands = lhs, rhs, routing.starts, routing.ends
        product = RaggedProduct(*operands, self._slot, mixture.experts, result, dtype, op)
        lowering_for(ragged_product.KIND, product, self._context.target)
        self.products.append(product)

        def multiply(b: LabelledBuilder, _: Slots, *shares: Labelled) -> Labelled:
            bounds = map(routing.on_one_device, shares[2:])
            return ragged_product.emit(b, product.on(shares[0], shares[1], *bounds))

        return _Step(
            multiply, operands, [*wholes[:weights], *wholes[weights + 1 :], wholes[weights]]
        )

    def _plain(
        self, op: Dot, tensors: list[Tracked], wholes: list[Labelled], dtype: DType
    ) -> Labelled:
        """Any other matmul, for each slot. For a matrix that the experts share, over all slots."""
        if op.algorithm_types:
            raise Declined(ASKS_FOR_AN_ALGORITHM)
        b, (lhs, rhs) = self.b, (self.labelled(tensors[n], wholes[n].layout) for n in (0, 1))
        shared = common(lhs.axes, rhs.axes)
        summed = without(shared, self._in_slots(wholes[-1]))
        has_two_sides = without(lhs.axes, shared) and without(rhs.axes, shared)
        if has_two_sides or not common(shared, self._slot):
            over_slots = () if tensors[-1].places else common(shared, self._slot)
            return b.dot(lhs, rhs, summed + over_slots, dtype, op)
        # XLA fuses this with the gathers around it, which it would not do for a matmul.
        wide = accumulator_of(op.result.dtype)
        return b.reduce("add", b.multiply(b.convert(lhs, wide), b.convert(rhs, wide)), summed)

    def _add_up(self, terms: _Step, whole: Labelled) -> Value:
        """Each slot's term goes to its place in the result, before the devices add up theirs."""
        mixture, routing, slot, dtype = self._mixture, self._routing, self._slot, whole.value.dtype
        kept = common(whole.axes, mixture.axes)
        is_by_token, is_by_pair = (set(kept) == set(x) for x in (mixture.tokens, mixture.axes))
        if kept and not (is_by_token or is_by_pair) and self._context.target.deterministic:
            raise Declined(UNORDERED_SUM)

        def add(
            b: LabelledBuilder, slots: Slots, slot_of_pick: Labelled, *shares: Labelled
        ) -> Labelled:
            x = terms.build(b, slots, *shares)
            if is_by_token:
                total = b.reduce("add", b.take(x, slot, slot_of_pick), routing.picks)
            elif kept:
                total = b.put(x, kept, slots.index(b, kept), slot, None if is_by_pair else "add")
            else:
                total = b.reduce("add", x, slot)
            return b.convert(total, dtype)

        step = _Step(add, [routing.slot_of_pick, *terms.inputs], [*terms.like, whole])
        total = self.b.arranged(self._run(step, whole.axes, dtype), whole.layout)
        return self._pinned(total, whole.value).value

    def _pinned(self, x: Labelled, like: Value) -> Labelled:
        """The gates and their gradient keep their sharding, or ours would spread to the router."""
        is_gates = set(x.axes) == set(self._mixture.axes)
        found = self._context.shardings.of(like) if is_gates else None
        if found is None or not all(axis.is_whole for dim in found.dims for axis in dim):
            return x
        return replace(x, value=sharding.constrained(self.b.plain, x.value, found))

    def _run(self, step: _Step, axes: Axes, dtype: DType) -> Labelled:
        placement, coordinates = self._routing.placement, self.slots.coordinates
        found = placement.following(step.like, self._context.shardings, "the experts' axes")
        present = without(union(*(x.axes for x in step.inputs)), coordinates)
        others = {axis: over for axis, over in found.sharded.items() if axis in present}
        placement = replace(placement, sharded=placement.sharded | others)

        def body(b: LabelledBuilder, local: Mapping[Labelled, Labelled]) -> list[Labelled]:
            slots = Slots(self.slots.axis, {axis: local[x] for axis, x in coordinates.items()})
            return [step.build(b, slots, *(local[x] for x in step.inputs))]

        inputs = [*step.inputs, *coordinates.values()]
        return placement.per_shard(self.b.plain, inputs, [(axes, dtype)], body)[0]

    def _in_slots(self, whole: Labelled) -> Axes:
        return self._slot + without(whole.axes, self._mixture.axes)


def _labelled(op: Op, tensors: list[Tracked]) -> list[Labelled]:
    labels, pool = labels_of(op), AxisPool()
    assert labels is not None
    return [x.labelled(pool, own) for x, own in zip(tensors, labels[0] + labels[1], strict=True)]
