"""Trains two small f32 models from three seeds, under `jax.jit` and under the pipeline `mixed`.

    pip install flax optax scikit-learn
    python -m benchmarks.mixed_training [--steps 300]

A transformer learns the characters of Python's manual, and a ResNet scikit-learn's handwritten
digits. Fails if a run under `mixed` ends further from its f32 run than the f32 runs lie apart.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import stablehlo_passes as shp
from benchmarks.aliases import Function, Tree
from benchmarks.models.resnet import ResNet
from benchmarks.models.transformer import GPT2
from benchmarks.workloads import training_step

Sampler = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""Draws a batch of inputs and their labels."""

SEEDS = range(3)
LAST_STEPS = 50
"""A run's final loss is the mean over these."""


def characters() -> tuple[nn.Module, Sampler]:
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    stream = np.frombuffer(text, np.uint8).astype(np.int32)

    def draw(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        windows = stream[random.integers(len(stream) - 65, size=(16, 1)) + np.arange(65)]
        return windows[:, :-1], windows[:, 1:]

    return GPT2(layers=2, width=128, heads=4, vocabulary=128, dtype=jnp.float32), draw


def digits() -> tuple[nn.Module, Sampler]:
    data = load_digits()
    images = np.kron(data.images / 8 - 1, np.ones((4, 4)))[..., None]

    def draw(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        chosen = random.integers(len(images), size=32)
        # Without noise the loss would soon be zero, whatever the arithmetic.
        noisy = images[chosen] + 2 * random.standard_normal(images[chosen].shape)
        return noisy.astype(np.float32), data.target[chosen].astype(np.int32)

    return ResNet(blocks=(1, 1), width=16, classes=10, dtype=jnp.float32), draw


def final_loss(step: Function, init: Function, draw: Sampler, seed: int, steps: int) -> float:
    random, losses = np.random.default_rng(seed), []
    state = init(jax.random.key(seed), draw(random)[0])
    for _ in range(steps):
        inputs, labels = draw(random)
        *state, loss = step(*state, (inputs,), labels)
        losses.append(loss)
    return float(np.mean(losses[-LAST_STEPS:]))


def compare(name: str, model: nn.Module, draw: Sampler, steps: int) -> bool:
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps))

    @jax.jit
    def init(key: jax.Array, inputs: jax.Array) -> Tree:
        variables = model.init(key, inputs)
        return variables, optimizer.init(variables["params"])

    step = partial(training_step, model.apply, optimizer=optimizer)
    mixed = shp.optimize(step, pipeline="mixed", target="cuda", fallback=False)
    variants = {"f32": jax.jit(step), "mixed": mixed}
    losses = {}
    for variant, function in variants.items():
        losses[variant] = np.array([final_loss(function, init, draw, s, steps) for s in SEEDS])
        print(f"{name:12} {variant:6}", *(f"{loss:.4f}" for loss in losses[variant]), flush=True)
    farthest, spread = abs(losses["mixed"] - losses["f32"]).max(), np.ptp(losses["f32"])
    print(f"{name:12} differs by up to {farthest:.4f}; the seeds' spread is {spread:.4f}")
    return bool(farthest <= spread)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    steps = parser.parse_args().steps
    tasks = {"transformer": characters(), "ResNet": digits()}
    agreements = [compare(name, *task, steps) for name, task in tasks.items()]
    return int(not all(agreements))


if __name__ == "__main__":
    sys.exit(main())
