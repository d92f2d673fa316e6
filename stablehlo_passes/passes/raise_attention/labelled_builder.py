"""Builds ops on labelled tensors, which broadcast against each other by axis."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, Layout, flatten, union, without
from stablehlo_passes.ir import Builder, TensorType, Value
from stablehlo_passes.ir.types import DType


def spread(axes: Axes) -> Layout:
    """The layout with one dimension for each axis."""
    return tuple((axis,) for axis in axes)


class LabelledBuilder:
    def __init__(self, builder: Builder, local_sizes: Mapping[Axis, int] | None = None) -> None:
        """`local_sizes` holds the axes of which the tensors have only one device's share."""
        self.plain = builder
        self._local_sizes = local_sizes or {}

    def shape(self, layout: Layout) -> tuple[int, ...]:
        return tuple(math.prod(self._local_sizes.get(a, a.size) for a in dim) for dim in layout)

    def tensor_type(self, layout: Layout, dtype: DType) -> TensorType:
        return TensorType(self.shape(layout), dtype)

    def scalar(self, number: float, dtype: DType) -> Labelled:
        return Labelled(self.plain.scalar(number, dtype), ())

    def arrange(self, x: Labelled, layout: Layout) -> Value:
        """Transpose, repeat and reshape into a layout that has all of the tensor's axes."""
        if x.layout == layout:
            return x.value
        b, wanted = self.plain, flatten(layout)
        kept = [axis for axis in wanted if axis in x.axes]
        value = b.reshape(x.value, self.shape(spread(x.axes)))
        value = b.transpose(value, map(x.axes.index, kept))
        value = b.broadcast(value, self.shape(spread(wanted)), map(wanted.index, kept))
        return b.reshape(value, self.shape(layout))

    def apply(self, build: Callable[..., Value], *operands: Labelled) -> Labelled:
        """Call `build` on the operands, broadcast to one layout."""
        widest = max(operands, key=lambda x: len(x.axes))
        layout = widest.layout + spread(without(union(*(x.axes for x in operands)), widest.axes))
        return Labelled(build(*(self.arrange(x, layout) for x in operands)), layout)

    def elementwise(self, name: str, first: Labelled, *others: Labelled | float) -> Labelled:
        def build(*values: Value) -> Value:
            return self.plain.elementwise(name, *values)

        return self.apply(build, *self._tensors([first, *others]))

    def compare(self, direction: str, lhs: Labelled, rhs: float) -> Labelled:
        return Labelled(self.plain.compare(direction, lhs.value, rhs), lhs.layout)

    def select(
        self, condition: Labelled, on_true: Labelled | float, on_false: Labelled | float
    ) -> Labelled:
        return self.apply(self.plain.select, condition, *self._tensors([on_true, on_false]))

    def convert(self, x: Labelled, dtype: DType) -> Labelled:
        return Labelled(self.plain.convert(x.value, dtype), x.layout)

    def reduce(self, combiner: str, x: Labelled, over: Iterable[Axis]) -> Labelled:
        """Reduce over those of the axes that the tensor has."""
        kept = without(x.axes, over)
        if kept == x.axes:
            return x
        dims = [dim for dim, axis in enumerate(x.axes) if axis not in kept]
        value = self.plain.reduce(combiner, self.arrange(x, spread(x.axes)), dims)
        return Labelled(value, spread(kept))

    def _tensors(self, operands: Sequence[Labelled | float]) -> list[Labelled]:
        dtype = next(x.value.dtype for x in operands if isinstance(x, Labelled))
        return [x if isinstance(x, Labelled) else self.scalar(x, dtype) for x in operands]
