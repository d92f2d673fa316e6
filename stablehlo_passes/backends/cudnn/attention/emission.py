"""Builds all that the composite can say from cuDNN's kernel, which knows only a bias and a band.

From the outside in: empty rows and the sink are dealt with here, f32 in `narrowing`, the range of
f16 gradients in `rescaling`, dropout in `parts`, and the shapes in `kernel`.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from stablehlo_passes.analysis.axes import Labelled, common, size_of, union
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.backends.cudnn.attention import calls, outliers, support
from stablehlo_passes.backends.cudnn.attention.narrowing import Narrowed
from stablehlo_passes.backends.cudnn.attention.parts import Parts, merged
from stablehlo_passes.backends.cudnn.attention.rescaling import Rescaling
from stablehlo_passes.composites.attention.description import (
    HIDING,
    Attention,
    EmptyRows,
    Form,
    Gradients,
    Residuals,
)
from stablehlo_passes.composites.attention.formula import Formula, in_band
from stablehlo_passes.composites.attention.roles import smallest
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir.types import F16, F32


class Emitter:
    """The calls for one attention, and the arithmetic around them."""

    def __init__(
        self, b: LabelledBuilder, a: Attention, form: Form, target: Target, serials: Iterator[int]
    ) -> None:
        self._empty_sequences = empty = _empty_sequences(a)
        if empty:  # With zeros for the keys and the bias, the kernel gives their mean by itself.
            bias = a.bias and b.select(empty, 0, a.bias)
            a = dataclasses.replace(a, k=b.select(empty, 0, a.k), bias=bias, empty=None)
        self._b, self._original, self._form = b, a, form
        self._formula = Formula(b, a)

        # The queries of empty rows are zeroed in two cases. A soft cap's backward call can't be
        # told to skip a row. And f32 is scaled into f16 by its largest element, which must not come
        # from a row that has no effect.
        self._zeroes_empty_rows = bool(a.options.cap) or a.dtype == F32
        if a.empty and self._zeroes_empty_rows:
            a = dataclasses.replace(a, q=b.select(a.empty, 0, a.q))
        # A hidden key may hold anything, and its score could outweigh the bias that hides it.
        seen = _seen_keys(b, a)
        if seen and (a.bias or a.dtype == F32):
            a = dataclasses.replace(a, k=b.select(seen, a.k, 0))
        self._narrowed, zero = None, b.scalar(0, a.dtype)
        if a.dtype == F32:
            a = dataclasses.replace(a, v=b.select(seen, a.v, 0)) if seen else a
            self._narrowed = Narrowed(b, a, seen)
            a, zero = self._narrowed.attention, self._narrowed.narrow_values(zero)
        self._parts = Parts(b, a, form, target, serials, zero)

    def forward(self) -> tuple[Labelled, Labelled]:
        """Gives `out` and `lse`. The second is a placeholder if nothing needs it."""
        b, a, narrowed = self._b, self._original, self._narrowed
        kept_out, kept_lse, lse = self._parts.forward()
        offset = narrowed.lse_offset() if narrowed else None
        if a.sink:
            lse = merged(b, lse, b.subtract(a.sink, offset) if offset else a.sink)
        share = b.exp(b.subtract(kept_lse, lse)) if a.keep or a.sink else None
        lse = b.add(lse, offset) if offset else lse
        lse = b.select(self._empty_sequences, 0, lse) if self._empty_sequences else lse

        def build_out() -> Labelled:
            out = narrowed.wide_output(kept_out) if narrowed else kept_out
            return b.convert(b.multiply(b.convert(out, F32), share), a.dtype) if share else out

        if narrowed is None:
            return self._formula.with_empty_rows(build_out, lse)
        results = [(a.roles.out, F32), (a.roles.rows, F32)][: 1 + self._form.is_training]

        def from_kernel() -> Sequence[Labelled]:
            return self._formula.with_empty_rows(build_out, lse)[: len(results)]

        def mended() -> list[Labelled]:
            return outliers.forward(b, a, narrowed.outliers, from_kernel())

        out, *saved = b.if_any(narrowed.outliers, results, mended, from_kernel)
        return out, saved[0] if saved else lse

    def backward(self, residuals: Residuals) -> Gradients:
        b, a, narrowed = self._b, self._original, self._narrowed
        d_q, d_k, d_v, d_bias, _ = self._kernel_gradients(residuals)
        d_sink = self._formula.sink_gradient(residuals)
        if d_sink and narrowed and narrowed.k_centre:
            # The keys' mean was subtracted from k. That leaves d_q alone only if each row's logit
            # gradients sum to zero, and with a sink they sum to minus the sink's.
            missing = b.multiply(b.multiply(d_sink, a.options.scale), narrowed.k_centre)
            d_q = b.subtract(d_q, b.select(narrowed.outliers, 0, missing))
        if empty := self._empty_sequences:
            d_k, d_bias = b.select(empty, 0, d_k), d_bias and b.select(empty, 0, d_bias)
        d_v = self._formula.with_gradient_of_empty_rows(d_v, residuals.d_out)
        return Gradients(d_q, d_k, d_v, d_bias, d_sink)

    def _kernel_gradients(self, residuals: Residuals) -> Gradients:
        """Those of all but the empty rows."""
        b, a, narrowed, parts = self._b, self._original, self._narrowed, self._parts
        out, lse, d_out = residuals
        needs_range = narrowed or d_out.value.dtype != F16 or self._form.has_bias_gradient
        is_rescaled = parts.attention.dtype == F16 and needs_range
        if self._zeroes_empty_rows or is_rescaled or a.options.empty_rows is EmptyRows.NAN:
            out, _, d_out = self._formula.without_empty_rows(residuals)
        if self._empty_sequences:
            lse = b.select(self._empty_sequences, math.log(b.size(a.roles.keys)), lse)
        if narrowed:
            out, lse = narrowed.narrow_values(out), b.subtract(lse, narrowed.lse_offset())
        if skipped := b.either(narrowed.outliers, a.empty) if narrowed else a.empty:
            lse = b.select(skipped, calls.WEIGHTLESS_LSE, lse)
        own = Residuals(out, lse, d_out)
        if is_rescaled:
            return Rescaling(parts, a, narrowed, own).gradients()
        return parts.summed(parts.backward(own))


def bias_shape(a: Attention, form: Form, target: Target) -> tuple[int, ...] | None:
    """That of the calls' bias before any padding, if they will have one. Nothing is built."""
    roles = a.roles
    parts = [x.axes for x in (a.bias, a.keep, a.bias and _empty_sequences(a)) if x]
    holds_window = not support.takes_window(form.sizes, a.options, bool(parts), target)
    needs_rows = form.has_bias_gradient or not support.takes_one_row_of_bias(form, target)
    if holds_window or (parts and needs_rows):
        parts.append(roles.queries)
    return tuple(map(size_of, smallest(roles.scores, union(roles.keys, *parts)))) if parts else None


def _seen_keys(b: LabelledBuilder, a: Attention) -> Labelled | None:
    """Those that some query sees. None if that is known to be all."""
    roles = a.roles
    if a.bias is None and not (a.options.causal and b.size(roles.keys) > b.size(roles.queries)):
        return None
    visible = b.both(
        a.bias and b.negation(b.compare("LE", a.bias, HIDING)),
        in_band(b, roles, a.options),
        a.empty and b.negation(a.empty),
    )
    return b.reduce("or", visible, roles.group + roles.queries)


def _empty_sequences(a: Attention) -> Labelled | None:
    """The empty rows, if they are whole sequences that weigh all keys alike, as in an encoder."""
    has_band = a.options.causal or a.options.window
    if a.empty is None or has_band or a.sink or a.options.empty_rows is not EmptyRows.MEAN:
        return None
    return None if common(a.empty.axes, a.roles.group + a.roles.queries) else a.empty
