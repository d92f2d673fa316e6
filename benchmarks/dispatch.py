"""What a repeated call costs under `optimize`, against `jax.jit`: python -m benchmarks.dispatch"""

import timeit
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import stablehlo_passes as shp
from benchmarks.aliases import Function, Tree

CALLS, ROUNDS = 2000, 25


def fastest_microseconds(functions: Sequence[Function], argument: Tree) -> list[float]:
    """The rounds are interleaved, so that a busy machine slows each function alike."""
    timers = [timeit.Timer(lambda f=f: f(argument)) for f in functions]
    rounds = [[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)]
    return [min(seconds) / CALLS * 1e6 for seconds in zip(*rounds, strict=True)]


def main() -> None:
    def function(tree: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return jax.tree.map(lambda x: x + 1, tree)

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    print("arrays  jax.jit, us  optimize, us  ratio")
    for count in (1, 10, 100):
        tree = {f"array {index}": jnp.zeros(4) for index in range(count)}
        stock, fast = fastest_microseconds([jax.jit(function), shp.optimize(function)], tree)
        print(f"{count:6}  {stock:11.1f}  {fast:12.1f}  {fast / stock:5.2f}")


if __name__ == "__main__":
    main()
