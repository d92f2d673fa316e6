"""Attention in plain ops, which round as a fused kernel does: only the operands of products."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from stablehlo_passes.analysis.axes import Axes, Labelled, common, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.composites.attention.description import (
    Attention,
    EmptyRows,
    Gradients,
    Options,
    Outputs,
    Residuals,
)
from stablehlo_passes.composites.attention.roles import Roles
from stablehlo_passes.ir.types import F32


class Softmax(NamedTuple):
    """The weights are exponentials / total, where exponentials = exp(logits - peak)."""

    peak: Labelled
    exponentials: Labelled
    total: Labelled


class Formula:
    """Builds each step of one attention. All that it gives is f32."""

    def __init__(self, b: LabelledBuilder, attention: Attention, offset: int = 0) -> None:
        """For a block of a longer attention, `offset` is its first query less its first key."""
        self.b, self.attention, self.roles = b, attention, attention.roles
        self._offset = offset

    @cached_property
    def band(self) -> Labelled | None:
        return in_band(self.b, self.roles, self.attention.options, self._offset)

    @cached_property
    def scaled_product(self) -> Labelled:
        a = self.attention
        return self.b.multiply(self.product(a.q, a.k, self.roles.depth), a.options.scale)

    @cached_property
    def scores(self) -> Labelled:
        cap = self.attention.options.cap
        return self.b.multiply(self._tanh, cap) if cap else self.scaled_product

    @cached_property
    def logits(self) -> Labelled:
        b, a = self.b, self.attention
        logits = b.add(self.scores, b.convert(a.bias, F32)) if a.bias else self.scores
        if self.band:
            logits = b.select(self.band, logits, -math.inf)
        return b.select(a.empty, 0, logits) if a.empty else logits

    @cached_property
    def softmax(self) -> Softmax:
        b, a, keys = self.b, self.attention, self.roles.keys
        peak = b.reduce("maximum", self.logits, keys)
        peak = b.elementwise("maximum", peak, a.sink) if a.sink else peak
        exponentials = b.exp(b.subtract(self.logits, peak))
        total = b.reduce("add", exponentials, keys)
        total = b.add(total, b.exp(b.subtract(a.sink, peak))) if a.sink else total
        return Softmax(peak, exponentials, total)

    @cached_property
    def weights(self) -> Labelled:
        return self.b.divide(self.softmax.exponentials, self.softmax.total)

    @cached_property
    def lse(self) -> Labelled:
        return self.b.add(self.softmax.peak, self.b.elementwise("log", self.softmax.total))

    def forward(self) -> Outputs:
        _, exponentials, total = self.softmax
        sums = self.product(self.dropped(exponentials), self.attention.v, self.roles.keys)
        out = self.b.divide(sums, total)
        return self.with_empty_rows(lambda: out, self.lse)

    def gradients(self, d_out: Labelled) -> Gradients:
        """Unlike `backward`, it starts from the weights and not from the rounded output."""
        b, d_weights = self.b, self.weights_gradient(d_out)
        mean = b.reduce("add", b.multiply(self.weights, d_weights), self.roles.keys)
        gradients = self.gradients_from(self.weights, b.subtract(d_weights, mean), d_out)
        if (sink := self.attention.sink) is None:
            return gradients
        weight = b.divide(b.exp(b.subtract(sink, self.softmax.peak)), self.softmax.total)
        return gradients._replace(sink=b.elementwise("negate", b.multiply(weight, mean)))

    def backward(self, residuals: Residuals) -> Gradients:
        """In place of the bias's gradient it gives that of the logits, summed over no axis."""
        b = self.b
        out, lse, d_out = seen = self.without_empty_rows(residuals)
        excess = b.subtract(self.weights_gradient(d_out), self._row_products(out, d_out))
        gradients = self.gradients_from(b.exp(b.subtract(self.logits, lse)), excess, d_out)
        d_v = self.with_gradient_of_empty_rows(gradients.v, residuals.d_out)
        return gradients._replace(v=d_v, sink=self.sink_gradient(seen))

    def weights_gradient(self, d_out: Labelled) -> Labelled:
        return self.dropped(self.product(d_out, self.attention.v, self.roles.value_depth))

    def gradients_from(self, weights: Labelled, excess: Labelled, d_out: Labelled) -> Gradients:
        """`excess` is the gradient of the weights, less each row's weighted mean of that."""
        a, roles, d_logits = self.attention, self.roles, self.b.multiply(weights, excess)
        d_product, rows = self.product_gradient(d_logits), roles.group + roles.queries
        return Gradients(
            self.scaled_gradient(d_product, a.k, roles.keys),
            self.scaled_gradient(d_product, a.q, rows),
            self.product(self.dropped(weights), d_out, rows),
            d_logits,
        )

    def scaled_gradient(self, d_product: Labelled, x: Labelled, over: Axes) -> Labelled:
        return self.b.multiply(self.product(d_product, x, over), self.attention.options.scale)

    def product_gradient(self, d_logits: Labelled) -> Labelled:
        """That of `scaled_product`."""
        if not self.attention.options.cap:
            return d_logits
        b = self.b
        return b.subtract(d_logits, b.multiply(d_logits, b.multiply(self._tanh, self._tanh)))

    def sink_gradient(self, residuals: Residuals) -> Labelled | None:
        b, a = self.b, self.attention
        if a.sink is None:
            return None
        weight = b.exp(b.subtract(a.sink, residuals.lse))
        gradient = b.multiply(weight, self._row_products(residuals.out, residuals.d_out))
        gradient = b.elementwise("negate", gradient)
        return b.select(a.empty, 0, gradient) if a.empty else gradient

    # The rows that see no key. A back end needs these steps too: no kernel has them.

    def with_empty_rows(self, build_out: Callable[[], Labelled], lse: Labelled) -> Outputs:
        """Gives `out` and `lse`, with whatever they hold in the empty rows replaced."""
        b, a, empty = self.b, self.attention, self.attention.empty
        if empty is None:
            return Outputs(build_out(), lse)

        def filled() -> list[Labelled]:
            out = build_out()
            if a.options.empty_rows is EmptyRows.MEAN:
                means = b.convert(self._mean(a.v, self.roles.keys), out.value.dtype)
                return [b.select(empty, means, out)]
            return [b.select(empty, 0 if a.options.empty_rows is EmptyRows.ZERO else math.nan, out)]

        # Under dropout the mean differs from row to row, and so costs a product.
        if a.keep and a.options.empty_rows is EmptyRows.MEAN:
            [out] = b.if_any(empty, [(self.roles.out, a.dtype)], filled, lambda: [build_out()])
        else:
            [out] = filled()
        return Outputs(out, b.select(empty, 0, lse))

    def without_empty_rows(self, residuals: Residuals) -> Residuals:
        b, empty = self.b, self.attention.empty
        out, lse, d_out = residuals
        return (
            Residuals(b.select(empty, 0, out), lse, b.select(empty, 0, d_out))
            if empty
            else residuals
        )

    def with_gradient_of_empty_rows(self, d_v: Labelled, d_out: Labelled) -> Labelled:
        b, a, empty = self.b, self.attention, self.attention.empty
        rows = self.roles.group + self.roles.queries
        if empty is None or a.options.empty_rows is EmptyRows.ZERO:
            return d_v
        if a.options.empty_rows is EmptyRows.NAN:
            return b.select(b.reduce("or", empty, rows), math.nan, d_v)

        def added() -> list[Labelled]:
            share = self._mean(b.select(empty, d_out, 0), rows)
            return [b.convert(b.add(b.convert(d_v, F32), share), d_v.value.dtype)]

        if a.keep is None:
            return added()[0]
        return b.if_any(empty, [(d_v.layout, d_v.value.dtype)], added, lambda: [d_v])[0]

    def _mean(self, x: Labelled, over: Axes) -> Labelled:
        """The sum with an empty row's weights: one over the number of keys, unless dropped."""
        b, keep = self.b, self.attention.keep
        x = b.divide(b.convert(x, F32), b.size(self.roles.keys))
        if keep is None:
            return b.reduce("add", x, over)
        x = b.reduce("add", x, without(over, keep.axes))
        return b.contract(b.convert(keep, F32), x, common(over, keep.axes))

    @cached_property
    def _tanh(self) -> Labelled:
        b = self.b
        return b.elementwise("tanh", b.divide(self.scaled_product, self.attention.options.cap))

    def dropped(self, x: Labelled) -> Labelled:
        keep = self.attention.keep
        return self.b.select(keep, x, 0) if keep else x

    def _row_products(self, out: Labelled, d_out: Labelled) -> Labelled:
        b = self.b
        products = b.multiply(b.convert(out, F32), b.convert(d_out, F32))
        return b.reduce("add", products, self.roles.value_depth)

    def product(self, x: Labelled, y: Labelled, over: Axes) -> Labelled:
        return self.b.contract(self.operand(x), self.operand(y), over)

    def operand(self, x: Labelled) -> Labelled:
        # Widened by hand, as XLA:CPU lacks some products of half-precision operands.
        return self.b.convert(self.b.convert(x, self.attention.dtype), F32)


def in_band(b: LabelledBuilder, roles: Roles, options: Options, offset: int = 0) -> Labelled | None:
    """True where `causal` and `window` let a query see a key. None if there is neither."""
    if not options.causal and not options.window:
        return None
    distance = b.subtract(b.positions(roles.queries), b.positions(roles.keys))
    return b.both(
        b.compare("GE", distance, -offset) if options.causal else None,
        b.compare("LT", distance, options.window - offset) if options.window else None,
    )
