"""Builds all that the composite can say from cuDNN's kernel, which knows only a bias and a band.

From the outside in: empty rows and the sink are dealt with here, the keys' mean in `centring`, f32
in `narrowing`, the range of f16 gradients in `rescaling`, dropout in `parts`, and the shapes in
`kernel`. No step mends what it can't do: it reports a doubt, and the caller's guard takes over.
"""

import dataclasses
import math
from collections.abc import Iterator

from stablehlo_passes.analysis.axes import Labelled, common, size_of, union
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.backends.cudnn.attention import calls, support
from stablehlo_passes.backends.cudnn.attention.centring import centre_of_keys
from stablehlo_passes.backends.cudnn.attention.narrowing import Narrowed
from stablehlo_passes.backends.cudnn.attention.parts import Parts, merged
from stablehlo_passes.backends.cudnn.attention.rescaling import rescaled_gradients
from stablehlo_passes.composites.attention import doubts
from stablehlo_passes.composites.attention.description import (
    HIDING,
    Attention,
    EmptyRows,
    Form,
    Gradients,
    Outputs,
    Residuals,
)
from stablehlo_passes.composites.attention.formula import Formula, in_band
from stablehlo_passes.composites.attention.roles import smallest
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir.types import BF16, F16, F32

_LARGEST_HIDDEN_SCORE_IN_F16 = -0.49 * calls.HIDDEN[F16]
"""Two scores of this size and opposite signs still differ by less than the bias that hides one."""
_LEAST_SHARE_OF_KEYS_IN_F16 = 2.0**-8


class Emitter:
    """The calls for one attention, and the arithmetic around them."""

    def __init__(
        self, b: LabelledBuilder, a: Attention, form: Form, target: Target, serials: Iterator[int]
    ) -> None:
        self.doubts: list[Labelled] = []
        """Each is true if the results won't do. `forward` and `backward` add theirs."""
        self._has_bias = bias_shape(a, form, target) is not None
        self._hides_by_bias = bool(a.bias or a.keep) or not support.takes_window(
            form.sizes, a.options, self._has_bias, target
        )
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
        self._parts = Parts(b, *self._in_half_precision(a), form, target, serials)

    def _in_half_precision(self, a: Attention) -> tuple[Attention, Labelled]:
        """With what stands for a value of zero there."""
        b, is_training = self._b, self._form.is_training
        seen = _seen_keys(b, a) if is_training or a.dtype != BF16 else None

        def zeroed(x: Labelled) -> Labelled:
            """Padding may hold anything. In f16's small range, it would cause needless doubts."""
            return b.select(seen, x, 0) if seen and a.dtype != BF16 else x

        a = dataclasses.replace(a, k=zeroed(a.k), v=zeroed(a.v) if a.dtype == F32 else a.v)
        if self._has_bias and a.dtype != BF16:
            self.doubts.append(doubts.scores_may_reach(b, a, _LARGEST_HIDDEN_SCORE_IN_F16))
        self._narrowed = narrowed = Narrowed(b, a, seen, is_training) if a.dtype == F32 else None
        # A cap depends on the scores themselves, and not only on their differences.
        self._centre = centre_of_keys(b, a, seen) if is_training and not a.options.cap else None
        if self._centre:
            k = b.subtract(b.convert(a.k, F32), self._centre.keys)
            a = dataclasses.replace(a, k=zeroed(b.convert(k, a.dtype)))
        zero = b.scalar(0, a.dtype)
        if narrowed is None:
            return a, zero
        self.doubts.append(narrowed.doubt)
        return narrowed.narrow(a), narrowed.narrow_values(zero)

    def forward(self) -> Outputs:
        """`lse` is a placeholder if nothing needs it."""
        b, a, narrowed, centre = self._b, self._original, self._narrowed, self._centre
        with_lse = self._form.is_training or self._has_bias or bool(a.sink)
        kept_out, kept_lse, lse = self._parts.forward(with_lse)
        if a.sink:
            lse = merged(b, lse, b.subtract(a.sink, centre.scores) if centre else a.sink)
        share = b.exp(b.subtract(kept_lse, lse)) if a.keep or a.sink else None
        lse = b.add(lse, centre.scores) if centre else lse
        lse = b.select(self._empty_sequences, 0, lse) if self._empty_sequences else lse

        def build_out() -> Labelled:
            out = narrowed.wide_output(kept_out) if narrowed else kept_out
            return b.convert(b.multiply(b.convert(out, F32), share), a.dtype) if share else out

        outputs = self._formula.with_empty_rows(build_out, lse)
        if self._hides_by_bias:
            self.doubts.append(doubts.hidden_key_got_through(b, outputs.lse))
        return outputs

    def backward(self, residuals: Residuals) -> Gradients:
        b, a = self._b, self._original
        d_q, d_k, d_v, d_bias, _ = self._kernel_gradients(residuals)
        if self._hides_by_bias:
            self.doubts.append(doubts.hidden_key_got_through(b, residuals.lse))
        d_sink = self._formula.sink_gradient(residuals)
        if d_sink and self._centre:
            # The keys' mean was subtracted from k. That leaves d_q alone only if each row's logit
            # gradients sum to zero, and with a sink they sum to minus the sink's.
            missing = b.multiply(b.multiply(d_sink, a.options.scale), self._centre.keys)
            d_q = b.subtract(b.convert(d_q, F32), missing)
        if empty := self._empty_sequences:
            d_k, d_bias = b.select(empty, 0, d_k), d_bias and b.select(empty, 0, d_bias)
        d_v = self._formula.with_gradient_of_empty_rows(d_v, residuals.d_out)
        return Gradients(d_q, d_k, d_v, d_bias, d_sink)

    def _kernel_gradients(self, residuals: Residuals) -> Gradients:
        """Those of all but the empty rows."""
        b, a, narrowed, parts = self._b, self._original, self._narrowed, self._parts
        out, lse, d_out = residuals
        is_rescaled = parts.attention.dtype == F16
        if self._zeroes_empty_rows or is_rescaled or a.options.empty_rows is EmptyRows.NAN:
            out, _, d_out = self._formula.without_empty_rows(residuals)
        if self._empty_sequences:
            lse = b.select(self._empty_sequences, math.log(b.size(a.roles.keys)), lse)
        lse = b.subtract(lse, self._centre.scores) if self._centre else lse
        lse = b.select(a.empty, calls.WEIGHTLESS_LSE, lse) if a.empty else lse
        own = Residuals(narrowed.narrow_values(out) if narrowed else out, lse, d_out)
        if narrowed and a.sink:
            self.doubts.append(_sink_takes_all(b, a, residuals.lse))
        if is_rescaled:
            gradients, doubt = rescaled_gradients(parts, narrowed, own)
            self.doubts.append(doubt)
            return gradients
        gradients = parts.summed(parts.backward(own))
        if self._hides_by_bias:
            self.doubts.append(doubts.gradient_got_through(b, a, gradients.q))
        return gradients


def bias_shape(a: Attention, form: Form, target: Target) -> tuple[int, ...] | None:
    """That of the calls' bias before any padding, if they will have one. Nothing is built."""
    roles = a.roles
    parts = [x.axes for x in (a.bias, a.keep, a.bias and _empty_sequences(a)) if x]
    holds_window = not support.takes_window(form.sizes, a.options, bool(parts), target)
    needs_rows = form.has_bias_gradient or not support.takes_one_row_of_bias(form, target)
    if holds_window or (parts and needs_rows):
        parts.append(roles.queries)
    return tuple(map(size_of, smallest(roles.scores, union(roles.keys, *parts)))) if parts else None


def _sink_takes_all(b: LabelledBuilder, a: Attention, lse: Labelled) -> Labelled:
    """Whether in all rows of a head. The backward call's weights are then too small for f16."""
    assert a.sink is not None
    is_taken = b.compare("LT", b.subtract(lse, a.sink), _LEAST_SHARE_OF_KEYS_IN_F16)
    if a.empty:  # A wholly empty sequence loses nothing.
        has_keys = b.reduce("or", b.negation(a.empty), a.roles.queries)
        is_taken = b.both(b.either(is_taken, a.empty), has_keys)
    return b.anywhere(b.reduce("and", is_taken, a.roles.queries))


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
