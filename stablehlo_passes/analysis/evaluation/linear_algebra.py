"""Fourier transforms, triangular systems and Cholesky factors, computed in double precision."""

import numpy as np

from stablehlo_passes.analysis.evaluation.budget import STEP_COST
from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.analysis.evaluation.numbers import convert, precise
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.types import Array


@implements("fft")
def _fft(evaluator: Evaluator, op: Op, x: Array) -> Array:
    if not (x.size and op.result.type.size):
        return np.zeros((), op.result.dtype)
    for shape in (x.shape, op.result.shape):
        evaluator.budget.allocate(shape, cost=x.size.bit_length())
    lengths = op.attribute("fft_length")
    transform = getattr(np.fft, f"{op.attribute('fft_type').lower()}n")
    return convert(transform(precise(x), lengths, range(-len(lengths), 0)), op.result.dtype)


@implements("triangular_solve")
def _triangular_solve(evaluator: Evaluator, op: Op, a: Array, b: Array) -> Array:
    size = a.shape[-1]
    evaluator.budget.allocate(a.shape)
    evaluator.budget.allocate(b.shape, cost=1 + size)
    evaluator.budget.spend(size * STEP_COST)
    a, x = precise(a), precise(b).copy()
    transpose, left = op.attribute("transpose_a"), op.attribute("left_side")
    lower, unit_diagonal = op.attribute("lower"), op.attribute("unit_diagonal")
    if transpose == "ADJOINT":
        a = a.conj()
    # x a = b is the same system as a' x' = b'.
    rows = x if left else x.mT
    if (transpose != "NO_TRANSPOSE") == left:
        a, lower = a.mT, not lower
    if not lower:
        a, rows = a[..., ::-1, ::-1], rows[..., ::-1, :]
    for i in range(size):
        rows[..., i : i + 1, :] -= a[..., i : i + 1, :i] @ rows[..., :i, :]
        if not unit_diagonal:
            rows[..., i, :] /= a[..., i, i : i + 1]
    return convert(x, op.result.dtype)


@implements("cholesky")
def _cholesky(evaluator: Evaluator, op: Op, a: Array) -> Array:
    evaluator.budget.allocate(a.shape, cost=1 + a.shape[-1] // 16)
    try:
        factor = np.linalg.cholesky(precise(a), upper=not op.attribute("lower", False))
    except np.linalg.LinAlgError:
        factor = None
    if factor is None or not np.isfinite(factor).all():
        raise Declined("the matrix is not positive definite")
    return convert(factor, op.result.dtype)
