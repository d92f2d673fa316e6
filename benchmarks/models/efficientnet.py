"""EfficientNet-B0, without dropout and stochastic depth."""

from collections.abc import Sequence
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .mobilenet import ConvNorm

# Expansion, channels, blocks, the first block's stride, and the filter's size.
STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)


class MBConv(nn.Module):
    expansion: int
    features: int
    stride: int
    size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y, width = x, x.shape[-1] * self.expansion
        if self.expansion > 1:
            y = nn.swish(ConvNorm(width, dtype=self.dtype)(y, train))
        y = nn.swish(ConvNorm(width, self.size, self.stride, width, self.dtype)(y, train))
        gate = y.mean((1, 2), keepdims=True)
        gate = nn.swish(nn.Conv(x.shape[-1] // 4, (1, 1), dtype=self.dtype)(gate))
        gate = nn.sigmoid(nn.Conv(width, (1, 1), dtype=self.dtype)(gate))
        y = ConvNorm(self.features, dtype=self.dtype)(y * gate, train)
        return x + y if x.shape == y.shape else y


class EfficientNetB0(nn.Module):
    """Takes NHWC images. `EfficientNetB0.tiny()` is a small one of the same build."""

    stages: Sequence[tuple[int, int, int, int, int]] = STAGES
    head: int = 1280
    classes: int = 1000
    dtype: DTypeLike = jnp.bfloat16

    @classmethod
    def tiny(cls, **fields: object) -> Self:
        return cls(stages=STAGES[:2], head=32, classes=10, **fields)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = nn.swish(ConvNorm(32, 3, 2, dtype=self.dtype)(x, train))
        for expansion, features, count, stride, size in self.stages:
            for block in range(count):
                x = MBConv(expansion, features, 1 if block else stride, size, self.dtype)(x, train)
        x = nn.swish(ConvNorm(self.head, dtype=self.dtype)(x, train))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))
