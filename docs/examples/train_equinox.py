"""Trains a small transformer with Equinox. It knows nothing of stablehlo-passes."""

import equinox as eqx
import jax
import numpy as np


class Model(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    head: eqx.nn.MLP

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.vmap(self.head)(x + self.attention(x, x, x))


@eqx.filter_jit
def train_step(model: Model, x: jax.Array, y: jax.Array) -> tuple[Model, jax.Array]:
    loss_and_gradients = eqx.filter_value_and_grad(lambda m: ((jax.vmap(m)(x) - y) ** 2).mean())
    loss, gradients = loss_and_gradients(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.5 * g, gradients)), loss


first, second = jax.random.split(jax.random.key(0))
model = Model(eqx.nn.MultiheadAttention(8, 128, key=first), eqx.nn.MLP(128, 8, 64, 1, key=second))
x = np.random.default_rng(0).standard_normal((8, 512, 128), np.float32)
for _ in range(4):
    model, loss = train_step(model, x, x[..., :8])
    print("loss", loss)
