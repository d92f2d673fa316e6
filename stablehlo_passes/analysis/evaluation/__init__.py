"""StableHLO's specification, in NumPy.

An array has zero strides along the axes over which it is broadcast, and the ops keep it so wherever
they can: a mask over 16x12x4096x4096 scores costs one 4096x4096 array.
"""

# Importing a module registers the ops that it implements.
from stablehlo_passes.analysis.evaluation import (  # noqa: F401
    bits,
    chlo,
    control_flow,
    elementwise,
    indexing,
    linear_algebra,
    normalization,
    products,
    reductions,
    scans,
    shapes,
    sorting,
)
from stablehlo_passes.analysis.evaluation.budget import STEP_COST, Budget
from stablehlo_passes.analysis.evaluation.control_flow import taken_branch
from stablehlo_passes.analysis.evaluation.evaluator import Evaluator, can_evaluate, inputs_of
from stablehlo_passes.analysis.evaluation.exactness import (
    DECIDED_BY_ROUNDING,
    decides_by_rounding,
    is_exact,
)

__all__ = [
    "DECIDED_BY_ROUNDING",
    "STEP_COST",
    "Budget",
    "Evaluator",
    "can_evaluate",
    "decides_by_rounding",
    "inputs_of",
    "is_exact",
    "taken_branch",
]
