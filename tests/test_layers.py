"""Imports point down the layers, and the bindings and JAX's internals each have one place."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "stablehlo_passes"
LAYERS = [
    "version",
    "errors",
    "jax_features",
    "ir",
    "io",
    "analysis",
    "framework",
    "composites",
    "recognition",
    "backends",
    "passes",
    "pipelines",
    "checking",
    "runtime",
    "cli",
    # The ways in.
    "extend",
    "__init__",
    "__main__",
]


def files():
    return {p.relative_to(PACKAGE): ast.parse(p.read_text()) for p in PACKAGE.rglob("*.py")}


def layer_of(path):
    return path.parts[0].removesuffix(".py")


def imports():
    """Pairs of a file and a dotted name that it imports."""
    for path, tree in files().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, prefix + x.name) for x in node.names)


def test_every_folder_and_file_at_the_top_is_a_layer():
    assert set(map(layer_of, files())) == set(LAYERS)


def test_imports_point_down():
    for path, name in imports():
        if name.startswith("stablehlo_passes."):
            assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer_of(path)), (path, name)


def module_name(path):
    return ".".join((PACKAGE.name, *path.with_suffix("").parts)).removesuffix(".__init__")


def test_no_files_import_each_other_in_a_circle():
    """An import counts wherever it stands, also in a function or under `TYPE_CHECKING`."""
    modules, imported = set(map(module_name, files())), defaultdict(set)
    for path, name in imports():
        imported[module_name(path)].add(name if name in modules else name.rpartition(".")[0])
    try:
        graphlib.TopologicalSorter(imported).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_pass_imports_another():
    for path, name in imports():
        if layer_of(path) == "passes" and name.startswith("stablehlo_passes.passes."):
            assert name.split(".")[2] == path.parts[1], (path, name)


def test_no_package_defines_anything_itself():
    for path, tree in files().items():
        definitions = [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef | ast.ClassDef)]
        assert path.name != "__init__.py" or not definitions, path


def test_only_ir_and_io_import_the_bindings():
    importers = {layer_of(path) for path, name in imports() if name.startswith("jaxlib.mlir")}
    assert importers == {"ir", "io"}


def test_no_import_statement_names_an_unstable_part_of_jax():
    """Those go through `Feature.module`, so that a lost one can't fail the package's import."""
    unstable = r"jax\.(experimental|extend|interpreters)\b|(jax|jaxlib)\b.*\._"
    assert not [(path, name) for path, name in imports() if re.match(unstable, name)]


def test_one_folder_uses_jax_s_private_modules():
    users = {
        path.parent.name
        for path, tree in files().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and re.match(r"jax(lib)?(\.\w+)*\._", str(node.value))
    }
    assert users == {"jax_internals"}
