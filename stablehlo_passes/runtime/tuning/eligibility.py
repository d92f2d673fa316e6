"""Which programs can be run for nothing but their time."""

import jax

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.loops import trip_count
from stablehlo_passes.errors import Declined, InputError
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io.outlining import SHARDINGS_UNKNOWN
from stablehlo_passes.ir import Module, Op, effects
from stablehlo_passes.ir.ops import CustomCall, While
from stablehlo_passes.runtime import execution
from stablehlo_passes.runtime.runnable import check_runnable


def platform_to_tune_on(module: Module, target: Target) -> str:
    if jax.process_count() > 1:
        raise Declined("several processes must compile one program, and their timings would differ")
    if module.attribute(SHARDINGS_UNKNOWN):
        raise Declined("the shardings of the arguments are unknown")
    if module.partitions == 1 and any(op.name in effects.COLLECTIVES for op in module.body.walk()):
        raise Declined("it is one shard's part of a shard_map, and communicates with the others")
    platform = execution.platform_for(module, target)
    if target.platform == "portable":
        raise Declined("only a CPU or an NVIDIA GPU is measured")
    if platform != target.platform:
        raise Declined(f"this machine has no {target} to measure")
    if effect := next(filter(_has_effect, module.body.walk()), None):
        raise Declined(f"running it would repeat a side effect ({effect.source or effect})")
    try:
        check_runnable(module)
    except InputError as error:
        raise Declined(str(error)) from None
    constants = ConstantValues()
    if any(trip_count(loop, constants) is None for loop in module.find(While)):
        raise Declined("a loop's length depends on its data, so it might not end on other data")
    return platform


def _has_effect(op: Op) -> bool:
    if isinstance(op, CustomCall):
        # Even a callback that is declared pure runs the user's Python.
        return bool(op.attribute("has_side_effect")) or "python" in op.target
    return op.name in effects.TRANSFERS
