"""Ops that work on each element by itself."""

from stablehlo_passes.ir.graph import Op
from stablehlo_passes.ir.ops.names import from_attribute, in_stablehlo

_ELEMENTWISE = in_stablehlo("""
    abs add and atan2 cbrt ceil clamp complex cosine count_leading_zeros divide exponential
    exponential_minus_one exp2 floor fma imag is_finite log log2 log_plus_one logistic maximum
    minimum multiply negate not or popcnt power real reduce_precision remainder round_nearest_afz
    round_nearest_even rsqrt select shift_left shift_right_arithmetic shift_right_logical sign sine
    sqrt subtract tan tanh xor
""")


_CHLO_ELEMENTWISE = "acos acosh asin asinh atan atanh cosh erf erf_inv erfc sinh square tan"


class Elementwise(Op, names=(*_ELEMENTWISE, *(f"chlo.{n}" for n in _CHLO_ELEMENTWISE.split()))):
    """Operands have the result's shape, but `select`'s first and `clamp`'s bounds may be scalar."""


class Convert(Elementwise, names=in_stablehlo("convert")):
    pass


class Compare(Elementwise, names=in_stablehlo("compare")):
    direction = from_attribute("comparison_direction", str)
