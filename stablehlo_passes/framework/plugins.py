"""Finds passes in other packages and in files."""

import importlib.metadata
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from stablehlo_passes.errors import PipelineError
from stablehlo_passes.framework.passes import Pass

ENTRY_POINT_GROUP = "stablehlo_passes.passes"

Register = Callable[[type[Pass]], object]


def load_file(path: str, register: Register) -> None:
    """Run a Python file, and register the passes that it defines."""
    loader = SourceFileLoader(f"stablehlo_passes_plugin_{Path(path).stem}", path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
        for cls in _defined_in(module):
            register(cls)
    except Exception as error:
        raise PipelineError(f"{path}: error: can't load the plugin: {error!r}") from error


def load_installed(register: Register) -> None:
    """A broken plugin gets a warning, so that it does not keep the others from loading."""
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            loaded = entry_point.load()
            for cls in _defined_in(loaded) if isinstance(loaded, ModuleType) else [loaded]:
                register(cls)
        except Exception as error:
            message = f"can't load the pass plugin {entry_point.value}: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def is_pass(x: object) -> bool:
    is_subclass = isinstance(x, type) and issubclass(x, Pass)
    return is_subclass and not inspect.isabstract(x) and hasattr(x, "name")


def _defined_in(module: ModuleType) -> list[type[Pass]]:
    classes = [x for x in vars(module).values() if is_pass(x) and x.__module__ == module.__name__]
    if not classes:
        raise PipelineError("it defines no Pass that has a name")
    return classes
