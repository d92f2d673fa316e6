"""MobileNetV2."""

from collections.abc import Sequence
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# Expansion, channels, blocks, and the first block's stride.
STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class ConvNorm(nn.Module):
    features: int
    size: int = 1
    stride: int = 1
    groups: int = 1
    dtype: DTypeLike = jnp.bfloat16

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(
            self.features,
            (self.size, self.size),
            self.stride,
            feature_group_count=self.groups,
            use_bias=False,
            dtype=self.dtype,
        )(x)
        return nn.BatchNorm(not train, momentum=0.9, epsilon=1e-3, dtype=self.dtype)(x)


class InvertedResidual(nn.Module):
    expansion: int
    features: int
    stride: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y, width = x, x.shape[-1] * self.expansion
        if self.expansion > 1:
            y = nn.relu6(ConvNorm(width, dtype=self.dtype)(y, train))
        y = nn.relu6(ConvNorm(width, 3, self.stride, width, self.dtype)(y, train))
        y = ConvNorm(self.features, dtype=self.dtype)(y, train)
        return x + y if x.shape == y.shape else y


class MobileNetV2(nn.Module):
    """Takes NHWC images. `MobileNetV2.tiny()` is a small one of the same build."""

    stages: Sequence[tuple[int, int, int, int]] = STAGES
    head: int = 1280
    classes: int = 1000
    dtype: DTypeLike = jnp.bfloat16

    @classmethod
    def tiny(cls, **fields: object) -> Self:
        return cls(stages=STAGES[:2], head=32, classes=10, **fields)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = nn.relu6(ConvNorm(32, 3, 2, dtype=self.dtype)(x, train))
        for expansion, features, count, stride in self.stages:
            for block in range(count):
                x = InvertedResidual(expansion, features, 1 if block else stride, self.dtype)(
                    x, train
                )
        x = nn.relu6(ConvNorm(self.head, dtype=self.dtype)(x, train))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))
