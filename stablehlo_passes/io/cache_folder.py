"""Where the package keeps what it builds and measures."""

import os
from pathlib import Path

VARIABLE = "STABLEHLO_PASSES_CACHE"


def cache_folder() -> Path:
    """It may not exist yet. Raises `RuntimeError` if there is no home to put it in."""
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stablehlo-passes")
