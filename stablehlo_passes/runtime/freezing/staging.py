"""One signature of a frozen function: its stored weights, and the program that reads them."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from stablehlo_passes.framework.report import Entry, Report
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io import reading
from stablehlo_passes.ir import Module, Rewriter, Value
from stablehlo_passes.ir.ops import main_of
from stablehlo_passes.runtime import guards, primitive
from stablehlo_passes.runtime.for_cpu import adapt_for
from stablehlo_passes.runtime.freezing import exposing
from stablehlo_passes.runtime.freezing.sharing import Shared, fingerprint
from stablehlo_passes.runtime.freezing.splitting import (
    FrozenValues,
    Preparation,
    split_off_preparation,
)
from stablehlo_passes.runtime.jax_internals import tracing
from stablehlo_passes.runtime.policy import Policy
from stablehlo_passes.runtime.wrapping import Function, named_after

_PLACING_OPTIONS = ("out_shardings", "device", "backend")


class _Arrays(NamedTuple):
    kept: list[Any]
    """The weights that are still read as they are."""
    stored: list[Any]


class Buffers(_Arrays):
    """What a staged function takes in place of the weights. JAX sees only the arrays."""

    original: Function
    """The user's function, bound to the weights."""


class Stage:
    """Rewrites and splits a traced function, whose first flat arguments are the weights.

    JAX's caches may keep any function that they have seen, so none here holds on to the weights.
    """

    report: Report

    def __init__(
        self,
        traced: jax.stages.Traced,
        weights: Sequence[Any],
        inputs: Sequence[Any],
        policy: Policy,
        jit_options: dict[str, Any],
        shared: Shared,
    ) -> None:
        self._shared = shared
        self._jaxpr = traced.jaxpr
        self._results = jax.tree.structure(traced.out_info)
        self._policy = policy
        self._module: Module | None = None
        self._preparation: Preparation | None = None
        self._shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in weights]
        self._is_frozen = list(map(_can_freeze, weights))
        self._is_read = [True] * len(weights)
        self._is_on_a_mesh = not jax.sharding.get_mesh().empty or any(
            x.sharding.num_devices > 1 for x in itertools.compress(weights, self._is_frozen)
        )

        def transform(copy_module: Callable[[], Module], site: primitive.Site) -> None:
            self._rewrite_and_split(weights, copy_module, site)

        # Lowering shows the passes the same module, shardings and device as `optimize` would.
        def call(*operands: Any) -> Any:
            results = primitive.call_in_place_of(self._jaxpr, operands, _weakly(transform))
            return self._results.unflatten(results)

        call.__name__ = traced.fun_name  # It starts the name of each op.
        placing = {name: x for name, x in jit_options.items() if name in _PLACING_OPTIONS}
        with guards.lifted():
            jax.jit(call, keep_unused=True, **placing).lower(*weights, *inputs)

    def _rewrite_and_split(
        self, weights: Sequence[Any], copy_module: Callable[[], Module], site: primitive.Site
    ) -> None:
        def weight_arguments(module: Module) -> list[Value]:
            arguments = main_of(module).body.arguments
            first = len(arguments) - len(self._jaxpr.in_avals)  # Tokens and constants come first.
            return list(arguments[first : first + len(weights)])

        def copy_with_values() -> Module:
            module = copy_module()
            pairs = zip(weight_arguments(module), weights, strict=True)
            for argument, array in itertools.compress(pairs, self._is_frozen):
                if array.is_fully_addressable or array.is_fully_replicated:
                    module.frozen_arguments[argument] = array
            return module

        module, self.report = self._policy.outcome(copy_with_values, site)
        self._module = module
        if module is None:
            return
        module.frozen_arguments.clear()
        arguments = weight_arguments(module)
        frozen = list(itertools.compress(arguments, self._is_frozen))
        rewriter = Rewriter(module)
        simplify(rewriter)
        has_mesh = self._is_on_a_mesh or module.partitions == 1
        known = FrozenValues(main_of(module), frozen, has_mesh)
        target = Target.parse(self.report.target)
        exposing.prepare_kernels(rewriter, known, target)
        exposing.convert_stacked_weights_whole(rewriter, known)

        preparation = split_off_preparation(module, frozen, has_mesh, target.is_cpu)
        self._preparation = preparation
        self._is_read = [
            argument.is_used or not is_frozen
            for argument, is_frozen in zip(arguments, self._is_frozen, strict=True)
        ]
        for reason, source in known.obstacles.items():
            message = f"an op on the weights stays in the call: {reason}"
            self.report.entries.append(Entry("freeze", "declined", message, source))
        if preparation.results:
            megabytes = sum(result.nbytes for result in preparation.results) / 1e6
            message = (
                f"moved {preparation.op_count} ops on the weights out of the call; "
                f"their {len(preparation.results)} results take {megabytes:.1f} MB"
            )
            self.report.entries.append(Entry("freeze", "rewritten", message))
            self.report.summary.append("the work on the weights done only once")

    def buffers(self, weights: Sequence[Any], cache: dict[Any, list[Any]]) -> Buffers:
        """Signatures that prepare the weights alike, on the same devices, share through `cache`."""
        kept = list(itertools.compress(weights, self._is_read))
        preparation = self._preparation
        if preparation is None or not preparation.results:
            return Buffers(kept, [])
        work = fingerprint(preparation.module)
        key = work, jax.sharding.get_mesh(), jax.config.jax_default_device
        if key not in cache:
            prepare = self._shared.program(work, _preparer(preparation))
            with guards.lifted():
                cache[key] = jax.jit(prepare)(*itertools.compress(weights, self._is_frozen))
        return Buffers(kept, cache[key])

    def function(self, model: Function, *, to_run: bool) -> Function:
        """A function to jit, with `model`'s signature but `buffers` in place of the weights."""
        jaxpr, results, shapes, are_read = self._jaxpr, self._results, self._shapes, self._is_read
        transform = _substitute(self._module, to_run=to_run)

        def call(buffers: Buffers, /, *args: Any, **kwargs: Any) -> Any:
            if not tracing.is_tracing():
                # `jax.debug_nans` has found a NaN, and runs this again to name the op that made it.
                return buffers.original(*args, **kwargs)
            kept = iter(buffers.kept)
            pairs = zip(shapes, are_read, strict=True)
            weights = [next(kept) if is_read else shape for shape, is_read in pairs]
            inputs = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.core.Tracer)]
            operands = [*weights, *inputs, *buffers.stored]
            return results.unflatten(primitive.call_in_place_of(jaxpr, operands, transform))

        key = jaxpr, fingerprint(self._module), tuple(are_read), to_run
        return self._shared.program(key, named_after(model, call))


def _preparer(preparation: Preparation) -> Function:
    def zeros(*_: Any) -> list[Any]:
        return [jnp.zeros(result.shape, result.dtype) for result in preparation.results]

    def prepare(*weights: Any) -> list[Any]:
        # Under a mesh with explicit axes the results' types would say that they are replicated.
        with tracing.outside_traces_and_meshes(), tracing.staging_as_given():
            signature = jax.make_jaxpr(zeros)(*map(jax.typeof, weights))
        transform = _substitute(preparation.module, to_run=True)
        return primitive.call_in_place_of(signature, weights, transform)

    return prepare


def _weakly(transform: primitive.Transform) -> primitive.Transform:
    proxy = weakref.proxy(transform)
    return lambda copy_module, site: proxy(copy_module, site)


def _substitute(module: Module | None, *, to_run: bool) -> primitive.Transform:
    def transform(copy_module: Callable[[], Module], site: primitive.Site) -> Module | None:
        copy = module and reading.read(module)
        if copy and to_run:
            adapt_for(site.platforms, copy, fence_convolutions=True)
        return copy

    return transform


def _can_freeze(array: Any) -> bool:
    """Whether work on a weight may be done once.

    A random key has another shape in MLIR. Of an unreduced array, each device holds one term of a
    sum. What is computed from a weight in host memory would take up the device's memory for good.
    """
    aval = jax.typeof(array)
    return (
        not jnp.issubdtype(array.dtype, jax.dtypes.extended)
        and not aval.sharding.spec.unreduced
        and aval.memory_space == jax.memory.Space.Device
    )
