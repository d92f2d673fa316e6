"""Trains a small transformer with Flax NNX. It knows nothing of stablehlo-passes."""

import jax
import numpy as np
import optax
from flax import nnx


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(8, 128, decode=False, rngs=rngs)
        self.head = nnx.Linear(128, 8, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(x + self.attention(x))


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


model = Model(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
x = np.random.default_rng(0).standard_normal((8, 512, 128), np.float32)
for _ in range(4):
    print("loss", train_step(model, optimizer, x, x[..., :8]))
