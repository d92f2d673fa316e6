"""Multiplies each tile with its group's matrix, or adds up each group's gradient from its tiles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, common, size_of, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.analysis.pricing.tiles import ROWS_IN_A_TURN, Method
from stablehlo_passes.analysis.slots import InSlots, Slots, unravelled
from stablehlo_passes.analysis.tracking import Tracked, sources
from stablehlo_passes.backends.tiles.tiling import Tiling
from stablehlo_passes.composites.ragged_product import RaggedProduct
from stablehlo_passes.ir import TensorType, Value, traits
from stablehlo_passes.ir.effects import EXPECTED_TURNS, OWN_REGION
from stablehlo_passes.ir.ops import Dot, Elementwise, Reduce
from stablehlo_passes.ir.types import DType, accumulator_of, largest_divisor
from stablehlo_passes.ir.walks import reach

_MOST_OPS_ON_WEIGHTS = 32


@dataclass(frozen=True)
class TiledProduct:
    b: LabelledBuilder
    product: RaggedProduct
    """Its operands that had rows have tiles now."""
    tiling: Tiling
    expected_tiles: int | None
    """If set, a loop stops at the last tile that is used. A GPU's host would wait for that."""
    is_invariant: Callable[[Value], bool]
    """Whether a loop around the product leaves the value as it is."""

    def build(self, method: Method) -> Labelled:
        """With tiles in place of the rows, or with the groups."""
        product, tiling, b = self.product, self.tiling, self.b
        if product.sums_rows:
            return b.convert(self._sum_by_group(method), product.dtype)
        if method is Method.LOOP:
            return self._tile_by_tile()
        if method is Method.STREAMED:
            return b.convert(self._streamed(), product.dtype)
        matrices = self._matrices(tiling.tiles, tiling.group)
        if method is Method.BATCHED:
            return b.dot(product.lhs, matrices, product.summed, product.dtype, product.like)
        terms = b.multiply(b.convert(product.lhs, self._wide), b.convert(matrices, self._wide))
        return b.convert(b.reduce("add", terms, product.summed), product.dtype)

    @property
    def _wide(self) -> DType:
        return accumulator_of(self.product.dtype)

    @property
    def _rest(self) -> Axes:
        return without(self.product.result, self.tiling.rows + self.tiling.groups)

    def _tile_by_tile(self) -> Labelled:
        product, tiling, b = self.product, self.tiling, self.b
        layout = spread((tiling.tiles, tiling.within, *self._rest))

        def turn(index: Value, results: Value) -> Value:
            one = Axis(1, "this tile")
            group = b.arranged(self._tile(tiling.group, index), ((one,),))
            matrix = b.first(self._matrices(one, group), (one,))
            rows = self._tile(product.lhs, index)
            result = b.dot(rows, matrix, product.summed, product.dtype, product.like)
            return b.plain.update_at(results, b.arrange(result, ((), *layout[1:])), 0, index)

        return Labelled(self._over_tiles(b.tensor_type(layout, product.dtype), turn), layout)

    def _sum_by_group(self, method: Method) -> Labelled:
        product, tiling, b = self.product, self.tiling, self.b
        kept = common(tiling.groups, product.result)
        summed = without(product.summed, [tiling.tiles])
        # A matmul's result has its left operand's axes first.
        factors = sorted(
            (product.lhs, product.rhs), key=lambda x: not common(x.axes, self._rest[:1])
        )
        group = Slots(tiling.tiles, unravelled(b, tiling.group, tiling.groups)).index(b, kept)
        group = b.arranged(group, ((tiling.tiles,),))
        if method is Method.BATCHED:
            terms = b.dot(factors[0], factors[1], summed, self._wide, product.like)
            return b.put(terms, kept, group, (tiling.tiles,))
        layout = (kept, *spread(self._rest))

        def turn(index: Value, sums: Value) -> Value:
            lhs, rhs, own = (self._tile(x, index) for x in (*factors, group))
            term = b.dot(lhs, rhs, summed, self._wide, product.like)
            part = b.arrange(term, ((), *layout[1:]))
            total = b.plain.elementwise("add", b.plain.part_at(sums, 0, own.value, 1), part)
            return b.plain.update_at(sums, total, 0, own.value)

        return Labelled(self._over_tiles(b.tensor_type(layout, self._wide), turn), layout)

    def _over_tiles(self, carried: TensorType, turn: Callable[[Value, Value], Value]) -> Value:
        if self.expected_tiles is None:
            return self._loop(self.tiling.tiles.size, carried, turn)
        used = self.b.arrange(self.tiling.used, ())
        return self._loop(used, carried, turn, {EXPECTED_TURNS: self.expected_tiles})

    def _streamed(self) -> Labelled:
        """Adds a few rows of each matrix in a turn, which XLA:CPU fuses into one plain loop."""
        product, tiling, b = self.product, self.tiling, self.b
        depth = size_of(product.summed)
        step = largest_divisor(depth, ROWS_IN_A_TURN)
        layout = spread((tiling.tiles, *self._rest))
        lhs = b.convert(b.first(product.lhs, (tiling.within,)), self._wide)
        by_depth = b.arranged(lhs, (product.summed, without(lhs.axes, product.summed)))

        def turn(index: Value, sums: Value) -> Value:
            first, terms = b.multiply(Labelled(index, ()), step), []
            for row in (b.add(first, offset) for offset in range(step)):
                each = b.arranged(row, ((tiling.tiles,),))
                weights = b.convert(self._matrices(tiling.tiles, tiling.group, each), self._wide)
                terms.append(b.multiply(self._tile(by_depth, row.value), weights))
            return b.arrange(b.add(Labelled(sums, layout), reduce(b.add, terms)), layout)

        return Labelled(self._loop(depth // step, b.tensor_type(layout, self._wide), turn), layout)

    def _loop(
        self,
        turns: Value | int,
        carried: TensorType,
        turn: Callable[[Value, Value], Value],
        attrs: Mapping[str, int] | None = None,
    ) -> Value:
        """What it carries starts as zeros."""
        b, marks = self.b.plain, {OWN_REGION: True, **(attrs or {})}
        return b.counted_loop(turns, [b.full(carried, 0)], lambda *xs: [turn(*xs)], marks)[0]

    def _tile(self, x: Labelled, index: Value) -> Labelled:
        b = self.b.plain
        return Labelled(b.reshape(b.part_at(x.value, 0, index, 1), x.value.shape[1:]), x.layout[1:])

    def _matrices(self, tiles: Axis, group: Labelled, row: Labelled | None = None) -> Labelled:
        """The matrix of each tile's group, or one row of that."""
        b, rhs = self.b, self.product.rhs
        coordinates = unravelled(b, group, self.tiling.groups)
        if row:
            coordinates |= unravelled(b, row, self.product.summed)
        is_partial = tiles.size < size_of(self.tiling.groups)

        def is_done_after_reading(x: Tracked) -> bool:
            """So quantized weights stay narrow, and no layer is copied out of a stack."""
            op = x.value.producer
            if op is None or op.wall or isinstance(op, Dot | Reduce):
                return False
            if _bytes_behind(x) < x.value.type.nbytes:
                return True
            # Work that can leave a loop is best done there once, for all groups.
            is_free = op.short_name in traits.VIEWS | traits.SLICING
            return is_partial and (is_free or not self.is_invariant(x.value))

        in_slots = InSlots(b, Slots(tiles, coordinates), is_done_after_reading)
        return in_slots.labelled(Tracked.of(rhs, coordinates), rhs.layout)


def _bytes_behind(x: Tracked) -> int:
    """Those of the tensors from which elementwise ops and views make it."""

    def operands(y: Tracked) -> list[Tracked]:
        op = y.value.producer
        is_cheap = isinstance(op, Elementwise) or (op and op.short_name in traits.VIEWS)
        return (sources(y) or []) if is_cheap else []

    return sum(
        y.value.type.nbytes for y in reach([x], operands, _MOST_OPS_ON_WEIGHTS) if not operands(y)
    )
