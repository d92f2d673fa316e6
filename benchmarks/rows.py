"""One row of the benchmark: compile each variant, check their results, then time them."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import stablehlo_passes as shp
from benchmarks.aliases import Call, Tree
from benchmarks.results_file import BY_HAND, FROZEN, OURS, STOCK, Measurement, Verdict
from benchmarks.workloads import Workload
from stablehlo_passes.checking.comparison import compare_with_precise_run
from stablehlo_passes.runtime.freezing.frozen import Frozen
from stablehlo_passes.runtime.optimizing import Optimized
from stablehlo_passes.runtime.timing import time_interleaved

Place: TypeAlias = Callable[[np.ndarray], jax.Array]


class Variant:
    """Lowered at once, and compiled in the background."""

    def __init__(
        self,
        jitted: jax.stages.Wrapped | Optimized | Frozen,
        arguments: tuple[Tree, ...],
        compiler: Executor,
        **compiler_options: int,
    ) -> None:
        start = time.perf_counter()
        self.arguments = arguments
        lowered = jitted.lower(*arguments)
        self.lowering_seconds = time.perf_counter() - start
        self._compilation = compiler.submit(self._compile, lowered, compiler_options)

    def _compile(self, lowered: jax.stages.Lowered, options: dict[str, int]) -> jax.stages.Compiled:
        start = time.perf_counter()
        compiled = lowered.compile(options or None)
        self.compile_seconds = time.perf_counter() - start
        return compiled

    def wait(self) -> None:
        """Raises what the compiler raised."""
        self._compilation.result()

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self._compilation.result()

    def ready_to_call(self, place: Place) -> Call:
        return partial(self.compiled, *jax.tree.map(place, self.arguments))


class FrozenVariant(Variant):
    def __init__(self, frozen: Frozen, arguments: tuple[Tree, ...], compiler: Executor) -> None:
        super().__init__(frozen, arguments, compiler)
        self._frozen = frozen

    def ready_to_call(self, place: Place) -> Call:
        return partial(self._frozen, *jax.tree.map(place, self.arguments))


class Row:
    def __init__(
        self, name: str, workload: Workload, pipelines: Mapping[str, str], compiler: Executor
    ) -> None:
        """`pipelines` names further variants of ours."""
        self.name, self.workload = name, workload
        function, arguments = workload.program()
        # Without a GPU, calling runs the GPU's pipeline through the expansion.
        suffix = "" if jax.default_backend() == "gpu" else ",expand-cudnn-calls"
        options = {"target": "cuda", "fallback": False}

        self.variants = {STOCK: Variant(jax.jit(function), arguments, compiler)}
        for label, pipeline in {OURS: "default", **pipelines}.items():
            fast = shp.optimize(function, pipeline=pipeline + suffix, **options)
            self.variants[label] = Variant(fast, arguments, compiler)
        if workload.freezes:
            frozen = shp.freeze(function, arguments[0], pipeline="default" + suffix, **options)
            self.variants[FROZEN] = FrozenVariant(frozen, arguments[1:], compiler)
        if workload.rewrite_by_hand:
            function, arguments = workload.program_by_hand()
            self.variants[BY_HAND] = Variant(jax.jit(function), arguments, compiler)
        function, arguments = workload.program_in_f32()
        self._in_f32 = Variant(jax.jit(function), arguments, compiler, xla_gpu_autotune_level=0)

    def wait(self) -> None:
        for variant in [*self.variants.values(), self._in_f32]:
            variant.wait()

    def measure(self, rounds: int, others: dict[str, Call]) -> dict[str, Measurement]:
        """`others` holds calls that are timed beside the variants."""
        on_device = {}

        def place(array: np.ndarray) -> jax.Array:
            if id(array) not in on_device:
                on_device[id(array)] = jax.device_put(array)
            return on_device[id(array)]

        calls = {label: variant.ready_to_call(place) for label, variant in self.variants.items()}
        verdicts = self._check(calls, self._in_f32.ready_to_call(place))
        results = {}
        for label, timing in time_interleaved(calls | others, rounds).items():
            results[label] = {"ms": timing.median * 1e3, "spread": timing.spread}
            if variant := self.variants.get(label):
                results[label] |= verdicts.get(label, {}) | {
                    "temporary_bytes": variant.compiled.memory_analysis().temp_size_in_bytes,
                    "lowering_seconds": variant.lowering_seconds,
                    "compile_seconds": variant.compile_seconds,
                }
        return results

    def _check(self, calls: Mapping[str, Call], in_f32: Call) -> dict[str, Verdict]:
        """A result may be about as far from the f32 model's as the stock one is."""
        reference = jax.tree.leaves(jax.block_until_ready(in_f32()))
        paths, stock = zip(*jax.tree.leaves_with_path(calls[STOCK]()), strict=True)
        names = [jax.tree_util.keystr(path) or "the result" for path in paths]
        dtype = jnp.dtype(self.workload.model.dtype)
        verdicts = {}
        for label in calls.keys() - {STOCK}:
            results = jax.tree.leaves(calls[label]())
            comparison = compare_with_precise_run(results, stock, reference, dtype, names)
            verdicts[label] = {"agrees": comparison.agrees, "check": str(comparison)}
        return verdicts
