"""Elementwise ops. Each computes in a wider type where it must, and rounds once.

Where the specification leaves a result open, it is that of XLA's compiled code.
"""

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, implements
from stablehlo_passes.analysis.evaluation.numbers import (
    convert,
    make_complex,
    multiply,
    native,
    precise,
    total_order,
)
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Compare
from stablehlo_passes.ir.types import F64, Array, DType, bit_width, has_zero, is_float, type_name

Function = Callable[..., Array]

_TRANSCENDENTAL_COST = 16
_RATIONAL_COST = 2048


def elementwise(name: str, cost: int = 1) -> Callable[[Function], Function]:
    """Register a function of the op and its operands, which it gets without their broadcasts."""

    def register(function: Function) -> Function:
        @implements(name, maps=True)
        def apply(evaluator: Evaluator, op: Op, *operands: Array) -> Array:
            # On rank 0, NumPy would give scalars, which follow other rules than arrays.
            compacted = [compact(x)[np.newaxis] for x in operands]
            shape = np.broadcast_shapes(*(x.shape for x in compacted))
            evaluator.budget.allocate(shape, cost)
            return convert(function(op, *compacted), op.result.dtype).reshape(shape[1:])

        return function

    return register


def exact(name: str, function: Function, cost: int = 1) -> None:
    """An op that has one right result. f32 has enough bits to give it for any narrower float."""
    elementwise(name, cost)(lambda op, *operands: function(*map(native, operands)))


def transcendental(name: str, function: Function, cost: int = _TRANSCENDENTAL_COST) -> None:
    elementwise(name, cost)(lambda op, *operands: function(*map(precise, operands)))


def _maximum(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))
    return np.asarray(np.maximum(x, y))


def _minimum(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))
    return np.asarray(np.minimum(x, y))


def _remainder(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":
        raise Declined("the remainder of complex numbers is not specified")
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _divide(x: Array, y: Array) -> Array:
    if x.dtype.kind in "fc":
        return np.asarray(x / y if x.dtype.kind == "f" else precise(x) / precise(y))
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind in "fc":
        return np.asarray(np.power(x, y))
    # Only 1 and -1 have a negative power that is not truncated to 0.
    powers = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, powers)


def _sign(x: Array) -> Array:
    signs = np.where(x == 0, x, np.sign(x))
    return np.where(np.isnan(x), complex(np.nan, np.nan), signs) if x.dtype.kind == "c" else signs


def _round_away_from_zero(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _atan2(y: Array, x: Array) -> Array:
    if x.dtype.kind == "c":
        return np.asarray(-1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)))
    return np.asarray(np.arctan2(y, x))


def _cbrt(x: Array) -> Array:
    return np.asarray(x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x))


def _log_plus_one(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.log1p(x))
    # NumPy's complex log1p adds the one first, which loses a small real part.
    a, b = x.real, x.imag
    near_zero = make_complex(np.log1p(a * (2 + a) + b * b) / 2, np.arctan2(b, 1 + a))
    return np.where(np.abs(x) < 0.5, near_zero, np.log1p(x))


def _logistic(x: Array) -> Array:
    small = np.exp(np.where(x.real < 0, x, -x))
    return np.asarray(np.where(x.real < 0, small, 1) / (1 + small))


exact("abs", np.abs)
exact("add", np.add)
exact("and", np.bitwise_and)
exact("ceil", np.ceil)
exact("clamp", lambda low, x, high: _minimum(_maximum(x, low), high), cost=4)
exact("complex", make_complex)
exact("divide", _divide, cost=4)
exact("floor", np.floor)
exact("imag", np.imag)
exact("is_finite", np.isfinite)
exact("maximum", _maximum, cost=2)
exact("minimum", _minimum, cost=2)
exact("multiply", multiply)
exact("negate", np.negative)
exact("not", np.invert)
exact("or", np.bitwise_or)
exact("real", np.real)
exact("remainder", _remainder, cost=_TRANSCENDENTAL_COST)
exact("round_nearest_afz", _round_away_from_zero, cost=4)
exact("round_nearest_even", np.rint)
exact("sign", _sign)
exact("subtract", np.subtract)
exact("xor", np.bitwise_xor)
exact("chlo.square", lambda x: multiply(x, x))

transcendental("atan2", _atan2)
transcendental("cbrt", _cbrt)
transcendental("cosine", np.cos)
transcendental("exponential", np.exp)
transcendental("exponential_minus_one", np.expm1)
transcendental("exp2", np.exp2)
transcendental("log", np.log)
transcendental("log2", np.log2)
transcendental("log_plus_one", _log_plus_one)
transcendental("logistic", _logistic)
transcendental("power", _power)
transcendental("rsqrt", lambda x: 1 / np.sqrt(x))
transcendental("sine", np.sin)
transcendental("sqrt", np.sqrt)
transcendental("tan", np.tan)
transcendental("tanh", np.tanh)


@elementwise("fma", cost=_RATIONAL_COST)
def _fused_multiply_add(op: Op, x: Array, y: Array, addend: Array) -> Array:
    if x.dtype.kind == "c":
        raise Declined("a fused product of complex numbers is not specified")
    fused = np.vectorize(functools.partial(_fused, to_odd=x.dtype != F64), otypes=[F64])
    return np.asarray(fused(*map(precise, (x, y, addend))))


def _fused(x: float, y: float, addend: float, to_odd: bool) -> float:
    """Rounded `to_odd`, the last bit tells if any were dropped, and rounding again is harmless."""
    if not (math.isfinite(x) and math.isfinite(y) and x and y):
        return x * y + addend
    if not math.isfinite(addend):
        return addend
    total = Fraction(x) * Fraction(y) + Fraction(addend)
    try:
        nearest = float(total)
    except OverflowError:
        return math.inf if total > 0 else -math.inf
    if to_odd and nearest != total and nearest / math.ulp(nearest) % 2 == 0:
        return math.nextafter(nearest, math.inf if total > nearest else -math.inf)
    return nearest


@elementwise("convert")
def _convert(op: Op, x: Array) -> Array:
    dtype = op.result.dtype
    if is_float(dtype) and dtype != x.dtype and not _has_a_place_for(dtype, x):
        raise Declined(f"back ends disagree on converting a number that {type_name(dtype)} lacks")
    return x


def _has_a_place_for(dtype: DType, x: Array) -> bool:
    """f8E8M0FNU has only positive numbers. The types below 8 bits have no infinity and no NaN."""
    if not has_zero(dtype):
        return not (native(x).real <= 0).any()
    return bit_width(dtype) >= 8 or bool(np.isfinite(native(x).real).all())


@elementwise("select")
def _select(op: Op, condition: Array, on_true: Array, on_false: Array) -> Array:
    return np.where(condition, on_true, on_false)


@elementwise("compare")
def _compare(op: Compare, x: Array, y: Array) -> Array:
    total = op.attribute("compare_type") == "TOTALORDER" and is_float(x.dtype)
    key = total_order if total else native
    if x.dtype.kind == "c" and op.direction not in ("EQ", "NE"):
        raise Declined("XLA does not order complex numbers")
    return np.asarray(getattr(operator, op.direction.lower())(key(x), key(y)))
