"""Turns a module into one that shows how far rounding can move its results.

The module computes in a wider type. Wherever it used to round, and wherever a rewrite has declared
that it rounds, it makes a random error instead. `main` gets one more argument, a seed. Zero gives
no errors at all, and each odd seed gives others. So one compiled program gives both the precise
results and any number of ways to round them.

An error is a hash of the seed and of the number's bits. Like real rounding, it therefore treats
equal numbers alike, on any device, and a value that is computed twice stays equal to itself.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from stablehlo_passes.framework.report import Report
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io import limits
from stablehlo_passes.ir import Block, Module, Op, Rewriter, TensorType, Value, traits
from stablehlo_passes.ir.ops import Convert, Convolution, Dot, called_function, main_of
from stablehlo_passes.ir.precision import Origin, Rounding, epsilon, has_type, uses_tf32
from stablehlo_passes.ir.sharding import ShardMap, mentions_reduction
from stablehlo_passes.ir.types import F16, F32, F64, HALF_TYPES, I32, DType, holds
from stablehlo_passes.ir.widening import widen
from stablehlo_passes.passes.expand_cudnn_calls import ExpandCudnnCalls
from stablehlo_passes.pipelines import run_pipeline

SEED = TensorType((), I32)
EXAGGERATION = 3
"""The errors are this many times those of real rounding, so that a few runs show its worst. A
margin on the results could not: near a division by zero, they grow faster than the errors."""

_HALF_A_STEP = 0.37
"""The largest rounding error in epsilons, averaged: 0.5 above a power of two, 0.25 below."""
_EXACT_OPS = """
    abs all_gather all_to_all ceil clamp collective_permute constant floor maximum minimum negate
    optimization_barrier reshard sharding_constraint sign sort
"""
_ROUNDS_NOTHING = {*traits.MOVING, *_EXACT_OPS.split(), *traits.CONTROL_FLOW, "manual_computation"}
_FEWEST_BITS_THAT_SHOW_ROUNDING = 8
"""For f64, which has no wider type: a number that ends in so many zeros is taken to be exact."""
_LONGEST_RUN = 256
"""A kernel adds at least this many of a product's terms one after the other, if it has as many."""


class _Error(NamedTuple):
    """The error of rounding a value to a type."""

    dtype: DType
    has_its_range: bool = True
    """False for TF32, which has only the digits of f16, and for a kernel that scales first."""
    spares: Literal["exact", "whole", "none"] = "exact"
    """The numbers that lose nothing: those that the type holds, unless a kernel scales them first.
    In a sum, only whole numbers. A count that was blurred might become another index."""
    growth: float = 1
    """How many such roundings it stands for."""


@dataclass(frozen=True)
class NoiseModel:
    """Where a program may round, beyond what its own types say."""

    declared: frozenset[Rounding]
    has_tf32: bool

    @staticmethod
    def after(report: Report, platform: str) -> "NoiseModel":
        declared = frozenset(entry.rounding for entry in report.entries if entry.rounding)
        return NoiseModel(declared, has_tf32=platform != "cpu")

    def apply(self, module: Module, wide: DType) -> bool:
        """False, with the module spoiled, if nothing in it rounds more coarsely than `wide`."""
        run_pipeline(module, ExpandCudnnCalls.name, Target("cpu"))
        rewriter, main = Rewriter(module), main_of(module)
        _inline_everything(rewriter)
        seeds = dict(_ops_with_seed(rewriter, main.body, rewriter.add_argument(main, SEED)))
        on_operands = {op: error for op in seeds if (error := self._on_operands(op, wide))}
        on_results = {op: error for op in seeds if (error := self._on_result(op, wide))}
        if not on_operands and not on_results and wide != F64:
            return False

        widen(module, wide)
        for op, error in on_operands.items():
            rewriter.insert_before(op)
            for position, operand in enumerate(op.operands):
                if has_type(operand, wide):
                    rewriter.set_operand(op, position, _noisy(rewriter, operand, error, seeds[op]))
        for op, error in on_results.items():
            if has_type(op.result, wide):
                rewriter.insert_after(op)
                uses, noisy = op.result.uses, _noisy(rewriter, op.result, error, seeds[op])
                for user, position in uses:
                    rewriter.set_operand(user, position, noisy)
        return True

    def _on_operands(self, op: Op, wide: DType) -> _Error | None:
        if dtype := self._coarsest_declared(op, "operands_of"):
            return _Error(dtype, has_its_range=False, spares="none")
        if self.has_tf32 and uses_tf32(op):
            return _Error(F16, has_its_range=False)
        is_in_f32 = wide == F64 and len(op.results) == 1 and has_type(op.result, F32)
        if not (is_in_f32 and isinstance(op, Dot | Convolution) and op.is_static):
            return None
        # Each partial sum is rounded, so the error follows the size of the terms, even where they
        # cancel. For n terms, it is that of rounding each operand sqrt(n) / 2 times as coarsely.
        growth = math.sqrt(min(op.depth, _LONGEST_RUN)) / 2
        return _Error(F32, spares="whole", growth=growth)

    def _on_result(self, op: Op, wide: DType) -> _Error | None:
        if len(op.results) != 1 or not op.is_static or _is_partial_sum(op):
            return None
        own = op.result.dtype
        declared = self._coarsest_declared(op, "results_of")
        if declared and epsilon(declared) > epsilon(own):
            return _Error(declared, has_its_range=False)
        only_widens = isinstance(op, Convert) and holds(own, op.operand.dtype)
        if only_widens or op.short_name in _ROUNDS_NOTHING:
            return None
        return _Error(own) if own in HALF_TYPES or (wide == F64 and own in (F32, F64)) else None

    def _coarsest_declared(self, op: Op, where: str) -> DType | None:
        # The name comes first because reading a location is slow.
        by_origin = self._declared_by_name[where].get(op.name)
        return by_origin.get(Origin.of(op)) if by_origin else None

    @cached_property
    def _declared_by_name(self) -> dict[str, dict[str, dict[Origin, DType]]]:
        found: dict[str, dict[str, dict[Origin, DType]]] = {"operands_of": {}, "results_of": {}}
        for rounding in sorted(self.declared, key=lambda rounding: epsilon(rounding.dtype)):
            for where, by_name in found.items():
                for origin in getattr(rounding, where):
                    by_name.setdefault(origin.name, {})[origin] = rounding.dtype
        return found


def _inline_everything(rewriter: Rewriter) -> None:
    """Inlines every call, so that the seed need not be passed between functions."""
    symbols = rewriter.module.symbols
    for calls in limits.check_calls(rewriter.module).values():
        for call in calls:
            if not call.is_erased:
                body = symbols[called_function(call)].regions[0]
                rewriter.replace(call, *rewriter.splice(body, call.operands, call))
    rewriter.erase_unused_functions()


def _ops_with_seed(rewriter: Rewriter, block: Block, seed: Value) -> Iterator[tuple[Op, Value]]:
    """The ops that can read the seed, which those in the body of a reduction or a sort can't."""
    for op in block.ops:
        if op.name == ShardMap.NAME and op.is_static and op.results:
            body = _with_one_more_operand(rewriter, ShardMap(op), seed).regions[0]
            yield from _ops_with_seed(rewriter, body, body.arguments[-1])
            continue
        yield op, seed
        for region in op.regions if op.short_name in traits.CONTROL_FLOW else ():
            yield from _ops_with_seed(rewriter, region, seed)


def _with_one_more_operand(rewriter: Rewriter, old: ShardMap, scalar: Value) -> Op:
    def body(*arguments: Value) -> list[Value]:
        marker = rewriter.scalar(0, I32).producer
        assert marker is not None
        return rewriter.splice(old.body, arguments[:-1], before=marker)

    rewriter.insert_before(old.op)
    operands = [*zip(old.op.operands, old.inputs, strict=True), (scalar, old.scalar_port(SEED))]
    new = old.build_like(rewriter, operands, old.outputs, body)
    rewriter.replace(old.op, *new.results)
    return new


def _is_partial_sum(op: Op) -> bool:
    """An `unreduced` sharding speaks of the op right before it, so nothing may come between."""
    return any(map(mentions_reduction, (op, *op.result.users)))


def _noisy(b: Rewriter, x: Value, error: _Error, seed: Value) -> Value:
    wide, narrow = np.finfo(x.dtype), ml_dtypes.finfo(error.dtype)
    integer = np.dtype(f"int{wide.bits}")
    bits = b.create("stablehlo.bitcast_convert", [x], [x.type.with_dtype(integer)]).result
    hashed = b.elementwise("multiply", bits, b.broadcast(b.convert(seed, integer), x.shape, ()))
    if error.spares == "exact":
        lost = max(wide.nmant - narrow.nmant, _FEWEST_BITS_THAT_SHOW_ROUNDING)
        is_exact = b.compare("EQ", b.elementwise("and", bits, (1 << lost) - 1), 0)
        hashed = b.select(is_exact, 0, hashed)
    elif error.spares == "whole":
        hashed = b.select(b.compare("EQ", b.elementwise("floor", x), x), 0, hashed)

    largest_error = EXAGGERATION * _HALF_A_STEP * error.growth * float(narrow.eps)
    relative = b.elementwise(
        "multiply", b.convert(hashed, x.dtype), largest_error / 2.0 ** (wide.bits - 1)
    )
    # Below the type's normal range, errors stop shrinking. The upper bound keeps infinities.
    smallest = float(narrow.tiny) if error.has_its_range and error.dtype == F16 else 0
    bounds = b.scalar(smallest, x.dtype), b.scalar(float(wide.max), x.dtype)
    clamp = [bounds[0], b.elementwise("abs", x), bounds[1]]
    magnitude = b.create("stablehlo.clamp", clamp, [x.type]).result
    return b.elementwise("add", x, b.elementwise("multiply", magnitude, relative))
