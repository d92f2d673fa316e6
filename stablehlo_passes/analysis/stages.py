"""Which values are computed at the same time, as far as the large kernels between them tell."""

from stablehlo_passes.ir import Block, Op, Value, traits
from stablehlo_passes.ir.effects import OWN_PREFIX
from stablehlo_passes.ir.ops import Barrier, Composite, Convolution, CustomCall, Dot

RECOMPUTES = f"{OWN_PREFIX}recomputes"
"""Marks a barrier behind which values are computed again, for a later stage."""


def stages_of(block: Block) -> dict[Op, int]:
    """For each op, the most products, calls and loops on a path to its results.

    A value that an op of a later stage uses must wait in memory, or be computed again.
    """
    stages: dict[Op, int] = {}
    for op in block.ops:
        stages[op] = max((stage_of(x, stages) for x in op.values_read), default=0) + _is_kernel(op)
    return stages


def stage_of(value: Value, stages: dict[Op, int]) -> int:
    return stages.get(value.producer, 0) if value.producer else 0


def recomputes(op: Op | None) -> bool:
    return isinstance(op, Barrier) and bool(op.attribute(RECOMPUTES))


def _is_kernel(op: Op) -> bool:
    is_control_flow = op.short_name in traits.CONTROL_FLOW or op.name == "sdy.manual_computation"
    is_call = isinstance(op, Composite | CustomCall) and not op.is_marker
    return is_control_flow or is_call or isinstance(op, Convolution | Dot) or recomputes(op)
