"""Convolutions on a CPU, timed beside the cost model's estimate: python -m benchmarks.cpu_rates

Each runs as written and as the passes would rewrite it whatever that costs. The constants for a CPU
in `analysis/pricing/` are set from this table. Run it while nothing else does.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import stablehlo_passes as shp
from stablehlo_passes.analysis.cost import CostModel, total
from stablehlo_passes.analysis.pricing.rates import CPU
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.io import reading

FORCED = "simplify,unroll-depthwise,canonicalize-convolutions{pointwise-as-matmul=true}"
TURNS, SECONDS = 4, 0.15


class Shape(NamedTuple):
    inputs: int
    outputs: int
    taps: int
    size: int
    groups: int = 1
    rank: int = 2
    in_loop: bool = True
    """There it is channels-first, and otherwise channels-last."""
    dtype: str = "float32"
    is_gradient: bool = False
    """Whether it is the gradient of that convolution's filter."""


SHAPES = [
    *(Shape(n, n, 3, 64) for n in (1, 2, 3, 4, 6, 8, 16, 32)),
    *(Shape(i, o, k, 64) for i, o, k in [(1, 16, 3), (16, 1, 3), (1, 1, 7), (3, 8, 5), (8, 8, 1)]),
    Shape(8, 64, 1, 64),
    Shape(32, 32, 1, 64),
    Shape(8, 8, 3, 8, rank=3),
    Shape(16, 16, 3, 12, groups=16),
    Shape(8, 8, 3, 8),
    Shape(16, 16, 3, 4),
    *(Shape(n, n, 3, 16, rank=3) for n in (4, 8, 16)),
    *(Shape(n, n, 3, 32, dtype="float64") for n in (8, 16)),
    *(Shape(32, 32, k, 32, groups=32) for k in (3, 5, 7)),
    *(Shape(n, n, 7, size, groups=n) for n, size in [(96, 14), (8, 64), (384, 7)]),
    *(Shape(n, n, 49, size, groups=n, rank=1) for n, size in [(4, 64), (256, 1024)]),
    Shape(32, 32, 3, 32, groups=4),
    *(Shape(96, 96, k, 56, groups=96, in_loop=False) for k in (1, 3, 5, 7, 11)),
    Shape(512, 512, 3, 7, groups=512, in_loop=False),
    *(Shape(i, o, 1, 28, in_loop=False) for i, o in [(16, 96), (64, 256), (128, 512), (512, 128)]),
    Shape(64, 64, 3, 56, in_loop=False),
    *(Shape(n, 16, 3, 20, rank=3, in_loop=False) for n in (1, 8, 16, 48)),
    *(Shape(n, 16, 3, 20, rank=3, in_loop=False, is_gradient=True) for n in (4, 16)),
    *(Shape(n, n, 3, 32, is_gradient=True) for n in (16, 32)),
    *(Shape(n, n, 5, 28, groups=n, in_loop=False, is_gradient=True) for n in (4, 24, 96, 384)),
]


def program(shape: Shape) -> tuple[Callable[..., jax.Array], list[np.ndarray]]:
    space = "DHW"[-shape.rank :]
    image, kernel = (f"NC{space}", f"OI{space}") if shape.in_loop else (f"N{space}C", f"{space}IO")
    sizes = {"N": 1, "C": shape.inputs, "O": shape.outputs, "I": shape.inputs // shape.groups}

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x, w, (1,) * shape.rank, "SAME", None, None, (image, kernel, image), shape.groups
        )

    def in_loop(xs: jax.Array, w: jax.Array) -> jax.Array:
        return jax.lax.map(lambda x: convolve(x, w), xs)

    x = np.ones([TURNS] * shape.in_loop + [sizes.get(n, shape.size) for n in image], shape.dtype)
    w = np.ones([sizes.get(n, shape.taps) for n in kernel], shape.dtype)
    forward = in_loop if shape.in_loop else convolve
    if not shape.is_gradient:
        return forward, [x, w]
    cotangent = np.ones(jax.eval_shape(forward, x, w).shape, shape.dtype)
    return jax.grad(lambda w, x, cotangent: (forward(x, w) * cotangent).sum()), [w, x, cotangent]


def measured(function: Callable[..., jax.Array], arguments: list[np.ndarray]) -> float:
    arguments, times = jax.device_put(arguments), []
    function(*arguments).block_until_ready()
    while sum(times) < SECONDS or len(times) < 3:
        start = time.perf_counter()
        function(*arguments).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times)


def estimated(text: str) -> float:
    module = reading.read(text)
    return total(CostModel(module, CPU, Shardings(module)).whole())


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print(f"{'':52}measured us, gain      estimated us, gain")
    for shape in SHAPES:
        function, arguments = program(shape)
        variants = [shp.optimize(function, pipeline=x, target="cpu") for x in ("simplify", FORCED)]
        rows = (
            [measured(each, arguments) for each in variants],
            [estimated(each.lower(*arguments).as_text()) for each in variants],
        )
        cells = (f"{old * 1e6:7.0f} {new * 1e6:6.0f} {old / new:6.2f}" for old, new in rows)
        print(f"{tuple(shape)!s:52}{'   '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
