"""Random equivalent spellings are all fused, and one broken detail never changes a result."""

import random

import jax
import jax.numpy as jnp
import pytest

import stablehlo_passes as shp
from tests.passes.attention.support import PIPELINE, Fused, with_gradients
from tests.support import normal

pytestmark = pytest.mark.slow

FAULTS = [
    "maximum over another axis",
    "sum over another axis",
    "epsilon in the sum",
    "squared probabilities",
    "mild fill",
    "mask after the softmax",
    "negative scale after the mask",
    "stopped sum",
    "stopped keys",
    "transposed probabilities",
    "transposed mask",
    "scaled exponent",
]


class Spelling:
    """Axes: b batch, h key head, g group, t query, s key, d depth."""

    def __init__(self, seed, fault=None):
        self.seed, self.fault = seed, fault
        rng = random.Random(seed)
        self.sizes = {"b": rng.choice([1, 2]), "h": rng.choice([1, 3]), "g": rng.choice([1, 2])}
        self.sizes |= {"t": rng.choice([8, 11]), "s": rng.choice([8, 13]), "d": rng.choice([8, 12])}
        if fault:
            self.sizes["s"] = self.sizes["t"]
        self.orders = [self._shuffled(rng, axes) for axes in ("bhgtd", "bhsd", "bhsd")]
        dtype = rng.choice(["bfloat16", "float16"])
        self.arguments = [
            normal([self.sizes[axis] for axis in order], dtype, seed + i)
            for i, order in enumerate(self.orders)
        ]
        pairs = (self.sizes["b"], self.sizes["t"], self.sizes["s"])
        visible = normal(pairs, "float32", seed) > -0.5
        visible[0, 2] = False
        self.arguments += [normal((self.sizes["h"], *pairs[1:]), dtype, seed + 9), visible]

    def __call__(self, q, k, v, bias, visible):
        rng, fault, half = random.Random(self.seed), self.fault, q.dtype
        widen = rng.choice([lambda x: x, lambda x: x.astype(jnp.float32)])
        # Powers of two: XLA rounds any other scale differently in each fusion, and the gradient of
        # a maximum that then equals none of its operands is NaN.
        scale = rng.choice([lambda x: x * 0.25, lambda x: x / 2, lambda x: -x / 4])
        scaled = rng.choice(["q", "k", "scores"])
        q, k = (scale(widen(x)) if scaled == name else widen(x) for name, x in [("q", q), ("k", k)])
        k = jax.lax.stop_gradient(k) if fault == "stopped keys" else k
        order = self._shuffled(rng, "bhgts")
        accumulator = rng.choice([None, jnp.float32])
        x = self._einsum(rng, (q, self.orders[0]), (k, self.orders[1]), order, accumulator)
        x = scale(x) if scaled == "scores" else x

        has_bias, mask = rng.random() < 0.3, rng.choice([None, "causal", "given"])
        if has_bias:
            x = x + self._aligned(bias, "hts", order)
        x, order = self._rearranged(rng, x, order)
        if mask == "causal":
            visible = jnp.tri(*visible.shape[1:], dtype=bool)[None]
        visible = self._aligned(visible, "bst" if fault == "transposed mask" else "bts", order)
        if mask or fault in ("mild fill", "negative scale after the mask"):
            fill = -2.0 if fault == "mild fill" else jnp.finfo(x.dtype).min
            x = jnp.where(visible, x, fill) if rng.random() < 0.5 else jnp.where(~visible, fill, x)
        x = x * -0.5 if fault == "negative scale after the mask" else x

        x = x.astype(rng.choice([x.dtype, jnp.float32]))
        x = self._softmax(rng, x, order, may_be_hidden=has_bias or mask == "given")
        x = x * x if fault == "squared probabilities" else x
        x = jnp.where(~visible, x, 0) if fault == "mask after the softmax" else x
        x, order = self._rearranged(rng, x, order)
        if fault == "transposed probabilities":
            x = x.swapaxes(order.index("t"), order.index("s"))
        x, v = rng.choice([(x.astype(half), v), (x.astype(jnp.float32), v.astype(jnp.float32))])
        out = self._einsum(rng, (x, order), (v, self.orders[2]), self._shuffled(rng, "bhgtd"))
        return out.astype(half)

    def _softmax(self, rng, x, order, may_be_hidden):
        keys, queries, fault = order.index("s"), order.index("t"), self.fault
        styles = ["library", "by hand"] + ["unshifted", "through log"] * (not may_be_hidden)
        style = "by hand" if fault else rng.choice(styles)
        if style == "library":
            return jax.nn.softmax(x, keys)
        if style == "through log":
            return jnp.exp(jax.nn.log_softmax(x, keys))
        peak = x.max(queries if fault == "maximum over another axis" else keys, keepdims=True)
        peak = rng.choice([peak, jax.lax.stop_gradient(peak)])
        x = x.astype(jnp.float32) if style == "unshifted" else x - peak
        weights = jnp.exp(x)
        summed = jnp.exp(x * 2) if fault == "scaled exponent" else weights
        total = summed.sum(queries if fault == "sum over another axis" else keys, keepdims=True)
        total = total + 0.25 if fault == "epsilon in the sum" else total
        total = jax.lax.stop_gradient(total) if fault == "stopped sum" else total
        return weights / total if rng.random() < 0.5 else (1 / total) * weights

    @staticmethod
    def _shuffled(rng, axes):
        return "".join(rng.sample(axes, len(axes)))

    @staticmethod
    def _einsum(rng, a, b, result, accumulator=None):
        (x, x_axes), (y, y_axes) = rng.sample([a, b], 2)
        return jnp.einsum(f"{x_axes},{y_axes}->{result}", x, y, preferred_element_type=accumulator)

    @staticmethod
    def _aligned(x, axes, order):
        x = x.transpose([axes.index(axis) for axis in order if axis in axes])
        return jnp.expand_dims(x, [i for i, axis in enumerate(order) if axis not in axes])

    def _rearranged(self, rng, x, order):
        new = self._shuffled(rng, order)
        if rng.random() < 0.3:
            x = (x.reshape(-1, *x.shape[2:]) * 1).reshape(x.shape)
        return self._aligned(x, order, new), new


@pytest.mark.parametrize("seed", range(40))
def test_every_spelling_is_fused(seed):
    spelling = Spelling(seed)
    assert Fused(with_gradients(spelling, (0, 1, 2, 3)), *spelling.arguments).calls


@pytest.mark.parametrize("seed", range(3 * len(FAULTS)))
def test_a_broken_detail_keeps_its_results(seed):
    spelling = Spelling(1000 + seed, FAULTS[seed % len(FAULTS)])
    fast = shp.optimize(with_gradients(spelling, (0, 1, 2, 3)), pipeline=PIPELINE, fallback=False)
    assert fast.check(*spelling.arguments).agrees
