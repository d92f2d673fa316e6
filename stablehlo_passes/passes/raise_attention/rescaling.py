"""Gives gradients f32's range around a kernel that takes and gives f16.

They are linear in the cotangent, so that can be brought to a size that suits f16.
"""

import functools
import math
from collections.abc import Callable, Sequence

from stablehlo_passes.analysis.axes import Axes, Labelled
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.types import F16, F32
from stablehlo_passes.passes.raise_attention.labelled_builder import LabelledBuilder

_PEAK = 4.0
"""Leaves room above for sums over queries, and below for small probabilities."""
_RETREAT = 4096.0
"""How many times smaller the cotangent is in the second try."""


def rescaled(
    b: LabelledBuilder,
    gradients_of: Callable[[Labelled], Sequence[Labelled]],
    cotangent: Labelled,
    coupled: Axes,
) -> list[Labelled]:
    """The elements along the `coupled` axes meet in a gradient, and so must share a scale."""
    cotangent = b.convert(cotangent, F32)
    peak = b.reduce("maximum", b.elementwise("abs", cotangent), coupled)
    unit = b.elementwise("divide", peak, _PEAK)
    unit = b.select(b.elementwise("and", b.compare("GT", unit, 0), _is_finite(b, unit)), unit, 1)

    def in_units_of(unit: Labelled) -> list[Labelled]:
        scaled = b.convert(b.elementwise("divide", cotangent, unit), F16)
        return [
            b.convert(b.elementwise("multiply", b.convert(g, F32), unit), g.value.dtype)
            for g in gradients_of(scaled)
        ]

    # No scale is both safe for every long sum and precise for the usual ones, so an overflow is
    # mended afterwards.
    first = in_units_of(unit)
    given = [g.value for g in first]

    def mended() -> list[Value]:
        second = in_units_of(b.elementwise("multiply", unit, _RETREAT))
        return [
            b.arrange(b.select(_is_finite(b, g), g, again), g.layout)
            for g, again in zip(first, second, strict=True)
        ]

    each = (b.reduce("and", _is_finite(b, g), g.axes) for g in first)
    all_finite = b.arrange(functools.reduce(functools.partial(b.elementwise, "and"), each), ())
    values = b.plain.if_else(all_finite, [x.type for x in given], lambda: given, mended)
    return [Labelled(value, g.layout) for value, g in zip(values, first, strict=True)]


def _is_finite(b: LabelledBuilder, x: Labelled) -> Labelled:
    return b.compare("LT", b.elementwise("abs", x), math.inf)
