"""Runs f32 attention on the f16 kernel, as accurately as a GPU's TF32 products do.

TF32 has f16's mantissa, so only two things are missing, and both are done in f32 for each
sequence and key head:

- Range. q, k and v are scaled to magnitudes that suit f16.
- Centring. The backward kernel starts from the rounded output, so a part that all keys or all
  values share would cost digits. Taking it off k changes no softmax; v's is added to the output.
"""

import dataclasses
import math

from stablehlo_passes.analysis.axes import Labelled
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.backends.cudnn.attention.magnitudes import NEGLIGIBLE, largest, row_magnitudes
from stablehlo_passes.composites.attention.description import Attention
from stablehlo_passes.ir.types import F16, F32

_KERNEL_SCALE = 0.25
"""A constant of the call, so the scales of q and k must make up the rest between them."""
_SMALLEST_PEAK = 2.0**-9
"""For q and k. Scores that would need less are too small to matter, even when raised to this."""
_LARGEST_PEAK = 2.0**9
"""It allows for scores of 65,536. With more, the smaller rows of q and k would lose digits."""
_VALUE_PEAK = 2.0**5
_GRADIENT_PEAK = 2.0**9
"""For the product of the peaks of v, of the cotangent and of k, to which d_q is proportional."""
_LARGEST_COUNTED_PEAK = 2.0**7
"""A larger one comes from a few rows or a saturated softmax, and so overstates the gradient."""
_STANDARD_ERRORS_OF_A_MEAN = 3.0


class Narrowed:
    """An attention in f16 that stands for one in f32, whose hidden keys must already be zero."""

    def __init__(self, b: LabelledBuilder, original: Attention, seen: Labelled | None) -> None:
        """`seen` marks the keys that some query sees."""
        self._b, self._roles, self._scale = b, original.roles, original.options.scale
        roles, per_head = original.roles, original.roles.batch + original.roles.key_heads
        q_rows = row_magnitudes(b, original.q, roles.depth)
        k_rows = row_magnitudes(b, original.k, roles.depth)
        v_rows = row_magnitudes(b, original.v, roles.value_depth)

        k_peak, ratio = largest(b, k_rows, per_head), abs(self._scale) / _KERNEL_SCALE
        q_limit = b.divide(b.scalar(_LARGEST_PEAK**2 / ratio, F32), k_peak)
        self.outliers = b.compare("GT", q_rows, q_limit)
        """The rows that don't fit. The kernel gets zeros for them."""
        self._q = b.select(self.outliers, 0, original.q)
        q_peak = largest(b, b.select(self.outliers, 0, q_rows), per_head)

        # q is multiplied and k divided by one factor, until both have the same largest element. The
        # scores stay what they were.
        peak = b.multiply(b.elementwise("sqrt", q_peak), b.elementwise("sqrt", k_peak))
        self._peak = self._clamped(
            b.multiply(peak, math.sqrt(ratio)), _SMALLEST_PEAK, _LARGEST_PEAK
        )
        self._q_unit, self._k_unit = b.divide(q_peak, self._peak), b.divide(k_peak, self._peak)
        self.v_unit = b.divide(largest(b, v_rows, per_head), _VALUE_PEAK)

        self._v_centre = self._centre(original.v, v_rows)
        # A cap depends on the scores themselves, and not only on their differences.
        self.k_centre = None if original.options.cap else self._centre(original.k, k_rows)
        k = b.subtract(original.k, self.k_centre) if self.k_centre else original.k
        scale = math.copysign(_KERNEL_SCALE, self._scale)
        self.attention = dataclasses.replace(
            original,
            options=dataclasses.replace(original.options, scale=scale),
            q=b.convert(b.divide(self._q, self._q_unit), F16),
            k=b.convert(b.divide(b.select(seen, k, 0) if seen else k, self._k_unit), F16),
            v=self.narrow_values(original.v),
        )

    def narrow_values(self, x: Labelled) -> Labelled:
        """For v, and for the output."""
        b = self._b
        return b.convert(b.divide(b.subtract(x, self._v_centre), self.v_unit), F16)

    def wide_output(self, out: Labelled) -> Labelled:
        """For weights that sum to one."""
        b = self._b
        return b.add(b.multiply(b.convert(out, F32), self.v_unit), self._v_centre)

    def lse_offset(self) -> Labelled:
        """What centring k takes off each row's scores."""
        b = self._b
        if self.k_centre is None:
            return b.scalar(0, F32)
        products = b.multiply(self._q, self.k_centre)
        return b.multiply(b.reduce("add", products, self._roles.depth), self._scale)

    def cotangent_peak(self) -> Labelled:
        """The magnitude to bring the cotangent to."""
        peak = self._b.scalar(_GRADIENT_PEAK / _VALUE_PEAK, F32)
        return self._b.divide(peak, self._clamped(self._peak, 1, _LARGEST_COUNTED_PEAK))

    def gradient_units(self) -> list[Labelled]:
        """The factors that the kernel's d_q, d_k, d_v and d_bias lack, beside the cotangent's."""
        b, ratio = self._b, abs(self._scale) / _KERNEL_SCALE
        d_q, d_k = (b.multiply(unit, ratio) for unit in (self._k_unit, self._q_unit))
        return [*(b.multiply(x, self.v_unit) for x in (d_q, d_k)), b.scalar(1, F32), self.v_unit]

    def _clamped(self, x: Labelled, low: float, high: float) -> Labelled:
        return self._b.elementwise("minimum", self._b.elementwise("maximum", x, low), high)

    def _centre(self, x: Labelled, magnitudes: Labelled) -> Labelled:
        """A mean in which each row counts by the inverse of its magnitude.

        So a few huge rows, which a causal mask may hide from most queries, don't move it far. It
        is zero where chance explains the mean: taking that off would only cost the small elements
        their digits, as with xPos, whose keys grow along the sequence.
        """
        b, keys = self._b, self._roles.keys
        counts = b.compare("GT", magnitudes, NEGLIGIBLE)
        weights = b.select(counts, b.divide(b.scalar(1, F32), magnitudes), 0)
        terms = b.select(counts, b.multiply(x, weights), 0)
        total, squares = (b.reduce("add", each, keys) for each in (terms, b.multiply(terms, terms)))
        weight = b.elementwise("maximum", b.reduce("add", weights, keys), NEGLIGIBLE)

        # total² / squares is the squared mean over its standard error, and at most the number of
        # rows. So with few rows the bar is lower.
        rows = b.reduce("add", b.convert(counts, F32), keys)
        bar = b.elementwise("minimum", b.multiply(rows, 0.5), _STANDARD_ERRORS_OF_A_MEAN**2)
        is_shared = b.compare("GT", b.multiply(total, total), b.multiply(squares, bar))
        return b.select(is_shared, b.divide(total, weight), 0)
