"""Random programs through random pipelines. Set PROPERTY_SEEDS for a longer run."""

import os
import random

import pytest

from stablehlo_passes import Report
from stablehlo_passes.ir import reading, writing
from stablehlo_passes.passes.pipeline import run_pipeline
from stablehlo_passes.passes.registry import PASSES, PIPELINES
from stablehlo_passes.runtime import arguments, execution
from stablehlo_passes.runtime.checking import Baseline
from stablehlo_passes.runtime.for_cpu import adapt_for_cpu
from stablehlo_passes.target import Target
from tests.random_programs import random_module

H100 = Target("cuda", 90)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", 12))))
def test_results_agree_and_a_second_run_of_a_pass_changes_nothing(seed):
    original = reading.read(random_module(seed))
    chance = random.Random(seed)
    names = chance.choices([*PASSES, *PIPELINES], k=chance.randint(2, 8))
    module = reading.read(original)
    report = Report(",".join(names), str(H100))
    for name in names:
        report.extend(run_pipeline(module, name, H100))  # This also verifies.
        if name in PASSES:
            once = writing.to_text(module)
            again = run_pipeline(module, name, H100)
            assert writing.to_text(module) == once, f"{name} in {names}: {again}"

    adapt_for_cpu(module, fence_convolutions=True)
    values = arguments.generate(execution.signature(original), seed)
    baseline = Baseline(original, values, "cpu")
    comparison = baseline.compare(baseline.compile(module), report)
    assert comparison.agrees, f"{names}: {comparison}"
