"""Compiles the native handler against the installed jaxlib, once, into the user's cache."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import jax
import jaxlib

from stablehlo_passes.cache_folder import cache_folder
from stablehlo_passes.errors import Error
from stablehlo_passes.whole_files import draft_of

SOURCE = Path(__file__).with_name("handler.cc")
_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-w"]
_COMPILERS = ("c++", "g++", "clang++")


class BuildError(Error):
    """The handler could not be compiled."""


def library_path() -> Path:
    """The compiled handler. It is built if the cache lacks it."""
    inputs = (SOURCE.read_text(), _FLAGS, jaxlib.__version__, platform.machine())
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    try:
        path = cache_folder() / f"handler-{digest}.so"
        if not path.exists():
            _compile(path)
    except (OSError, RuntimeError) as error:
        raise BuildError(f"the handler could not be built: {error}") from None
    return path


def _compile(path: Path) -> None:
    found = filter(None, map(shutil.which, _COMPILERS))
    compiler = shlex.split(os.environ.get("CXX", "")) or list(found)[:1]
    if not compiler:
        raise BuildError("no C++ compiler was found to build the handler; install one, or set CXX")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Another process may be building it too, and must never load half a file.
    with draft_of(path) as output:
        files = [f"-I{jax.ffi.include_dir()}", str(SOURCE), "-o", str(output), "-ldl"]
        command = [*compiler, *_FLAGS, *files]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BuildError(f"{compiler[0]} could not build the handler: {done.stderr[-2000:]}")
