"""The same program gives the same module in every process, so JAX's compilation cache hits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import hashlib

import stablehlo_passes as shp
from benchmarks.workloads import WORKLOADS

pipeline = "raise-batch-norm,cudnn-batch-norm,default{only-profitable=false}"
for name in ("bert-padded-train-64x512", "resnet50-train-256", "unet-infer-32"):
    function, arguments = WORKLOADS[name](tiny=True).program()
    fast = shp.optimize(function, pipeline=pipeline, target="cuda", fallback=False)
    print(hashlib.sha256(fast.lower(*arguments).as_text().encode()).hexdigest())
fast(*arguments)
"""


def test_a_second_process_compiles_nothing_new(tmp_path):
    def run(hash_seed):
        settings = {
            "PYTHONHASHSEED": hash_seed,
            "JAX_PLATFORMS": "cpu",
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        hashes = subprocess.check_output(
            [sys.executable, "-c", PROGRAM],
            cwd=Path(__file__).parents[1],
            env=os.environ | settings,
        )
        return hashes, sorted(path.name for path in tmp_path.glob("*-cache"))

    hashes, entries = run("1")
    assert len(hashes.split()) == 3
    assert any(name.startswith("jit_apply") for name in entries)
    assert run("2") == (hashes, entries)
