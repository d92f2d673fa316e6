"""What can be known of the handler without a GPU."""

import ctypes
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import stablehlo_passes as shp
from stablehlo_passes.cudnn.batch_norm.calls import Kind
from stablehlo_passes.cudnn.handler import building, plans
from stablehlo_passes.cudnn.handler.enums import CUDNN
from tests.batch_norm import modules
from tests.support import run


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STABLEHLO_PASSES_CACHE", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_it_builds_once(empty_cache, monkeypatch):
    path = building.library_path()
    library = ctypes.CDLL(str(path))
    assert all(hasattr(library, kind.rpartition(".")[2]) for kind in Kind)
    monkeypatch.setenv("CXX", "false")
    assert building.library_path() == path


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("PATH", "", "no C\\+\\+ compiler was found"), ("CXX", "false", "false could not build")],
)
def test_a_failed_build_says_why(empty_cache, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(shp.Error, match=message):
        building.library_path()


def test_running_a_call_on_a_cpu_says_what_is_missing():
    case = (4, 8), 1, "f32"
    text = shp.rewrite(modules.training_step(*case), "cudnn-batch-norm").text
    with pytest.raises(Exception, match=r"batch_norm_training can't run: it needs an NVIDIA GPU"):
        run(text, *modules.training_arguments(*case))


def test_a_call_with_the_wrong_buffers_gets_no_plan():
    plan = plans.Plan()
    signature = f"{Kind.INFERENCE} 1 0 none\noperand 11 4,8,\nresult 11 4,8,"
    plans.make_plan(0, signature.encode(), ctypes.byref(plan))
    assert not plan.descriptor
    assert b"expected x: 4x8xf32, scale: 8xf32" in plan.error


def test_the_enumerators_are_those_of_the_header():
    spec = find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    headers = [path for f in folders for path in Path(f).glob("cudnn/include/cudnn_graph.h")]
    if not headers:
        pytest.skip("needs cuDNN's wheel")

    def enumerators(path):
        found = re.findall(r"CUDNN_(\w+)(?: CUDNN_DEPRECATED_ENUM)?\s*= (\d+)", path.read_text())
        return {name: int(value) for name, value in found}

    assert (CUDNN | enumerators(building.SOURCE)).items() <= enumerators(headers[0]).items()
