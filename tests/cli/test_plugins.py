import shutil
from pathlib import Path

import numpy as np
import pytest
from jaxlib.mlir.passmanager import PassManager

import stablehlo_passes as shp
from stablehlo_passes import extend
from stablehlo_passes.io import reading
from stablehlo_passes.pipelines import PASSES, all_passes
from tests.cli.samples import WAVES
from tests.support import lower

pytestmark = pytest.mark.each_jax

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "divide_to_multiply.py"
X = np.float32([1, 2, 3])


@pytest.fixture(autouse=True)
def forget_plugins():
    yield
    PASSES.pop("divide-to-multiply", None)
    all_passes.cache_clear()


def test_a_plugin_file(command):
    text = lower(lambda x: x / 4 + x / 3, X)
    status, out, err = command(
        "opt", "--divide-to-multiply", "--load-pass-plugin", EXAMPLE, stdin=text
    )
    assert status == 0 and out.count("stablehlo.divide") == 1
    assert "remark: divide-to-multiply: 3 is not a power of two" in err
    assert "1 rewrite(s), the results" in command("check", "--divide-to-multiply", stdin=text).out


def install(folder, monkeypatch, entry_point):
    shutil.copy(EXAMPLE, folder / "my_passes.py")
    metadata = folder / "my_passes-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my-passes\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[stablehlo_passes.passes]\nmine = {entry_point}\n")
    monkeypatch.syspath_prepend(folder)
    all_passes.cache_clear()


@pytest.mark.parametrize("entry_point", ["my_passes", "my_passes:DivideToMultiply"])
def test_an_installed_plugin(command, tmp_path, monkeypatch, entry_point):
    install(tmp_path, monkeypatch, entry_point)
    name = "divide-to-multiply"
    assert shp.optimize(lambda x: x / 4, pipeline=f"default,{name}", require=[name]).check(X).agrees
    assert "max-exponent=14" in command("opt", "--list-passes").out


def test_a_broken_installed_plugin_only_warns(command, tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "my_passes:Missing")
    with pytest.warns(RuntimeWarning, match="my_passes:Missing"):
        assert command("opt", "--list-passes").status == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 +", "SyntaxError"),
        ("", "defines no Pass"),
        (EXAMPLE.read_text().replace('"divide-to-multiply"', '"simplify"'), "'simplify' is taken"),
    ],
    ids=range(3),
)
def test_a_bad_plugin_file(refusal, source, message):
    Path("plugin.py").write_text(source)
    assert message in refusal("opt", "--load-pass-plugin", "plugin.py", stdin=WAVES)


def test_beside_cpp_passes_in_a_pass_manager(fake_passes):
    module = reading.read(WAVES.replace("tan %x", "cosine %x").replace("sine %1", "sine %x")).raw
    reports = []
    manager = PassManager("builtin.module", module.context)
    manager.add(extend.mlir_pass("sine-to-cosine", on_report=reports.append))
    manager.add("cse")
    manager.add(extend.mlir_pass("default", target="cuda"))
    manager.run(module.operation)
    assert str(module).count("stablehlo.") == str(module).count("stablehlo.cosine") == 1
    assert len(reports[0].rewrites()) == 1
