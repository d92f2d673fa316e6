"""What the frozen forms of one function share, so that freezing new weights compiles nothing.

JAX keeps traces and executables by the function that it was given, so each `freeze` hands it the
same functions. They live as long as the user's function, and refer neither to it nor to weights.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from stablehlo_passes.io import writing
from stablehlo_passes.ir import Module
from stablehlo_passes.runtime.wrapping import Function, Wrappers, named_after

_MAX_PROGRAMS = 64
"""Beyond these the oldest is dropped, and lives only as long as a frozen function that uses it."""


class Shared:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.model = named_after(function(), lambda *args, **kwargs: function()(*args, **kwargs))
        """The user's function, for `jax.jit` to trace."""
        self._programs: dict[Hashable, Function] = {}

    def program(self, key: Hashable, function: Function) -> Function:
        """The first function that was given with this key."""
        first = self._programs.setdefault(key, function)
        for oldest in list(self._programs)[:-_MAX_PROGRAMS]:
            self._programs.pop(oldest, None)
        return first


_shared: weakref.WeakKeyDictionary[Wrappers, Shared] = weakref.WeakKeyDictionary()


def shared_by(wrappers: Wrappers) -> Shared:
    return _shared.setdefault(wrappers, Shared(wrappers.function))


def forget(wrappers: Wrappers) -> None:
    _shared.pop(wrappers, None)


def fingerprint(module: Module | None) -> bytes | None:
    """Passes read the weights' values, so other weights may give another module."""
    return hashlib.sha256(writing.to_text(module).encode()).digest() if module else None
