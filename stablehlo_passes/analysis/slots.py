"""Computes a tensor at some positions of a few axes only, such as at each token's chosen experts.

A *slot* is one such position. All slots make up one new axis, which takes the place of the others.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, Layout, common, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.analysis.tracking import Tracked, sources
from stablehlo_passes.ir import Op, Value, batching
from stablehlo_passes.ir.types import I32
from stablehlo_passes.ir.walls import is_annotation


@dataclass(frozen=True)
class Slots:
    axis: Axis
    coordinates: Mapping[Axis, Labelled]
    """For each of the replaced axes, its index in each slot."""

    def take(self, b: LabelledBuilder, x: Labelled) -> Labelled:
        along = common(x.axes, self.coordinates)
        return b.take(x, along, self.index(b, along))

    def index(self, b: LabelledBuilder, axes: Axes) -> Labelled:
        """Into those axes, taken as one."""
        terms = (
            b.multiply(self.coordinates[axis], b.size(axes[place + 1 :]))
            if axes[place + 1 :]
            else self.coordinates[axis]
            for place, axis in enumerate(axes)
        )
        return reduce(b.add, terms) if axes else b.scalar(0, I32)

    def layout_for(self, layout: Layout) -> Layout:
        """That of a tensor in the slots, given its own."""
        return ((self.axis,), *(without(dim, self.coordinates) for dim in layout))


def unravelled(b: LabelledBuilder, index: Labelled, axes: Axes) -> dict[Axis, Labelled]:
    """The coordinates of an index into those axes, taken as one."""
    found = {}
    for axis in axes[:0:-1]:
        found[axis] = b.elementwise("remainder", index, b.size((axis,)))
        index = b.divide(index, b.size((axis,)))
    return found | dict.fromkeys(axes[:1], index)


class InSlots:
    """Gives tensors in the slots: with that axis in front, and size one for the replaced axes.

    The op that makes a tensor is built again for the slots if `rebuilds` says so, and the tensor
    is gathered otherwise. Either gives the same values.
    """

    def __init__(
        self, b: LabelledBuilder, slots: Slots, rebuilds: Callable[[Tracked], bool]
    ) -> None:
        self.b, self.slots, self._rebuilds = b, slots, rebuilds
        self.known: dict[Tracked, Value] = {}
        self.rebuilt: list[Op] = []
        """The ops for which the slots have copies."""

    def value(self, x: Tracked) -> Value:
        pending = [x]
        while x not in self.known:
            y = pending.pop()
            operands = sources(y) if y.places and self._rebuilds(y) else None
            if missing := [z for z in operands or () if z.places and z not in self.known]:
                pending += [y, *missing]
            elif y not in self.known:
                self.known[y] = self._build(y, operands)
        return self.known[x]

    def labelled(self, x: Tracked, layout: Layout) -> Labelled:
        """`layout` is that of the whole tensor. One that has no replaced axis stays as it is."""
        layout = self.slots.layout_for(layout)
        return Labelled(self.value(x), layout) if x.places else Labelled(x.value, layout[1:])

    def take(self, x: Labelled, original: Value) -> Labelled:
        """`x` is `original`, or a window of it."""
        return self.slots.take(self.b, x)

    def _build(self, x: Tracked, operands: list[Tracked] | None) -> Value:
        if not operands or (op := x.value.producer) is None:
            return self._gather(x)
        op.require_no_wall()
        self.rebuilt.append(op)
        return self.rebuild(op, operands, x)

    def _gather(self, x: Tracked) -> Value:
        window = x.in_window(self.b.plain)
        return self.b.arrange(self.take(window, x.value), self.slots.layout_for(window.layout))

    def rebuild(self, op: Op, operands: list[Tracked], x: Tracked) -> Value:
        """Any op but a matmul, for which `rebuilds` must say no unless a subclass builds it."""
        b = self.b.plain
        values = [self.known[y] if y.places else y.value for y in operands]
        if not any(y.places for y in operands):  # A broadcast along the replaced axes.
            values[0] = batching.with_lanes(b, op.operand, op.operand, self.slots.axis.size)
        moves_window = op.short_name in ("pad", "slice") and operands[0].places != x.places
        if moves_window or is_annotation(op):
            return values[0]
        return batching.batched(b, op, values, x.rest)
