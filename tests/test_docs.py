"""Runs the manual's `pycon` and `console` blocks, in docs/examples."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from stablehlo_passes.cli import reference
from stablehlo_passes.pipelines import PASSES

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    pages = [page for page in sorted(DOCS.glob("*.md")) if blocks(page, language)]
    slow = {"recipes.md": [pytest.mark.slow, pytest.mark.each_jax]}
    cases = [pytest.param(page, marks=slow.get(page.name, ()), id=page.name) for page in pages]
    return pytest.mark.parametrize("page", cases)


@pytest.fixture
def forgetting_plugins():
    with mock.patch.dict(PASSES):
        yield


def test_the_readme_s_example_prints_its_report(tmp_path):
    [program], [report] = (blocks(ROOT / "README.md", language) for language in ("python", "text"))
    (tmp_path / "example.py").write_text(program)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "example.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert doctest.OutputChecker().check_output(report, printed, FLAGS), printed


@pages_with("pycon")
@pytest.mark.usefixtures("forgetting_plugins")
def test_python_examples(page, monkeypatch):
    monkeypatch.chdir(DOCS / "examples")
    monkeypatch.syspath_prepend(DOCS / "examples")
    text = "\n".join(blocks(page, "pycon"))
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(examples)
    assert attempted and not failed


@pages_with("console")
def test_commands(page):
    program = f"'{sys.executable}' -m stablehlo_passes"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    for example in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, _, expected = example.partition("\n")
        result = subprocess.run(
            command.replace("stablehlo-passes", program, 1),
            shell=True,
            cwd=DOCS / "examples",
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0, result.stdout
        assert doctest.OutputChecker().check_output(expected, result.stdout, FLAGS), result.stdout


def test_the_pass_reference_is_current():
    advice = "run: python -m stablehlo_passes.cli.reference > docs/passes.md"
    assert (DOCS / "passes.md").read_text() == f"{reference.as_markdown()}\n", advice


def test_links_lead_to_files():
    for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`|\n    [^\n]*", "", page.read_text(), flags=re.DOTALL)
        for link in re.findall(r"\]\((?!\w+:)([^)#\s]+)[)#]", prose):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
