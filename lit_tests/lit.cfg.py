# ruff: noqa: F821
"""Run with `lit lit_tests`, or `lit -Dfilecheck=FileCheck-19 lit_tests` for LLVM's FileCheck."""

import os
import sys
from importlib import metadata

import lit.formats

config.name = "stablehlo-passes"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(os.path.dirname(config.test_source_root), "build", "lit")

if tuple(map(int, metadata.version("jaxlib").split(".")[:3])) >= (0, 11, 2):
    config.available_features.add("score-mod")

config.environment = {
    **os.environ,
    "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    "JAX_PLATFORMS": "cpu",
}
config.substitutions.append((r"\bFileCheck\b", lit_config.params.get("filecheck", "filecheck")))
# tests/test_lit.py gives a stand-in that starts faster.
if command := lit_config.params.get("command"):
    config.substitutions.append((r"(?<!\S)stablehlo-passes(?=\s)", command))
