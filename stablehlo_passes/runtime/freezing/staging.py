"""One signature of a frozen function: its stored weights, and the program that reads them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from stablehlo_passes.ir import Module, Rewriter, reading, writing
from stablehlo_passes.ir.ops import main_of
from stablehlo_passes.passes.simplify import simplify
from stablehlo_passes.report import Entry, Report
from stablehlo_passes.runtime import primitive
from stablehlo_passes.runtime.for_cpu import adapt_for_cpu
from stablehlo_passes.runtime.freezing import exposing
from stablehlo_passes.runtime.freezing.splitting import (
    FrozenValues,
    Preparation,
    split_off_preparation,
)
from stablehlo_passes.runtime.policy import Policy
from stablehlo_passes.target import Target


class Stage:
    """Rewrites and splits a traced function, whose first flat arguments are the weights."""

    report: Report

    def __init__(
        self,
        traced: jax.stages.Traced,
        weights: Sequence[Any],
        inputs: Sequence[Any],
        policy: Policy,
    ) -> None:
        self._jaxpr = traced.jaxpr
        self._results = jax.tree.structure(traced.out_info)
        self._weights = weights
        self._policy = policy
        self._module: Module | None = None
        self._preparation: Preparation | None = None
        self._prepared_from: list[Any] = []
        self._is_read = [True] * len(weights)

        # Lowering shows the passes the same module, shardings and device as `optimize` would.
        def call(*operands: Any) -> Any:
            return primitive.call_in_place_of(self._jaxpr, operands, self._rewrite_and_split)

        jax.jit(call, keep_unused=True).lower(*weights, *inputs)

    def _rewrite_and_split(self, copy_module: Callable[[], Module], site: primitive.Site) -> None:
        def arrays_by_argument(module: Module) -> dict[Any, Any]:
            arguments = main_of(module).body.arguments
            first = len(arguments) - len(self._jaxpr.in_avals)  # Tokens and constants come first.
            return dict(zip(arguments[first:], self._weights, strict=False))

        def copy_with_values() -> Module:
            module = copy_module()
            for argument, array in arrays_by_argument(module).items():
                if _is_plain(array) and (array.is_fully_addressable or array.is_fully_replicated):
                    module.frozen_arguments[argument] = array
            return module

        module = self._module = self._policy.rewrite(copy_with_values, site)
        self.report = self._policy.reports[site.host_module]
        if module is None:
            return
        arrays = arrays_by_argument(module)
        frozen = [argument for argument, array in arrays.items() if _is_plain(array)]
        rewriter = Rewriter(module)
        simplify(rewriter)
        known = FrozenValues(main_of(module), frozen)
        if Target.parse(self.report.target).is_cuda:
            exposing.transpose_kernels_for_cudnn(rewriter, known)
        exposing.convert_stacked_weights_whole(rewriter, known)

        preparation = self._preparation = split_off_preparation(module, frozen)
        self._prepared_from = [arrays[argument] for argument in frozen]
        self._is_read = [x.is_used or not _is_plain(array) for x, array in arrays.items()]
        if preparation.results:
            megabytes = sum(result.nbytes for result in preparation.results) / 1e6
            message = (
                f"moved {preparation.op_count} ops on the weights out of the call; "
                f"their {len(preparation.results)} results take {megabytes:.1f} MB"
            )
            self.report.entries.append(Entry("freeze", "rewritten", message))

    def buffers(self, cache: dict[str, list[Any]]) -> tuple[list[Any], list[Any]]:
        """The weights that are still read as they are, and the stored values.

        Signatures that prepare their weights alike share them through `cache`.
        """
        kept = [x for x, is_read in zip(self._weights, self._is_read, strict=True) if is_read]
        preparation = self._preparation
        if preparation is None or not preparation.results:
            return kept, []
        key = writing.to_text(preparation.module)
        if key not in cache:
            cache[key] = _prepare(preparation, self._prepared_from)
        return kept, cache[key]

    def function(self, model: Callable[..., Any], *, to_run: bool) -> Callable[..., Any]:
        """A function to jit, with `model`'s signature but `buffers` in place of the weights."""
        transform = _substitute(self._module, to_run=to_run)

        @functools.wraps(model, updated=())
        def call(buffers: Any, /, *args: Any, **kwargs: Any) -> Any:
            kept, stored = iter(buffers[0]), buffers[1]
            # The zeros only hold the places of arguments that the module no longer reads.
            weights = [
                next(kept) if is_read else jnp.zeros(weight.shape, weight.dtype)
                for weight, is_read in zip(self._weights, self._is_read, strict=True)
            ]
            inputs = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.core.Tracer)]
            operands = [*weights, *inputs, *stored]
            return self._results.unflatten(
                primitive.call_in_place_of(self._jaxpr, operands, transform)
            )

        return call


def _prepare(preparation: Preparation, weights: Sequence[Any]) -> list[Any]:
    def zeros(*_: Any) -> list[Any]:
        return [jnp.zeros(result.shape, result.dtype) for result in preparation.results]

    def prepare(*operands: Any) -> Any:
        transform = _substitute(preparation.module, to_run=True)
        return primitive.call_in_place_of(jax.make_jaxpr(zeros)(*operands), operands, transform)

    # Compiled ahead of time, it gives arrays even while an outer function is being traced.
    with jax.ensure_compile_time_eval():
        return list(jax.jit(prepare).lower(*weights).compile()(*weights))


def _substitute(module: Module | None, *, to_run: bool) -> primitive.Transform:
    def transform(copy_module: Callable[[], Module], site: primitive.Site) -> Module | None:
        copy = module and reading.read(module)
        if copy and to_run and site.platforms != ("cuda",):
            adapt_for_cpu(copy, fence_convolutions=True)
        return copy

    return transform


def _is_plain(array: Any) -> bool:
    """Not a random key, whose MLIR type has another shape."""
    return not jnp.issubdtype(array.dtype, jax.dtypes.extended)
