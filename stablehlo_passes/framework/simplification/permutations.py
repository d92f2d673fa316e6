"""Permutations of axes, and the shape ops into which a transpose merges for nothing."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from stablehlo_passes.ir import Op
from stablehlo_passes.ir.ops import Broadcast, Constant, Dims, Reshape
from stablehlo_passes.ir.types import long_axes

T = TypeVar("T")


def permuted(items: Sequence[T], permutation: Iterable[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in permutation)


def identity_order(rank: int) -> Dims:
    return tuple(range(rank))


def inverse(permutation: Dims) -> Dims:
    return tuple(map(permutation.index, range(len(permutation))))


def _keeps_order(shape: Dims, places: Sequence[int]) -> bool:
    """Whether moving each axis to its place leaves the elements in their order."""
    moved = permuted(places, long_axes(shape))
    return list(moved) == sorted(moved)


def only_changes_unit_axes(op: Op) -> bool:
    if not isinstance(op, Broadcast | Reshape):
        return False
    old, new = op.operand.shape, op.result.shape
    if permuted(old, long_axes(old)) != permuted(new, long_axes(new)):
        return False
    return isinstance(op, Reshape) or _keeps_order(old, op.dims)


def absorbs_later_transpose(op: Op, permutation: Dims) -> bool:
    """Whether an op of the same kind can give that transpose of the result, and move no data."""
    places = inverse(permutation)
    match op:
        case Broadcast():
            return _keeps_order(op.operand.shape, permuted(places, op.dims))
        case Reshape():
            return _keeps_order(op.result.shape, places)
        case Constant():
            return op.is_splat
    return False


def absorbs_earlier_transpose(op: Op, permutation: Dims) -> bool:
    """Whether an op of the same kind can take that transpose of the operand, and move no data."""
    match op:
        case Broadcast():
            shape = permuted(op.operand.shape, permutation)
            return _keeps_order(shape, permuted(op.dims, permutation))
        case Reshape():
            return _keeps_order(op.operand.shape, inverse(permutation))
    return False
