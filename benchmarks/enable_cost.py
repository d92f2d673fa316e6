"""What `enable` adds to programs that gain nothing: python -m benchmarks.enable_cost [TARGET]

Two compilations of one program differ by more than that. So each program is lowered once, and
compiled first without `enable` and then with it. JAX reuses the executable, and the second
compilation takes only the time that `enable` adds.
"""

import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import stablehlo_passes as shp

ROUNDS, CALLS = 5, 2000
X = jax.ShapeDtypeStruct((64, 64), jnp.float32)


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(8):
            x += nn.Dense(64)(nn.gelu(nn.LayerNorm()(x)))
        return x


def train_step(params: Any, state: Any, x: jax.Array) -> Any:
    loss = jax.grad(lambda p: -jax.nn.log_softmax(Perceptron().apply(p, x))[:, 0].mean())
    updates, state = optax.adam(1e-3).update(loss(params), state)
    return optax.apply_updates(params, updates), state


def programs() -> dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]:
    key = jax.random.key(0)
    params = jax.eval_shape(Perceptron().init, key, X)
    return {
        "add": (jnp.add, (X, X)),
        "matmul": (jnp.matmul, (X, X)),
        "sum": (jnp.sum, (X,)),
        "softmax": (jax.nn.softmax, (X,)),
        "random.normal": (lambda key: jax.random.normal(key, X.shape), (key,)),
        "perceptron, inference": (Perceptron().apply, (params, X)),
        "perceptron, training": (
            train_step,
            (params, jax.eval_shape(optax.adam(1).init, params), X),
        ),
    }


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def compile_times(function: Callable[..., Any], arguments: Any, target: str) -> tuple[float, float]:
    """XLA's time, and what `enable` adds."""
    lowered = jax.jit(lambda *args: function(*args)).lower(*arguments)
    stock = seconds(lowered.compile)
    with shp.enable(target=target):
        return stock, seconds(lowered.compile)


def dispatch_microseconds(target: str) -> tuple[float, float]:
    function, x = jax.jit(lambda x: x + 1), jnp.zeros(4)
    timer, stock, enabled = timeit.Timer(lambda: function(x)), [], []
    for _ in range(5 * ROUNDS):
        stock.append(timer.timeit(CALLS))
        with shp.enable(target=target):
            enabled.append(timer.timeit(CALLS))
    return min(stock) / CALLS * 1e6, min(enabled) / CALLS * 1e6


def main(target: str = "cuda") -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, for the target {target}")
    print(f"{'program':24}compile, ms  added, ms  ratio")
    for name, (function, arguments) in programs().items():
        rounds = [compile_times(function, arguments, target) for _ in range(ROUNDS)]
        stock, added = (statistics.median(each) * 1e3 for each in zip(*rounds, strict=True))
        print(f"{name:24}{stock:11.1f}  {added:9.2f}  {1 + added / stock:5.2f}")
    print("a call: {:.1f} us without enable, {:.1f} us with".format(*dispatch_microseconds(target)))


if __name__ == "__main__":
    main(*sys.argv[1:])
