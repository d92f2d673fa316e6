"""Reads a mask, a bias or a factor as an elementwise expression, and rebuilds it smaller."""

from collections.abc import Mapping

from stablehlo_passes.analysis.axes import Axes, Labelled, elementwise_operands, union
from stablehlo_passes.analysis.constant_values import ConstantValues, origin_of
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.ir import Value, walks
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Barrier, Constant, Elementwise, Iota, While
from stablehlo_passes.ir.types import Array
from stablehlo_passes.recognition.sources import Sources

_MAX_REACH = 20


class Expressions:
    """A graph whose nodes are tensors that no op merely rearranges, repeats or passes on."""

    def __init__(self, constants: ConstantValues) -> None:
        self.constants = constants
        self._sources = Sources(constants, through_repeats=True)
        self._operands: dict[Labelled, list[Labelled]] = {}
        self._varying: dict[Labelled, Axes] = {}

    def node(self, x: Labelled, reach: int = _MAX_REACH) -> Labelled:
        x = self._source_of(x)
        if x not in self._operands:
            op, operands = x.value.producer, []
            if reach and isinstance(op, Elementwise) and op.is_static and not op.wall:
                operands = [self.node(y, reach - 1) for y in elementwise_operands(op, x.layout)]
            self._operands[x] = operands
            self._varying[x] = union(*map(self.varying, operands)) if operands else _own_axes(x)
        return x

    def operands(self, node: Labelled) -> list[Labelled]:
        """Empty for a leaf."""
        return self._operands[node]

    def varying(self, node: Labelled) -> Axes:
        """The axes along which it does not just repeat."""
        return self._varying[node]

    def _source_of(self, x: Labelled) -> Labelled:
        while True:
            x = self._sources.unmoved(x)
            is_passed_on = isinstance(x.value.producer or x.value.block.owner, Barrier | While)
            is_wall = x.value.producer and x.value.producer.wall
            origin = origin_of(x.value) if is_passed_on and not is_wall else None
            if origin is None:
                return x
            x = Labelled(origin, x.layout)


class Narrowing:
    """Builds a tensor with only the axes along which it varies."""

    def __init__(
        self,
        builder: LabelledBuilder,
        expressions: Expressions,
        assumed: Mapping[Labelled, Array] | None = None,
    ) -> None:
        """`assumed` holds nodes to replace with a scalar."""
        self._builder, self._expressions, self._assumed = builder, expressions, assumed or {}
        self._done: dict[Labelled, Labelled] = {}

    def __call__(self, x: Labelled) -> Labelled:
        node = self._expressions.node(x)
        if node not in self._done:
            self._done[node] = self._rebuilt(node)
        return self._done[node]

    def _rebuilt(self, x: Labelled) -> Labelled:
        b, op = self._builder.plain, x.value.producer
        if x in self._assumed:
            return Labelled(b.constant(self._assumed[x]), ())
        if op is not None and op.wall:
            return x
        if isinstance(op, Iota):
            line = x.value.type.with_shape([x.value.shape[op.dim]])
            return Labelled(b.iota(line, 0), (x.layout[op.dim],))
        if x.axes and (element := _only_element(x)) is not None:
            return Labelled(b.constant(element), ())
        operands = list(map(self, self._expressions.operands(x)))
        is_narrower = len(union(*(y.axes for y in operands))) < len(x.axes)
        if op is None or not operands or not (is_narrower or self._depends_on_assumed(x)):
            return x

        def build(*values: Value) -> Value:
            return b.clone(op, values, [x.value.type.with_shape(values[0].shape)]).result

        return self._builder.apply(build, *operands)

    def _depends_on_assumed(self, x: Labelled) -> bool:
        nodes = walks.reach([x], self._expressions.operands) if self._assumed else []
        return any(node in self._assumed for node in nodes)


def _own_axes(x: Labelled) -> Axes:
    op = x.value.producer
    if op is not None and op.wall:
        return x.axes
    if isinstance(op, Iota):
        return x.layout[op.dim]
    return x.axes if _only_element(x) is None else ()


def _only_element(x: Labelled) -> Array | None:
    op = x.value.producer
    array = op.array if isinstance(op, Constant) and op.is_splat else None
    return None if array is None else compact(array).reshape(())
