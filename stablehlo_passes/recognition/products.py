"""Labels the axes of a `dot_general`. Those that nothing determines get names from a pool."""

from collections.abc import Sequence

from stablehlo_passes.analysis.axes import Axes, AxisPool, Labelled, Layout, flatten
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.ops import Dims, Dot


def label_operands(
    dot: Dot, result: Layout, pool: AxisPool, name: str
) -> tuple[Labelled, Labelled, Axes]:
    """Gives both operands, and the contracted axes, which are new."""
    lhs, rhs = _operands(dot)
    contracted = _fresh(pool, name, lhs.value, lhs.contracting)
    batch, free = result[: len(lhs.batch)], result[len(lhs.batch) :]
    return (
        lhs.labelled(batch, contracted, free[: len(lhs.free)]),
        rhs.labelled(batch, contracted, free[len(lhs.free) :]),
        flatten(contracted),
    )


def label_from_operand(
    dot: Dot, position: int, known: Layout, pool: AxisPool, name: str
) -> tuple[Labelled, Labelled, Axes]:
    """Gives the other operand, whose free axes are new, the result, and the contracted axes."""
    operands = _operands(dot)
    own, other = operands[position], operands[1 - position]
    batch, contracted, own_free = (
        tuple(known[dim] for dim in dims) for dims in (own.batch, own.contracting, own.free)
    )
    other_free = _fresh(pool, name, other.value, other.free)
    result = batch + (other_free + own_free if position else own_free + other_free)
    return (
        other.labelled(batch, contracted, other_free),
        Labelled(dot.result, result),
        flatten(contracted),
    )


class _Operand:
    """An operand of a product, with its dimensions sorted by their part in it."""

    def __init__(self, value: Value, batch: Dims, contracting: Dims, free: Dims) -> None:
        self.value, self.batch, self.contracting, self.free = value, batch, contracting, free

    def labelled(self, batch: Layout, contracting: Layout, free: Layout) -> Labelled:
        dims = self.batch + self.contracting + self.free
        placed = dict(zip(dims, batch + contracting + free, strict=True))
        return Labelled(self.value, tuple(placed[dim] for dim in range(self.value.rank)))


def _operands(dot: Dot) -> tuple[_Operand, _Operand]:
    dims, (lhs, rhs) = dot.dims, dot.operands
    return (
        _Operand(lhs, dims.lhs_batch, dims.lhs_contracting, dims.lhs_free(lhs.rank)),
        _Operand(rhs, dims.rhs_batch, dims.rhs_contracting, dims.rhs_free(rhs.rank)),
    )


def _fresh(pool: AxisPool, name: str, value: Value, dims: Sequence[int]) -> Layout:
    """Named by their order, so that the products of one attention agree on them."""
    if not value.type.size:
        raise Declined("an operand is empty")
    real = [dim for dim in dims if value.shape[dim] != 1]
    return tuple(
        pool.get((name, real.index(dim)), value.shape[dim]) if dim in real else () for dim in dims
    )
