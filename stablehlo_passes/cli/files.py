"""The command's input, in parts, and outputs that are written whole or not at all."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from stablehlo_passes.errors import InputError
from stablehlo_passes.io import formats
from stablehlo_passes.io.whole_files import draft_of

SEPARATOR = b"// -----"
_SEPARATOR_LINE = re.compile(rb"^%s[ \t]*$" % SEPARATOR, re.MULTILINE)


class Part(NamedTuple):
    name: str
    content: bytes
    """Begins with blank lines in place of the earlier parts, so that line numbers hold."""
    line: int | None = None
    """Where it begins, if the file was split."""

    def __str__(self) -> str:
        return self.name if self.line is None else f"{self.name}:{self.line}"


def read_parts(path: str, split: bool) -> list[Part]:
    try:
        content = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: error: can't read the file: {error.strerror}") from None
    name = "<stdin>" if path == "-" else path
    if not split or formats.detect(content) is not formats.Format.TEXT:
        return [Part(name, content)]
    parts, lines_before = [], 0
    for text in _SEPARATOR_LINE.split(formats.as_utf8(content, name)):
        if formats.first_word(text):
            parts.append(Part(name, b"\n" * lines_before + text, lines_before + 1))
        lines_before += text.count(b"\n")
    return parts or [Part(name, content)]


@contextmanager
def writing_whole(path: str) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block has ended without an exception."""
    if path == "-":
        yield sys.stdout.buffer
        return
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as device:
                yield device
        else:
            with draft_of(Path(path)) as draft, draft.open("wb") as file:
                yield file
    except OSError as error:
        raise InputError(f"{path}: error: can't write the file: {error.strerror}") from None
