"""Gives gradients f32's range around a kernel that takes and gives f16.

They are linear in the cotangent, so that is measured in a unit that suits f16.
"""

from collections.abc import Sequence

from stablehlo_passes.analysis.axes import Labelled, common, without
from stablehlo_passes.backends.cudnn.attention import outliers
from stablehlo_passes.backends.cudnn.attention.magnitudes import largest, row_magnitudes
from stablehlo_passes.backends.cudnn.attention.narrowing import Narrowed
from stablehlo_passes.backends.cudnn.attention.parts import Parts
from stablehlo_passes.composites.attention.description import Attention, Gradients, Residuals
from stablehlo_passes.ir.types import F16, F32

_F16_COTANGENT_PEAK = 4.0
"""Leaves room above for sums over queries, and below for small probabilities."""
_RETREAT_PER_ROW = 1 / 8
"""A sum over queries is what overflows, so the second try shrinks the cotangent by their number."""
_LEAST_RETREAT = 256


class Rescaling:
    """The backward calls of `original`, which is in f16, or in f32 and then `narrowed`."""

    def __init__(
        self, parts: Parts, original: Attention, narrowed: Narrowed | None, residuals: Residuals
    ) -> None:
        b, roles = parts.b, original.roles
        self._b, self._parts, self._original, self._narrowed = b, parts, original, narrowed
        self._residuals, self._with_d_bias = residuals, parts.form.has_bias_gradient
        d_out = b.convert(residuals.d_out, F32)
        self._d_out = b.select(narrowed.outliers, 0, d_out) if narrowed else d_out
        self._apart = roles.batch + roles.key_heads
        """The axes along which the unit of the logits' gradient may vary."""
        if self._with_d_bias and original.bias:
            self._apart = common(self._apart, original.bias.axes)

    def gradients(self) -> Gradients:
        """No unit is both safe for every long sum and precise for the usual ones.

        So a head whose gradients overflow gets a second try, with a larger one.
        """
        b, roles, narrowed = self._b, self._original.roles, self._narrowed
        unit = self._unit()
        first = self._in_units_of(unit)
        each = (b.reduce("and", b.is_finite(g), without(g.axes, self._apart)) for g in first)
        overflowed = b.negation(b.both(*each))

        def mended() -> list[Labelled]:
            retreat = max(b.size(roles.group + roles.queries) * _RETREAT_PER_ROW, _LEAST_RETREAT)
            larger = b.select(overflowed, b.multiply(unit, retreat), unit)
            second = self._unscaled(self._in_units_of(larger), larger)
            if narrowed is None:
                return second
            d_out = self._residuals.d_out
            return outliers.backward(b, self._original, narrowed.outliers, d_out, second)

        dtypes = [self._original.dtype] * 3 + [F32] * self._with_d_bias
        results = [(g.layout, dtype) for g, dtype in zip(first, dtypes, strict=False)]
        is_wrong = b.either(overflowed, narrowed.outliers if narrowed else None)
        return Gradients(*b.if_any(is_wrong, results, mended, lambda: self._unscaled(first, unit)))

    def _unit(self) -> Labelled:
        b, narrowed = self._b, self._narrowed
        rows = row_magnitudes(b, self._d_out, self._original.roles.value_depth)
        rows = b.divide(rows, narrowed.cotangent_peak() if narrowed else _F16_COTANGENT_PEAK)
        # Each head's v is scaled by its own factor. Heads that share a bias add their gradients of
        # it up, so the cotangents' scales must make up for the difference.
        if narrowed and self._with_d_bias:
            shared = largest(b, b.multiply(rows, narrowed.v_unit), self._apart)
            return b.divide(shared, narrowed.v_unit)
        return largest(b, rows, self._apart)

    def _in_units_of(self, unit: Labelled) -> list[Labelled]:
        scaled = self._b.convert(self._b.divide(self._d_out, unit), F16)
        return self._parts.backward(self._residuals._replace(d_out=scaled))

    def _unscaled(self, parts: Sequence[Labelled], unit: Labelled) -> list[Labelled]:
        b, units = self._b, [unit] * 4
        if self._narrowed:
            units = [b.multiply(unit, each) for each in self._narrowed.gradient_units()]
        # The fourth unit is that of the bias's gradient. It is the same for all heads that share
        # the bias, so the maximum only drops their axes.
        units[3] = b.reduce("maximum", units[3], without(units[3].axes, self._apart))
        gradients = filter(None, self._parts.summed([b.convert(g, F32) for g in parts]))
        return list(map(b.multiply, gradients, units))
