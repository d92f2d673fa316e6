"""What the tests of passes share."""

import jax
import numpy as np

from stablehlo_passes.io import reading
from stablehlo_passes.ir import types
from stablehlo_passes.runtime.execution import execute

MARKS_UNREDUCED = jax.__version_info__ < (0, 12)
"""Later versions write a `shard_map` instead, whose result has an axis for the devices' terms."""


def lower(function, *arguments):
    """The function's StableHLO text, with every argument kept and with source lines."""
    return jax.jit(function, keep_unused=True).lower(*arguments).as_text(debug_info=True)


def lowered_for_cuda(jitted, *arguments):
    """JAX spells some functions differently for a GPU, and can do so without one."""
    return jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text(debug_info=True)


def normal(shape, dtype="bfloat16", seed=0):
    values = np.random.default_rng(seed).standard_normal(shape)
    return values.astype(types.BF16 if dtype == "bfloat16" else dtype)


def run(text, *arguments, platform="cpu"):
    """The results of a module's `main`, as a flat list."""
    flat = [np.asarray(leaf) for leaf in jax.tree.leaves(arguments)]
    return execute(reading.read(text), flat, platform)


def in_float64(function, *arguments):
    """The function's results, for floats that are widened to f64."""

    def widen(x):
        return np.asarray(x).astype(np.float64) if x.dtype in (np.float32, types.BF16) else x

    with jax.enable_x64(True):
        return jax.device_get(jax.jit(function)(*jax.tree.map(widen, arguments)))


def relative_error(actual, expected):
    """The norm of the difference over the norm of `expected`."""
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def random_variables(model, *inputs):
    """Variables for a Flax model in which, unlike after `init`, no batch norm is the identity."""
    random = np.random.default_rng(0)

    def fill(path, leaf):
        name = path[-1].key
        if name in ("scale", "var"):
            return random.uniform(0.5, 1.5, leaf.shape).astype(leaf.dtype)
        spread = (leaf.size / max(leaf.shape)) ** -0.5 if name == "kernel" else 0.3
        return random.normal(0, spread, leaf.shape).astype(leaf.dtype)

    return jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0), *inputs))
