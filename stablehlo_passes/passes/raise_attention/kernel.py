"""Emits the composites, with the arithmetic that keeps rows that see no key away from them.

The bias is the original's masks and biases applied to zero scores, less each row's maximum. So a
hidden row looks to the kernel like any other, and has the original's weights if its scores had no
effect in the original either. That is so where a select replaced them, or a huge added fill rounded
them away, and there the query is zeroed. A select also stops the gradient; an added fill does not.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stablehlo_passes.analysis.axes import Labelled, Layout, flatten, without
from stablehlo_passes.ir import Value, attention
from stablehlo_passes.ir.attention import Inputs, Options, Residuals
from stablehlo_passes.ir.types import F16, F32
from stablehlo_passes.passes.raise_attention.labelled_builder import LabelledBuilder
from stablehlo_passes.passes.raise_attention.logits import HIDING, Bias, Mask, Round, Scale, Step
from stablehlo_passes.passes.raise_attention.masking import Masking
from stablehlo_passes.passes.raise_attention.rescaling import rescaled
from stablehlo_passes.passes.raise_attention.roles import Roles


@dataclass(frozen=True)
class Plan:
    q: Labelled
    k: Labelled
    v: Labelled
    roles: Roles
    options: Options
    masking: Masking
    steps: Sequence[Step]
    """Those that make the bias; none if there is no bias."""
    bias_layout: Layout
    zeroes_masked_rows: bool

    @property
    def inputs(self) -> list[Labelled]:
        tensors = [step.tensor for step in self.steps if isinstance(step, Mask | Bias)]
        return list(dict.fromkeys([self.q, self.k, self.v, *tensors]))


def kept_by(b: LabelledBuilder, masks: Iterable[tuple[Labelled, bool]]) -> Labelled:
    """True where each tensor has the value that is given with it."""
    each = (tensor if keeps else b.elementwise("not", tensor) for tensor, keeps in masks)
    return functools.reduce(functools.partial(b.elementwise, "and"), each)


class Kernel:
    def __init__(self, b: LabelledBuilder, plan: Plan, local: Mapping[Labelled, Labelled]) -> None:
        self._b, self._plan, self._roles = b, plan, plan.roles
        self._q, self._k, self._v = local[plan.q], local[plan.k], local[plan.v]
        self._bias: Labelled | None = None
        self._kept: Labelled | None = None
        self._scoreless: Labelled | None = None
        """The rows in which the original's scores have no effect."""
        self._blank: Labelled | None = None
        """The rows whose result is zero or NaN."""
        if plan.steps:
            self._prepare_bias(local)

    def forward(self, training: bool) -> Sequence[Labelled]:
        """Gives the result, and for training also the kernel's own `out` and `lse`."""
        inputs = self._inputs(self._scoring_q(), self._k, self._bias)
        results = attention.forward(self._b.plain, inputs, self._plan.options, with_lse=training)
        raw = list(map(Labelled, results, (self._roles.out, self._roles.lse)))
        out = raw[0]
        if self._blank:
            out = self._b.select(self._blank, 0 if self._plan.zeroes_masked_rows else math.nan, out)
        return [out, *raw] if training else [out]

    def backward(
        self, out: Labelled, lse: Labelled, d_out: Labelled, with_d_bias: bool
    ) -> Sequence[Labelled]:
        """Gives the gradients of q, k and v, and that of the bias if asked."""
        b, dtype = self._b, out.value.dtype
        if self._blank:
            d_out = b.select(self._blank, 0, d_out)
        gradients_of = functools.partial(self._backward, out, lse, with_d_bias=with_d_bias)
        if dtype != F16 or (d_out.value.dtype == F16 and not with_d_bias):
            return gradients_of(b.convert(d_out, dtype))
        # The kernel's cotangent and d_bias are f16, and the original's may have f32's range.
        layouts = [self._roles.q, self._roles.k, *[self._plan.bias_layout] * with_d_bias]
        separate = set(self._roles.batch + self._roles.heads).intersection(*map(flatten, layouts))
        return rescaled(b, gradients_of, d_out, without(d_out.axes, separate))

    def _backward(
        self, out: Labelled, lse: Labelled, d_out: Labelled, with_d_bias: bool
    ) -> Sequence[Labelled]:
        b, roles = self._b, self._roles
        layouts = (roles.out, roles.lse, roles.out)
        residuals = Residuals(*map(b.arrange, (out, lse, d_out), layouts))
        d_q, d_k, d_v, *d_bias = self._gradients(
            self._scoring_q(), self._k, self._bias, residuals, with_d_bias
        )
        if self._plan.masking.has_lone_keys:
            # The original's are exactly zero, and the kernel's are rounding noise.
            d_q, d_k, *d_bias = (b.elementwise("multiply", g, 0) for g in (d_q, d_k, *d_bias))
        if self._kept and self._scoreless:
            d_q = b.select(self._scoreless, 0, d_q)
        if self._plan.masking.absorbing is not None:
            d_q, d_k = self._add_absorbed_rows(d_q, d_k, residuals)
        if self._blank and not self._plan.zeroes_masked_rows:
            spoiled = b.reduce("or", self._blank, without(self._blank.axes, d_v.axes))
            d_v = b.select(spoiled, math.nan, d_v)
        return [d_q, d_k, d_v, *d_bias]

    def _prepare_bias(self, local: Mapping[Labelled, Labelled]) -> None:
        b, plan, masking = self._b, self._plan, self._plan.masking
        logits = b.convert(_logits_of_zero_scores(b, plan.steps, local), F32)
        peak = b.reduce("maximum", logits, self._roles.keys)
        self._bias = b.elementwise("subtract", logits, peak)
        if masking.may_mask_rows:
            masks = [(local[s.tensor], s.keeps) for s in plan.steps if isinstance(s, Mask)]
            self._kept = kept_by(b, masks)
            self._scoreless = b.elementwise("not", b.reduce("or", self._kept, self._roles.keys))
            if plan.zeroes_masked_rows:
                self._blank = self._scoreless
            elif masking.has_infinite_fill:
                infinite = b.compare("EQ", peak, -math.inf)
                self._blank = b.elementwise("and", self._scoreless, infinite)
            if self._blank:
                self._bias = b.select(self._blank, 0, self._bias)
        if masking.absorbing is not None:
            self._scoreless = b.compare("LE", peak, masking.absorbing)

    def _scoring_q(self) -> Labelled:
        return self._b.select(self._scoreless, 0, self._q) if self._scoreless else self._q

    def _inputs(self, q: Labelled, k: Labelled, bias: Labelled | None) -> Inputs:
        b, roles = self._b, self._roles
        return Inputs(
            b.arrange(q, roles.q),
            b.arrange(k, roles.k),
            b.arrange(self._v, roles.v),
            b.arrange(bias, self._plan.bias_layout) if bias else None,
        )

    def _gradients(
        self,
        q: Labelled,
        k: Labelled,
        bias: Labelled | None,
        residuals: Residuals,
        with_d_bias: bool = False,
    ) -> list[Labelled]:
        inputs, roles = self._inputs(q, k, bias), self._roles
        values = attention.backward(
            self._b.plain, inputs, residuals, self._plan.options, with_d_bias
        )
        return list(map(Labelled, values, (roles.q, roles.k, roles.v, self._plan.bias_layout)))

    def _add_absorbed_rows(
        self, d_q: Labelled, d_k: Labelled, residuals: Residuals
    ) -> tuple[Labelled, Labelled]:
        """Add the gradient that passes an added fill. It costs a kernel only if there is any.

        Zero scores with real queries need zero keys, so the gradient of k takes a call of its own.
        """
        b, roles = self._b, self._roles
        assert self._bias and self._scoreless
        passing = b.elementwise("and", self._scoreless, b.compare("GT", self._bias, HIDING))
        if self._kept:
            passing = b.elementwise("and", passing, self._kept)
        bias, zero = self._bias, b.scalar(0, d_q.value.dtype)
        layouts = (roles.q, roles.k)
        given = list(map(b.arrange, (d_q, d_k), layouts))

        def corrected() -> Sequence[Value]:
            only = b.select(passing, bias, -math.inf)
            totals = [
                d_q,
                b.elementwise("add", d_k, self._gradients(self._q, zero, only, residuals)[1]),
            ]
            if self._kept:
                totals[0] = b.elementwise(
                    "add", d_q, self._gradients(zero, self._k, only, residuals)[0]
                )
            return list(map(b.arrange, totals, layouts))

        needed = b.arrange(b.reduce("or", passing, flatten(passing.layout)), ())
        new_q, new_k = b.plain.if_else(needed, [x.type for x in given], corrected, lambda: given)
        return Labelled(new_q, roles.q), Labelled(new_k, roles.k)


def _logits_of_zero_scores(
    b: LabelledBuilder, steps: Sequence[Step], local: Mapping[Labelled, Labelled]
) -> Labelled:
    """In the original's types, since it is their rounding that lets a fill absorb a bias."""
    logits = b.scalar(0, F32)
    for step in steps:
        match step:
            case Round(dtype):
                logits = b.convert(logits, dtype)
            case Scale(factor):
                logits = b.elementwise("multiply", logits, factor)
            case Bias(tensor, sign):
                logits = b.elementwise("add" if sign > 0 else "subtract", logits, local[tensor])
            case Mask(tensor, True, fill):
                logits = b.select(local[tensor], logits, fill)
            case Mask(tensor, False, fill):
                logits = b.select(local[tensor], fill, logits)
    return logits
