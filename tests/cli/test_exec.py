"""`exec` replaces its process, so all but its refusals are tested in another one."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stablehlo_passes as shp

ROOT = Path(__file__).parents[2]
EXEC = [sys.executable, "-m", "stablehlo_passes", "exec"]
ATTENTION = """
import jax
x = jax.numpy.ones((1, 128, 2, 16), "bfloat16")
jax.jit(jax.nn.dot_product_attention)(x, x, x)
"""


@pytest.fixture
def start(tmp_path):
    def start(command):
        path = os.pathsep.join([str(ROOT), str(tmp_path / "site")])
        environment = os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes)

    return start


@pytest.fixture
def run(start):
    def run(*command, stdin=""):
        process = start(command)
        out, err = process.communicate(stdin)
        return process.returncode, out, err

    return run


def saved_reports(path):
    return [shp.Report.from_json(json.dumps(each)) for each in json.loads(path.read_text())]


@pytest.mark.parametrize(
    "script", [["job.py"], pytest.param(["-m", "job"], marks=pytest.mark.slow)]
)
def test_the_script_sees_what_it_sees_under_python(run, tmp_path, script):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('the site is customized')")
    (tmp_path / "job.py").write_text(
        "import os, sys\n"
        "print(__name__, __file__, sys.argv, sys.path, input(), 'jax' in sys.modules)\n"
        "print(os.environ['PYTHONPATH'], [x for x in os.environ if 'EXEC' in x])\n"
        "sys.exit(7)\n"
    )
    words = [*script, "-p", "--target=a=1 b=2", "--", "-m", "--help", ""]
    status, out, err = run(*EXEC, *words, stdin="typed\n")
    _, expected, _ = run(sys.executable, *words, stdin="typed\n")
    assert status == 7 and out.endswith(expected) and "customized" in expected
    assert "the script did not import jax" in err


def test_a_script_may_configure_jax_move_and_fail(run, tmp_path):
    (tmp_path / "job.py").write_text(
        "import importlib.util, os\n"
        "assert importlib.util.find_spec('jax')\n"
        "os.environ['JAX_ENABLE_X64'] = '1'\n"
        "os.chdir('/')\n"
        "import stablehlo_passes\n"
        f"{ATTENTION}\n"
        "raise ValueError(jax.numpy.ones(1).dtype)\n"
    )
    status, out, err = run(*EXEC, "--target", "cuda", "--report", "saved.json", "job.py")
    failure, _, summary = err.partition("stablehlo-passes: JAX compiled")
    assert (status, out) == (1, "") and failure.endswith("ValueError: float64\n")
    assert failure.count("  File ") == 1
    assert re.search(
        r"jit\(dot_product_attention\): About \S+ faster .*: 1 of 1 attention", summary
    )
    reports = saved_reports(tmp_path / "saved.json")
    assert summary.startswith(f" {len(reports)} programs, {len(reports) - 1} with nothing to gain.")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_and_the_reports_survive(start, tmp_path, number):
    # A shell's background job inherits an ignored SIGINT.
    prologue = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    (tmp_path / "job.py").write_text(f"{prologue}{ATTENTION}print('ready', flush=True); input()")
    with start([*EXEC, "--target", "cuda", "--report", "saved.json", "job.py"]) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.wait(60) == -number
        assert ("attention layer fused" in process.stderr.read()) == (number == signal.SIGINT)
    assert saved_reports(tmp_path / "saved.json")[-1].rewrites("cudnn-attention")


@pytest.mark.slow
def test_a_plugin_and_the_verbose_summary(run, tmp_path):
    (tmp_path / "job.py").write_text("import jax; jax.jit(lambda x: x / 4)(jax.numpy.ones(3))")
    plugin = ROOT / "docs" / "examples" / "divide_to_multiply.py"
    options = ["--load-pass-plugin", plugin, "-p", "divide-to-multiply", "--verbose"]
    status, _, err = run(*EXEC, *options, "job.py")
    assert status == 0 and "(estimated): 1 rewrite by divide-to-multiply." in err
    assert "job.py:1" in err


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("library", ["nnx", "equinox", "keras"])
def test_an_unedited_script_trains_alike_with_attention_fused(run, tmp_path, library):
    def losses(*command):
        status, out, err = run(*command, ROOT / "docs" / "examples" / f"train_{library}.py")
        assert status == 0, err
        return np.array([float(line.split()[1]) for line in out.splitlines()])

    expected = losses(sys.executable)
    actual = losses(*EXEC, "--target", "cuda", "--no-fallback", "--report", "saved.json")
    assert len(expected) == 4 and (np.diff(expected) < -0.01).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    [step] = [x for x in saved_reports(tmp_path / "saved.json") if x.program == "jit(train_step)"]
    assert len(step.rewrites("cudnn-attention")) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a script"),
        (["-m"], "needs a script"),
        (["missing.py"], "missing.py: error: there is no such script"),
        (["-p", "nonesuch", "job.py"], "unknown pass"),
        (["--target", "tpu", "job.py"], "unknown target"),
        (["--report", "no/folder.json", "job.py"], "can't write"),
        (["--report", "-", "job.py"], "needs a file"),
        (["--nonesuch", "job.py"], "--nonesuch"),
    ],
)
def test_what_is_refused_before_the_script_starts(refusal, monkeypatch, words, message):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the script was started"))
    Path("job.py").touch()
    assert message in refusal("exec", *words)


WITHOUT_THE_HOOK = """
import importlib
load = importlib.import_module
importlib.import_module = lambda name, package=None: None if "pxla" in name else load(name, package)
"""


@pytest.mark.slow
def test_a_jax_without_the_hook_ends_the_script_with_one_message(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(WITHOUT_THE_HOOK)
    (tmp_path / "job.py").write_text("try:\n    import jax\nexcept Exception:\n    pass\nprint(1)")
    status, out, err = run(*EXEC, "job.py")
    assert (status, out) == (1, "")
    [line] = err.splitlines()
    assert "enable and exec can't be used with jax" in line
