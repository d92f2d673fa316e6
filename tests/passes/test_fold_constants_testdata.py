"""Folds openxla/stablehlo's `stablehlo/testdata`, if STABLEHLO_TESTDATA names that folder."""

import os
from pathlib import Path

import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.analysis.evaluation.numbers import precise, total_order
from stablehlo_passes.io import reading
from stablehlo_passes.ir.ops import Constant, CustomCall

FOLDER = os.environ.get("STABLEHLO_TESTDATA")
# The defaults of that suite's checks.
MAX_ULPS = 3
TOLERANCE = 1e-3


def passes_check(name, actual, expected):
    if actual.dtype.kind == "c":
        return all(passes_check(name, part(actual), part(expected)) for part in (np.real, np.imag))
    x, y = precise(actual), precise(expected)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    if name == "check.expect_close":
        ulps = np.abs(total_order(actual).astype(object) - total_order(expected).astype(object))
        same |= np.isfinite(x) & np.isfinite(y) & (ulps <= MAX_ULPS)
    elif name == "check.expect_almost_eq":
        same |= np.isclose(x, y, rtol=0, atol=TOLERANCE)
    return same.all()


def differs_by_rounding(actual, expected):
    """The expected values carry XLA's own errors, which for some functions exceed the checks."""
    if expected.dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        return False
    epsilon = 32 * np.finfo(expected.dtype).eps
    typical = np.median(np.abs(expected[np.isfinite(expected)]))
    return np.allclose(actual, expected, rtol=epsilon, atol=epsilon * typical, equal_nan=True)


def outcome(path):
    module = reading.read(shp.rewrite(path.read_text(), "simplify,fold-constants").text)
    ops = [op for op in module.symbols["main"].body.ops[:-1] if not isinstance(op, Constant)]
    if not all(isinstance(op, CustomCall) and op.target.startswith("check.") for op in ops):
        return "left"
    checks = [(op.target, [x.producer.array for x in op.operands]) for op in ops]
    failed = [arrays for name, arrays in checks if not passes_check(name, *arrays)]
    if not failed:
        return "right"
    return "rounded" if all(differs_by_rounding(*arrays) for arrays in failed) else "wrong"


@pytest.mark.skipif(not FOLDER, reason="STABLEHLO_TESTDATA is not set")
def test_nearly_all_programs_fold_and_none_to_a_wrong_value():
    outcomes = {path.name: outcome(path) for path in sorted(Path(FOLDER).glob("*.mlir"))}
    assert [name for name, result in outcomes.items() if result == "wrong"] == []
    assert list(outcomes.values()).count("right") >= 0.95 * len(outcomes) > 0
