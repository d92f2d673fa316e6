"""Which row lies where, once each group's rows are padded to whole tiles."""

from stablehlo_passes.analysis.axes import Axis, Labelled, size_of, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.analysis.slots import Slots, unravelled
from stablehlo_passes.composites.ragged_product import RaggedProduct
from stablehlo_passes.ir.types import I32


class Tiling:
    """A batch's rows count as one sequence here, and so do its groups."""

    def __init__(self, b: LabelledBuilder, product: RaggedProduct, size: int, count: int) -> None:
        """`count` tiles of `size` rows must be enough for any routing."""
        self._b = b
        self.rows, self.groups = product.batch + product.rows, product.batch + product.groups
        self.tiles, self.within = Axis(count, "tile"), Axis(size, "row of a tile")
        self._flat = flat = (Axis(size_of(self.groups), "group"),)
        length = size_of(product.rows)
        offset = b.multiply(b.positions(product.batch), length)
        start = b.clamped(product.starts, 0, length)
        self._starts, self._ends = (
            Labelled(b.arrange(b.add(x, offset), (self.groups,)), (flat,))
            for x in (start, b.clamped(product.ends, start, length))
        )

        counts = b.divide(b.add(b.subtract(self._ends, self._starts), size - 1), size)
        tile_ends = b.cumulative_sum(counts, flat)
        self.used = b.reduce("add", counts, flat)
        """How many of the tiles have a row."""
        # For each group, how much further on its rows lie in the tiles.
        self._shifts = b.subtract(b.multiply(b.subtract(tile_ends, counts), size), self._starts)
        self.group = self._group_of(b.positions((self.tiles,)), tile_ends)
        """That of each tile. Those that are not used count as the last group's."""

        slot = b.positions((self.tiles, self.within))
        row = b.subtract(slot, b.take(self._shifts, flat, self.group))
        is_filled = b.compare("LT", row, b.take(self._ends, flat, self.group))
        axis = Axis(count * size, "slot")
        self.is_filled = self._joined(is_filled, axis)
        row = self._joined(b.clamped_index(row, size_of(self.rows)), axis)
        self.slots = Slots(axis, unravelled(b, row, self.rows))
        """A slot that is not filled has some other row."""

    def split(self, x: Labelled) -> Labelled:
        """From slots to tiles."""
        b, rest = self._b, spread(without(x.axes, [self.slots.axis]))
        layout = ((self.tiles,), (self.within,), *rest)
        flat = b.arrange(x, ((self.slots.axis,), *rest))
        return Labelled(b.plain.reshape(flat, b.shape(layout)), layout)

    def join(self, x: Labelled) -> Labelled:
        return self._joined(x, self.slots.axis)

    def rows_of(self, x: Labelled) -> Labelled:
        """From slots back to rows. One that is in no group gets zeros."""
        b = self._b
        row = b.positions(self.rows)
        group = self._group_of(row, self._ends)
        start, end, shift = (
            b.take(each, self._flat, group) for each in (self._starts, self._ends, self._shifts)
        )
        is_in_a_group = b.both(b.compare("LE", start, row), b.compare("LT", row, end))
        return b.select(is_in_a_group, b.take(x, (self.slots.axis,), b.add(row, shift)), 0)

    def _joined(self, x: Labelled, axis: Axis) -> Labelled:
        both = (self.tiles, self.within)
        rest = spread(without(x.axes, both))
        return Labelled(self._b.arrange(x, (both, *rest)), ((axis,), *rest))

    def _group_of(self, position: Labelled, ends: Labelled) -> Labelled:
        """The first that ends after it, or else the last."""
        b = self._b
        passed = b.reduce("add", b.convert(b.compare("LE", ends, position), I32), self._flat)
        return b.clamped_index(passed, size_of(self._flat))
