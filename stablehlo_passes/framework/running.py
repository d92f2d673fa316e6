"""Runs one pass on a module, and verifies what it leaves."""

import math
import time

from stablehlo_passes.errors import Error, PassError
from stablehlo_passes.framework.passes import BudgetSpent, Pass, PassContext
from stablehlo_passes.framework.report import Report
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io import reading
from stablehlo_passes.ir import Module


def run_pass(
    module: Module, step: Pass, target: Target, report: Report, budget: float = math.inf
) -> None:
    start = time.perf_counter()
    try:
        step.run(PassContext(module, target, report, step, budget))
    except BudgetSpent:
        pass
    except Error:
        raise
    except Exception as error:
        raise PassError(f"pass '{step.name}' failed: {error!r}") from error
    if failure := reading.verification_failure(module):
        raise PassError(f"pass '{step.name}' left an invalid module:\n{failure}")
    elapsed = time.perf_counter() - start
    report.seconds[step.name] = report.seconds.get(step.name, 0.0) + elapsed
