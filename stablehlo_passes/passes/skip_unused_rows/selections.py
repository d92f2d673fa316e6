"""Some rows of an axis: how to take them from a tensor, and how to put them back among zeros."""

from dataclasses import dataclass

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, Layout, flatten, size_of
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.analysis.tracking import Tracked
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.builder import spaced
from stablehlo_passes.ir.types import with_entry


@dataclass(frozen=True)
class Window:
    """Rows at even steps, from a start that may be known only at run time."""

    axis: Axis
    start: int | Value
    count: int
    step: int = 1

    def holds(self, other: "Selection") -> bool:
        """Whether each of the other's rows is one of these."""
        if self == other or not isinstance(other, Window) or self.axis != other.axis:
            return self == other
        if isinstance(self.start, Value) or isinstance(other.start, Value) or self.step > 1:
            return False
        return self.start <= other.start and other.start + other.span <= self.start + self.count

    @property
    def span(self) -> int:
        return (self.count - 1) * self.step + 1

    def take(self, b: Builder, whole: Tracked) -> Value:
        part = self.take_along(b, *self._own_dimension(b, whole.value, whole, self.axis.size))
        return b.reshape(part, whole.resized(self.axis, self.count).shape)

    def put(self, b: Builder, part: Value, whole: Tracked) -> Value:
        padded = self.put_along(b, *self._own_dimension(b, part, whole, self.count))
        return b.reshape(padded, whole.value.shape)

    def take_along(self, b: Builder, x: Value, dim: int) -> Value:
        if isinstance(self.start, Value):
            return b.part_at(x, dim, self.start, self.count)
        return b.slice_along(x, {dim: spaced(self.start, self.count, self.step)})

    def put_along(self, b: Builder, part: Value, dim: int) -> Value:
        start, size = self.start, self.axis.size
        if isinstance(start, Value):
            zeros = b.full(part.type.with_shape(with_entry(part.shape, dim, size)), 0)
            return b.update_at(zeros, part, dim, start)
        return b.pad_along(part, {dim: (start, size - start - self.span, self.step - 1)})

    def _own_dimension(self, b: Builder, x: Value, whole: Tracked, count: int) -> tuple[Value, int]:
        dim = whole.place(self.axis).dim
        if x.shape[dim] == count:
            return x, dim
        return b.reshape(x, whole.unfolded(self.axis, count)), dim + 1


@dataclass(frozen=True)
class Picks:
    """The rows that a tensor of indices names. Some may repeat. All are clamped to the range."""

    axis: Axis
    index: Value
    index_axes: Axes
    """Major first."""
    picks: Axes
    """Those of them that take the place of the rows. The others are a batch, and followed too."""

    @property
    def count(self) -> int:
        return size_of(self.picks)

    def holds(self, other: "Selection") -> bool:
        return self == other

    def take(self, b: Builder, whole: Tracked) -> Value:
        lb, table = LabelledBuilder(b), whole.labelled()
        return lb.arrange(lb.take(table, (self.axis,), self._index(lb)), self._picked(table))

    def put(self, b: Builder, part: Value, whole: Tracked) -> Value:
        lb, table = LabelledBuilder(b), whole.labelled()
        index = lb.clamped_index(self._index(lb), self.axis.size)
        summed = lb.put(Labelled(part, self._picked(table)), (self.axis,), index, self.picks)
        return lb.arrange(summed, table.layout)

    def _index(self, b: LabelledBuilder) -> Labelled:
        layout = spread(self.index_axes)
        return Labelled(b.plain.reshape(self.index, b.shape(layout)), layout)

    def _picked(self, table: Labelled) -> Layout:
        return tuple(
            flatten(self.picks if x is self.axis else (x,) for x in dim) for dim in table.layout
        )


Selection = Window | Picks
