"""Rebuilds a mask or a bias without the axes along which it only repeats."""

from stablehlo_passes.analysis.axes import Labelled, elementwise_operands, union
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Constant, Elementwise, Iota
from stablehlo_passes.passes.raise_attention.labelled_builder import LabelledBuilder
from stablehlo_passes.passes.raise_attention.sources import Sources

_MAX_REACH = 16


class Narrowing:
    def __init__(self, builder: LabelledBuilder, sources: Sources) -> None:
        self._builder = builder
        self._sources = sources
        self._done: dict[Labelled, Labelled] = {}

    def narrowed(self, x: Labelled, reach: int = _MAX_REACH) -> Labelled:
        x = self._sources.unmoved(x)
        if x not in self._done:
            self._done[x] = self._rebuilt(x, reach) if x.axes and reach else x
        return self._done[x]

    def _rebuilt(self, x: Labelled, reach: int) -> Labelled:
        b, op = self._builder.plain, x.value.producer
        if isinstance(op, Iota):
            line = x.value.type.with_shape([x.value.shape[op.dim]])
            return Labelled(b.iota(line, 0), (x.layout[op.dim],))
        if isinstance(op, Constant) and (array := op.array) is not None:
            if (elements := compact(array)).size == 1:
                return Labelled(b.constant(elements.reshape(())), ())
        elif isinstance(op, Elementwise) and op.is_static and not op.is_annotated:
            operands = [self.narrowed(y, reach - 1) for y in elementwise_operands(op, x.layout)]
            if len(union(*(y.axes for y in operands))) < len(x.axes):

                def build(*values: Value) -> Value:
                    return b.clone(op, values, [x.value.type.with_shape(values[0].shape)]).result

                return self._builder.apply(build, *operands)
        return x
