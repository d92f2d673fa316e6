"""What an op's location holds: the line that its author wrote, and its name in profiles."""

import os
import re
import sysconfig
from typing import Any, NamedTuple

from jaxlib.mlir import ir as mlir

_NAME = re.compile(r'"((?:[^"\\]|\\.)*)"')
_FRAME = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):(\d+)')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]|^<frozen ")
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)) + os.sep)
_PARSED_FROM_MEMORY = "-"
_MAX_NAME_LENGTH = 1024
"""A longer name takes no more scopes, or deeply nested calls would make a module swell."""


class Source(NamedTuple):
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def brief(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}"


def user_source(location: Any, module_name: str) -> Source | None:
    """The innermost frame outside installed libraries, or else the innermost frame."""
    frames = _frames(location)
    if not frames:
        return None
    frame = next((frame for frame in frames if not _is_library(frame.file)), frames[0])
    return frame._replace(file=module_name) if frame.file == _PARSED_FROM_MEMORY else frame


def innermost_frame(location: Any) -> Source | None:
    return next(iter(_frames(location)), None)


def is_in_backward_pass(location: Any) -> bool:
    """JAX writes the transformations that made an op into the op's name."""
    return "transpose(jvp(" in str(location)


def _frames(location: Any) -> list[Source]:
    # The text is read because the accessors abort the process on a name that is not UTF-8.
    return [
        Source(_unescape(file), int(line), int(column))
        for file, line, column in _FRAME.findall(str(location))
    ]


class _Named(NamedTuple):
    """JAX writes a location as `"exp:"("layer0/exp"(frames))`. Either name may be missing."""

    kind: str
    name: str
    frames: Any


class InlinedLocations:
    """Locations for inlined ops. As in XLA's inliner, the call's name goes before each op's own.

    That name holds the `jax.named_scope`s by which a profile groups ops.
    """

    def __init__(self) -> None:
        self._known: dict[Any, _Named] = {}

    def at_call(self, location: Any, call: Any, *, is_scoped: bool) -> Any:
        """Without `is_scoped`, the op gets the call's frames and keeps its name."""
        context, inner, outer = location.context, self._read(location), self._read(call)
        name = inner.name
        if is_scoped and len(name) < _MAX_NAME_LENGTH:
            name = "/".join(filter(None, (outer.name, name)))
        frames = inlined = mlir.Location.callsite(inner.frames, [outer.frames], context)
        for label in filter(None, (name, inner.kind)):
            inlined = mlir.Location.name(label, inlined, context)
        self._known[inlined.attr] = _Named(inner.kind, name, frames)
        return inlined

    def _read(self, location: Any) -> _Named:
        if not isinstance(location, mlir.NameLoc):
            return _Named("", "", location)
        key = location.attr
        if key not in self._known:
            # As in `_frames`, the text is read and not the accessors.
            labels = (_unescape(match[1]) for match in _NAME.finditer(str(location)))
            kind, name, frames = "", next(labels), location.child_loc
            if name.endswith(":") and isinstance(frames, mlir.NameLoc):
                kind, name, frames = name, next(labels), frames.child_loc
            self._known[key] = _Named(kind, name, frames)
        return self._known[key]


def _is_library(file: str) -> bool:
    return file.startswith(_NOT_THE_USERS) or _INSTALLED.search(file) is not None


def _unescape(text: str) -> str:
    def character(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if len(match[1]) == 2 else match[1]

    return _ESCAPE.sub(character, text.encode()).decode(errors="replace")
