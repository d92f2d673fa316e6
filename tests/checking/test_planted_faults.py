"""`check` catches each planted fault, and raises no false alarm."""

import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.pipelines import PASSES
from tests.checking import steps
from tests.checking.faults import BACKWARD_FAULTS, FAULTS, FORWARD_FAULTS, PlantFaults

pytestmark = pytest.mark.slow

CORRECT_SEEDS, FAULTY_SEEDS = 20, 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "mixed"])
@pytest.mark.parametrize("program", steps.PROGRAMS)
def test_the_table(program, dtype, monkeypatch):
    monkeypatch.setitem(PASSES, PlantFaults.name, PlantFaults)
    pipeline = "default"
    if dtype == "mixed":
        pipeline, dtype = "mixed{min-multiplications=0}", "float32"
    fast = shp.optimize(
        lambda weights, tokens, switch: (steps.PROGRAMS[program](weights, tokens, dtype), -switch),
        pipeline=f"{pipeline},plant-faults",
        target="cuda",
        require=["cudnn-attention", "plant-faults"],
        fallback=False,
    )

    def mismatch(fault, seed):
        try:
            fast.check(*steps.arguments(program, seed), np.int8(FAULTS.index(fault)))
        except shp.Error as error:
            return str(error).split("\npipeline")[0]

    false_alarms = {seed: text for seed in range(CORRECT_SEEDS) if (text := mismatch("none", seed))}
    faults = FORWARD_FAULTS + (BACKWARD_FAULTS if program != "inference" else [])
    missed = [
        (fault, seed)
        for fault in faults
        for seed in range(FAULTY_SEEDS)
        if "results differ" not in (mismatch(fault, seed) or "")
    ]
    assert (false_alarms, missed) == ({}, [])
