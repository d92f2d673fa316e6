from pathlib import Path

import pytest

from stablehlo_passes.framework import plugins
from stablehlo_passes.pipelines import PASSES

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "rms_norm.py"


@pytest.fixture
def register(monkeypatch):
    """Makes a pass known for one test."""
    return lambda cls: monkeypatch.setitem(PASSES, cls.name, cls)


@pytest.fixture
def rms_norm_plugin(register):
    plugins.load_file(str(EXAMPLE), register)
