"""Run a GPT-2-shaped Flax model under `jax.jit` and under `optimize`."""

import jax
import numpy as np

import stablehlo_passes as shp
from benchmarks.models.transformer import GPT2
from benchmarks.workloads import Workload
from stablehlo_passes.runtime.timing import time_interleaved


def main() -> None:
    has_gpu = jax.default_backend() == "gpu"
    model = GPT2() if has_gpu else GPT2(layers=2, width=256, heads=4)
    tokens = np.random.default_rng(0).integers(
        model.vocabulary, size=(8, 1024) if has_gpu else (2, 256)
    )
    function, arguments = Workload(model, (tokens,)).program()
    arguments = jax.device_put(arguments)
    size = "GPT-2 small" if has_gpu else "A small GPT-2"
    print(f"{size}, on tokens of shape {arguments[1].shape}, on {jax.devices()[0].device_kind}\n")

    stock = jax.jit(function)
    fast = shp.optimize(function, target="cuda", require=["cudnn-attention"])
    print(fast.report(*arguments), end="\n\n", flush=True)
    print(f"Against jax.jit, {fast.check(*arguments)}\n", flush=True)

    times = time_interleaved(
        {"jax.jit": lambda: stock(*arguments), "optimize": lambda: fast(*arguments)}
    )
    for label, timing in times.items():
        print(f"{label:10}{timing}")
    if has_gpu:
        print(f"speed-up  {times['jax.jit'].median / times['optimize'].median:.2f}x")
    else:
        print("There is no GPU, so the cuDNN calls ran as plain ops: these times show no GPU gain.")


if __name__ == "__main__":
    main()
