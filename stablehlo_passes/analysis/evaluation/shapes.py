"""Ops that make and move elements. Most results are views of their operand."""

import numpy as np

from stablehlo_passes.analysis.evaluation.arrays import (
    along,
    compact_together,
    padded,
    reshaped,
    view,
)
from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.analysis.evaluation.numbers import convert
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Constant, Pad, Reverse, Slice, Transpose
from stablehlo_passes.ir.types import Array


@implements("constant", "sdy.constant", maps=True)
def _constant(evaluator: Evaluator, op: Constant) -> Array:
    evaluator.literals_read[op] = 1 if op.is_splat else op.result.type.size
    evaluator.budget.spend(evaluator.literals_read[op])
    array = op.array
    if array is None:
        raise Declined("the constant's data is not in the module")
    return array


@implements("iota", "dynamic_iota")
def _iota(evaluator: Evaluator, op: Op, *shape: Array) -> Array:
    axis = op.attribute("iota_dimension")
    length = op.result.shape[axis]
    evaluator.budget.allocate([length])
    return along(convert(np.arange(length), op.result.dtype), axis, op.result.rank)


@implements("broadcast_in_dim", "dynamic_broadcast_in_dim")
def _broadcast_in_dim(evaluator: Evaluator, op: Op, x: Array, *shape: Array) -> Array:
    dims = op.attribute("broadcast_dimensions")
    added = tuple(axis for axis in range(op.result.rank) if axis not in dims)
    return np.expand_dims(x.transpose(np.argsort(dims).tolist()), added)


@implements("broadcast")
def _broadcast(evaluator: Evaluator, op: Op, x: Array) -> Array:
    return x


@implements("reshape", "dynamic_reshape")
def _reshape(evaluator: Evaluator, op: Op, x: Array, *shape: Array) -> Array:
    return reshaped(evaluator.budget, x, op.result.shape)


@implements("transpose")
def _transpose(evaluator: Evaluator, op: Transpose, x: Array) -> Array:
    return x.transpose(op.permutation)


@implements("reverse")
def _reverse(evaluator: Evaluator, op: Reverse, x: Array) -> Array:
    return np.flip(x, op.dims)


@implements("slice")
def _slice(evaluator: Evaluator, op: Slice, x: Array) -> Array:
    return view(x, map(slice, op.starts, op.limits, op.strides))


@implements("pad")
def _pad(evaluator: Evaluator, op: Pad, x: Array, fill: Array) -> Array:
    return padded(evaluator.budget, x, fill, op.low, op.high, op.interior)


@implements("concatenate")
def _concatenate(evaluator: Evaluator, op: Op, *parts: Array) -> Array:
    axis = op.attribute("dimension")
    filled = [part for part in parts if part.size] or [parts[0]]
    splats = {compact(part).tobytes() if compact(part).size == 1 else None for part in filled}
    if len(splats) == 1 and None not in splats:
        return compact(filled[0])
    filled = compact_together(filled, keep=[axis])
    evaluator.budget.allocate([sum(part.size for part in filled)])
    return np.concatenate(filled, axis) if op.result.type.size else np.zeros((), parts[0].dtype)


@implements("get_dimension_size")
def _get_dimension_size(evaluator: Evaluator, op: Op, x: Array) -> Array:
    return convert(np.asarray(x.shape[op.attribute("dimension")]), op.result.dtype)
