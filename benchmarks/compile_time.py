"""Compile time with and without fold-constants: python -m benchmarks.compile_time [CASE ...]"""

import sys
import time
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax
from jax.extend import backend
from jaxlib.xla_client import LoadedExecutable

import stablehlo_passes as shp

Result = TypeVar("Result")
Case: TypeAlias = tuple[Callable[[jax.Array], jax.Array], tuple[int, ...]]
"""A function, and the shape of its argument."""

RANDOM = np.random.default_rng(0)


def average_pool() -> Case:
    def pool(x: jax.Array) -> jax.Array:
        return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")

    return lambda x: pool(x) / pool(jnp.ones_like(x)), (1, 56, 56, 64)


def argsort() -> Case:
    keys = RANDOM.standard_normal(20_000, np.float32)
    return lambda x: x[jnp.argsort(keys)], keys.shape


def scatter() -> Case:
    """The degrees of a fixed graph's nodes."""
    nodes, edges = 100_000, RANDOM.integers(100_000, size=500_000, dtype=np.int32)
    return lambda x: x / jnp.ones(nodes).at[edges].add(1), (nodes,)


CASES = {case.__name__: case for case in (average_pool, argsort, scatter)}


def timed(function: Callable[[str], Result], text: str) -> tuple[Result, float]:
    start = time.perf_counter()
    return function(text), time.perf_counter() - start


def compile_module(module: str) -> LoadedExecutable:
    device = jax.devices()[0]
    return device.client.compile_and_load(module, [device], backend.get_compile_options(1, 1))


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(jnp.sin)(1.0)  # Starts the compiler.
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    print("case          XLA alone, s  passes, s  then XLA, s  speed-up")
    for name in sys.argv[1:] or CASES:
        function, shape = CASES[name]()
        x = jnp.asarray(RANDOM.standard_normal(shape, np.float32))
        text = export.export(jax.jit(function))(x).mlir_module()
        stock, alone = timed(compile_module, text)
        folded, passes = timed(lambda t: shp.rewrite(t, "simplify,fold-constants").text, text)
        fast, after = timed(compile_module, folded)
        gain = alone / (passes + after)
        np.testing.assert_allclose(fast.execute([x])[0], stock.execute([x])[0], atol=1e-5)
        print(f"{name:12}  {alone:12.2f}  {passes:9.2f}  {after:11.2f}  {gain:8.1f}")


if __name__ == "__main__":
    main()
