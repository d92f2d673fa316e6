"""Matrix products and convolutions."""

import math

import numpy as np

from stablehlo_passes.analysis.evaluation.arrays import (
    compact_together,
    converted,
    padded,
    view,
    window_elements,
)
from stablehlo_passes.analysis.evaluation.budget import STEP_COST, Budget
from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.analysis.evaluation.numbers import (
    MAX_TERMS_IN_ORDER,
    accumulator_type,
    convert,
    kind,
    multiply,
)
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Convolution, Dot, DotDims
from stablehlo_passes.ir.types import Array

_HOLDS = {"b": "b", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}
# BLAS does this many multiplications in the time of one elementwise step.
_BLAS_SPEED = 16
_MAX_SIZE_IN_ORDER = 1 << 16


class _Sum:
    """Adds up matrix products. Each element of an op's result is a sum of `terms` products."""

    def __init__(self, budget: Budget, op: Op, terms: int) -> None:
        if any(kind(x.dtype) not in _HOLDS[kind(op.result.dtype)] for x in op.operands):
            raise Declined("the product's result is of a narrower kind than its operands")
        self._budget = budget
        self._in_order = terms <= MAX_TERMS_IN_ORDER and op.result.type.size <= _MAX_SIZE_IN_ORDER
        self.dtype = accumulator_type(op.result.dtype, terms)
        self.total = np.zeros((), self.dtype)

    def add_product(self, lhs: Array, rhs: Array) -> None:
        *batch, rows, depth = lhs.shape
        shape = [*np.broadcast_shapes(batch, rhs.shape[:-2]), rows, rhs.shape[-1]]
        speed = _BLAS_SPEED if self.dtype.kind in "fc" and not self._in_order else 1
        self._budget.allocate(shape, 1 + depth // speed)
        if self._in_order:
            for k in range(depth):
                self.total = self.total + multiply(lhs[..., k : k + 1], rhs[..., k : k + 1, :])
        else:
            self.total = self.total + np.ascontiguousarray(lhs) @ np.ascontiguousarray(rhs)


@implements("dot_general", "dot")
def _dot(evaluator: Evaluator, op: Op, lhs: Array, rhs: Array) -> Array:
    if isinstance(op, Dot) and op.algorithm_types:
        raise Declined("the product asks for an algorithm, which only its back end knows")
    dims = op.dims if isinstance(op, Dot) else DotDims((), (), (lhs.ndim - 1,), (0,))
    budget, dtype = evaluator.budget, op.result.dtype
    if not lhs.size or not rhs.size:
        return np.zeros((), dtype)
    depth = math.prod(lhs.shape[axis] for axis in dims.lhs_contracting)
    products = _Sum(budget, op, depth)

    def matrices(x: Array, *axes: tuple[int, ...]) -> tuple[Array, list[int]]:
        """[batch..., free, contracted], and the sizes that make up `free`."""
        batch, free, contracted = axes
        [x] = compact_together([converted(budget, x, products.dtype)], keep=contracted)
        budget.allocate(x.shape)
        stack = x.transpose(batch + free + contracted)
        return stack.reshape(*stack.shape[: len(batch)], -1, depth), [x.shape[d] for d in free]

    left, rows = matrices(lhs, dims.lhs_batch, dims.lhs_free(lhs.ndim), dims.lhs_contracting)
    right, columns = matrices(rhs, dims.rhs_batch, dims.rhs_free(rhs.ndim), dims.rhs_contracting)
    products.add_product(left, right.mT)
    return convert(products.total, dtype).reshape([*products.total.shape[:-2], *rows, *columns])


@implements("convolution")
def _convolution(evaluator: Evaluator, op: Convolution, lhs: Array, rhs: Array) -> Array:
    """One matrix product for each position in the kernel."""
    budget, dims, window, dtype = evaluator.budget, op.dims, op.window, op.result.dtype
    if not (lhs.size and rhs.size and op.result.type.size):
        return np.zeros((), dtype)
    products = _Sum(budget, op, op.depth)
    x = converted(budget, lhs, products.dtype)
    x = x.transpose(*dims.input_spatial, dims.input_batch, dims.input_feature)
    w = converted(budget, rhs, products.dtype).transpose(dims.orders[1])
    w = np.flip(w, tuple(axis for axis, reverse in enumerate(window.reversal) if reverse))
    budget.allocate(w.shape)

    low, high = ((*(pair[side] for pair in window.padding), 0, 0) for side in (0, 1))
    holes = (*(dilation - 1 for dilation in window.lhs_dilation), 0, 0)
    if max(low + high + holes) > 0 and not np.isfinite(compact(w)).all():
        raise Declined("back ends disagree on padding times an infinite weight")
    x = padded(budget, x, np.zeros((), x.dtype), low, high, holes)
    x, w = _split_groups(budget, op, x, w)

    spatial, taps = op.pixels, op.taps
    groups, batch, features = x.shape[-3:]
    budget.spend(math.prod(taps) * (STEP_COST + math.prod(spatial) * groups * batch * features))
    places = window_elements(taps, window.rhs_dilation, window.strides, spatial)
    for tap, place in zip(np.ndindex(taps), places, strict=True):
        products.add_product(
            np.moveaxis(view(x, place), -3, 0).reshape(groups, -1, features), w[tap]
        )
    result = convert(np.moveaxis(products.total, 0, 1).reshape(*spatial, batch, -1), dtype)
    axes = (*dims.output_spatial, dims.output_batch, dims.output_feature)
    return result.transpose(np.argsort(axes).tolist())


def _split_groups(budget: Budget, op: Convolution, x: Array, w: Array) -> tuple[Array, Array]:
    """To [spatial..., group, batch, feature] and [spatial..., group, input, output]."""
    *spatial, batch, features = x.shape
    groups = op.feature_groups * op.batch_groups
    if op.batch_groups == 1 and compact(x).shape[-2] == 1:
        x, batch = x[..., :1, :], 1
    budget.allocate(x.shape)
    if op.batch_groups > 1:
        x = x.reshape(*spatial, groups, -1, features)
    else:
        x = x.reshape(*spatial, batch, groups, -1).swapaxes(-3, -2)
    return x, w.reshape(*w.shape[:-1], groups, -1).swapaxes(-3, -2)
