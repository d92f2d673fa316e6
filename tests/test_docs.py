"""Runs the manual's `pycon` and `console` blocks in docs/examples, and checks its links and API."""

import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import stablehlo_passes
from stablehlo_passes import extend
from stablehlo_passes.cli import reference
from stablehlo_passes.pipelines import PASSES

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
MARKS = {
    "command-line.md": [pytest.mark.slow, pytest.mark.each_jax],
    "tutorial.md": [pytest.mark.slow],
    "usage.md": [pytest.mark.slow, pytest.mark.each_jax],
}
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    cases = [pytest.param(page, marks=MARKS.get(page.name, ()), id=page.name) for page in pages]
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


def without_blocks(page):
    return re.sub(r"```.*?```|\n    [^\n]*", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Each as the file that it names and the anchor there, which may be empty."""
    prose = re.sub(r"`[^`\n]*`", "", without_blocks(page))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file.name}#{anchor}"


def test_the_readme_links_to_every_page():
    assert not {page.resolve() for page in PAGES} - {file for file, _ in links(ROOT / "README.md")}


def api_section(heading):
    """The names in the code spans and headings under that heading of api.md, if it has one."""
    pattern = rf"^(#+) {re.escape(heading)}\n.*?(?=^(?!\1#)#|\Z)"
    section = re.search(pattern, (DOCS / "api.md").read_text(), re.MULTILINE | re.DOTALL)
    spans = re.findall(r"`[^`\n]*`|^#.*", section[0] if section else "", re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(spans)))


def parameters(function):
    if not inspect.isfunction(function):
        return set()
    found = inspect.signature(function).parameters.values()
    return {x.name for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)} - {"self"}


def members(cls):
    """Those that the class itself declares, with their parameters."""
    names = {x for x in (*vars(cls), *inspect.get_annotations(cls)) if not x.startswith("_")}
    return names.union(*(parameters(getattr(cls, name, None)) for name in names))


@pytest.mark.parametrize(
    ("module", "heading"),
    [
        (stablehlo_passes, "stablehlo_passes"),
        (extend, "stablehlo_passes.extend"),
        (extend.ops, "ops"),
        (extend.formulas, "formulas"),
    ],
)
def test_the_api_reference_has_every_public_name(module, heading):
    assert not set(module.__all__) - api_section(heading)


@pytest.mark.parametrize("module", [stablehlo_passes, extend])
def test_the_api_reference_has_every_member_and_parameter(module):
    """A class of `extend` that has no heading there is explained on another page."""
    for name in module.__all__:
        value, section = getattr(module, name), api_section(name)
        if not inspect.isclass(value):
            assert not parameters(value) - (section or api_section(module.__name__)), name
        elif section or module is stablehlo_passes:
            assert not members(value) - section, name
