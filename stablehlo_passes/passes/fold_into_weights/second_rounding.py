"""Whether it is harmless to round half-precision weights again, after they are scaled.

Rounding moves each scaled weight `w` by some `d`, which adds `sum(x * d)` to a result `sum(x * w)`.
For inputs that scatter around zero, that is as much as rounding the result adds anyway. But an
offset in the inputs adds `offset * sum(d)`. An edge detector has `sum(w) == 0`, so that nothing in
its result grows with the offset: over pixels of 128 +- 8, its error grows 13-fold.

The inputs are unknown. So the result for an offset is worked out from the weights, and what `d`
adds to it must be about as small as the error of rounding that result, which the original has too.
"""

import math

import ml_dtypes
import numpy as np

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.errors import Reason
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.ops import Convolution, Dims, Product
from stablehlo_passes.ir.types import F64, Array, type_name
from stablehlo_passes.passes.fold_into_weights.weights import Weights

_MAX_ROUNDINGS = 1.5
"""The error that folding may add, in units of the greatest error of one rounding."""

_MAX_OFFSET = 256
"""In units of the inputs' scatter. Beside a larger offset, bf16 can't hold the scatter."""


def obstacle(
    op: Product, weights: Weights, scale: Value, values: ConstantValues, remedy: str | None
) -> str | None:
    """`scale` has the shape of the channels. `remedy` would make the weights' values known."""
    if not weights.is_rounded_already:
        return None
    factors = values.array(scale)
    if factors is not None and (np.abs(np.frexp(factors)[0]) <= 0.5).all():
        return None  # Powers of two change only the exponents.
    dtype = weights.value.dtype
    start = f"the weights are already {type_name(dtype)}, and rounding them again"
    array = None if factors is None else values.array(weights.value)
    if factors is None or array is None:
        return Reason(
            f"{start} may magnify an offset in the input; "
            "freeze lets their values be checked, and round-twice=true folds them unchecked",
            remedy=remedy,
        )
    with np.errstate(all="ignore"):
        scaled = _by_input_and_tap(op, weights, array).astype(factors.dtype) * factors.reshape(-1)
        error = scaled.astype(dtype).astype(scaled.dtype) - scaled
        if _is_small_for_offsets(error, scaled, float(ml_dtypes.finfo(dtype).eps) / 2):
            return None
    return (
        f"{start} would magnify an offset in the input, as their values "
        "(constant, or known through freeze) show; round-twice=true folds them anyway"
    )


def _by_input_and_tap(op: Product, weights: Weights, array: Array) -> Array:
    """As [input channel, place in the window, output channel]."""
    taps: Dims = op.dims.kernel_spatial if isinstance(op, Convolution) else ()
    inputs = tuple(dim for dim in range(array.ndim) if dim not in taps + weights.dims)
    parts = (inputs, taps, weights.dims)
    shape = [math.prod(array.shape[dim] for dim in dims) for dims in parts]
    return array.transpose(inputs + taps + weights.dims).reshape(shape)


def _is_small_for_offsets(error: Array, scaled: Array, rounding: float) -> bool:
    """For an offset in any one input channel, and for the same offset in all of them."""

    def response(kernel: Array) -> Array:
        """To each such input of ones, as a norm over the output channels."""
        by_input = kernel.sum(axis=1, dtype=F64)
        return np.append(np.linalg.norm(by_input, axis=1), np.linalg.norm(by_input.sum(axis=0)))

    # The error is judged against the whole result, with the part that comes from the inputs'
    # variation. Otherwise an input channel whose weights are all near zero would count as a large
    # relative error.
    from_scatter = math.sqrt(np.square(scaled, dtype=F64).sum())
    result = np.hypot(_MAX_OFFSET * response(scaled), from_scatter)
    return bool((_MAX_OFFSET * response(error) <= _MAX_ROUNDINGS * rounding * result).all())
