import os
import subprocess
import sys
from pathlib import Path

import pytest

from stablehlo_passes import Report
from tests.cli.samples import WAVES

pytestmark = pytest.mark.each_jax


def test_without_a_pass_it_only_prints(command):
    status, out, err = command("opt", stdin=WAVES)
    assert (status, err) == (0, "")
    assert out.startswith("module {") and "stablehlo.reshape" in out


def test_passes_as_flags_run_in_order(command, fake_passes):
    Path("in.mlir").write_text(WAVES)
    flags = ["--record=size=2 flag", "--sine-to-cosine", "in.mlir", "--record"]
    status, _, err = command("opt", *flags, "--print-ir-after-all")
    assert status == 0
    assert ["cosine" in text for text in fake_passes.recorded] == [False, True]
    assert "IR Dump After record{flag=true size=2}" in err
    assert "in.mlir:2:8: remark: sine-to-cosine: a tangent is no sine" in err


def test_report_timing_and_statistics(command):
    flags = ["--report", "report.json", "--timing", "--statistics", "--target", "cuda:sm_80"]
    _, _, err = command("opt", "-p", "simplify,sine-to-cosine", *flags, stdin=WAVES)
    assert " s  simplify" in err and "1 rewritten: swapped a sine" in err
    report = Report.from_json(Path("report.json").read_text())
    assert report.target == "cuda:sm_80"
    assert report.rewrites("sine-to-cosine")[0].source == ("<stdin>", 4, 8)


def test_list_passes(command):
    out = command("opt", "--list-passes").out
    assert "--simplify" in out and "ratio=1.5" in out and "--default" in out


@pytest.mark.parametrize(("budget", "cosines"), [(0, 0), (1, 1), (2, 2), (9, 2)])
def test_max_rewrites(command, budget, cosines):
    text = WAVES.replace("stablehlo.tan", "stablehlo.sine")
    out = command("opt", "--sine-to-cosine", "--max-rewrites", budget, stdin=text).out
    assert out.count("stablehlo.cosine") == cosines


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--simplfy"], "unknown pass 'simplfy'; did you mean 'simplify'?"),
        (["-p", "record{sise=1}"], "did you mean 'size'?"),
        (["-p", "simplify", "--record"], "not both"),
        (["--max-rewrites", "-1"], "--max-rewrites"),
        (["--target", "gpu"], "unknown target"),
        (["missing.mlir"], "missing.mlir: error: can't read the file"),
        (["a.mlir", "b.mlir"], "unexpected argument 'b.mlir'"),
        (["-o", "missing/out.mlir"], "can't write the file"),
        (["--crash"], "pass 'crash' failed"),
    ],
)
def test_bad_usage(refusal, words, message):
    assert message in refusal("opt", *words, stdin=WAVES)


def test_a_bad_part_keeps_its_line_and_spares_the_others(command):
    text = f"// Only a comment.\n// -----\n{WAVES.replace('%x :', '%y :')}// -----\n{WAVES}"
    status, out, err = command("opt", "--split-input-file", stdin=text)
    assert status == 1 and err.startswith("<stdin>:4:") and out.count("func.func") == 1


@pytest.mark.parametrize(
    ("line", "comment", "failure"),
    [
        (1, "expected-remark @below {{no sine}}", None),
        (1, "expected-remark@+1 {{no sine}}", None),
        (2, "expected-remark @above {{no sine}}", None),
        (3, "expected-remark-re @-2 {{a t{{.*}} is no}}", None),
        (1, "expected-remark @below {{another reason}}", "was not produced"),
        (1, "expected-error @below {{no sine}}", "was not produced"),
        (2, "expected-remark @below {{no sine}}", "unexpected remark"),
        (1, "nothing is expected", "unexpected remark"),
    ],
)
def test_verify_diagnostics(command, line, comment, failure):
    lines = WAVES.splitlines()
    lines.insert(line, f"// {comment}")
    status, _, err = command(
        "opt", "--sine-to-cosine", "--verify-diagnostics", stdin="\n".join(lines)
    )
    assert (status == 1 and failure in err) if failure else (status, err) == (0, "")


def test_the_output_is_written_whole_or_not_at_all(command, monkeypatch):
    path = Path("in.mlir")
    path.write_text(WAVES)
    path.chmod(0o640)
    Path("link.mlir").symlink_to(path)
    assert command("opt", path, "-p", "simplify,crash", "-o", path).status == 1

    def fill_the_disk(module, file, locations):
        file.write(b"module")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("stablehlo_passes.io.writing.print_text", fill_the_disk)
        assert "No space left" in command("opt", path, "-o", path).err
    assert path.read_text() == WAVES

    assert command("opt", path, "--simplify", "-o", "link.mlir").status == 0
    assert "reshape" not in path.read_text() and path.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["in.mlir", "link.mlir"]


def test_python_dash_m_prints_nothing_else():
    command = [sys.executable, "-m", "stablehlo_passes", "opt", "--simplify"]
    result = subprocess.run(command, input=WAVES, capture_output=True, text=True)
    assert result.returncode == 0 and "stablehlo.sine" in result.stdout
    assert "pjrt" not in result.stderr.lower() and "Traceback" not in result.stderr


def test_a_full_disk_behind_standard_output_is_one_message():
    command = [sys.executable, "-m", "stablehlo_passes", "opt"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, input=WAVES.encode(), stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1
    assert result.stderr.endswith(b"No space left on device\n") and b"Error" not in result.stderr
