"""Tells the kinds of input apart by their content."""

import codecs
import enum
import re

from stablehlo_passes.errors import InputError

STRING_OR_COMMENT = rb'"(?:[^"\\\n]++|\\.)*+"?|//[^\r\n]*+'
"""An unclosed string matches too, or each escaped quote in it would start another search."""

_MAGIC = b"ML\xefR"
_PORTABLE_ARTIFACT = re.compile(rb"ML\xefR.{1,9}StableHLO_v(\d+\.\d+\.\d+)", re.DOTALL)
_FENCE = re.compile(rb"^```\w*[ \t\r]*$", re.MULTILINE)
_COMMENTS = re.compile(rb"(?:\s++|//[^\n]*+)*+")
_LONE_CR = re.compile(rb"\r(?!\n)")
_KEPT_OR_LONE_CR = re.compile(rb"(%s)|%s" % (STRING_OR_COMMENT, _LONE_CR.pattern))
_HEAD = 4096


class Format(enum.Enum):
    TEXT = "text"
    BYTECODE = "bytecode"
    PORTABLE_ARTIFACT = "portable artifact"
    EXPORTED = "serialized Exported"


def detect(content: bytes, name: str) -> Format:
    if content.startswith(_MAGIC):
        return Format.PORTABLE_ARTIFACT if artifact_version(content) else Format.BYTECODE
    if _is_utf16(content) or b"\0" not in content[:_HEAD]:
        return Format.TEXT
    # A flatbuffer has no mark of its own. It starts with the small offset of its root.
    if content[2:4] == b"\0\0" and _PORTABLE_ARTIFACT.search(content):
        return Format.EXPORTED
    raise InputError(
        f"{name}: error: the input is not MLIR text, bytecode, a portable artifact or a whole "
        "serialized Exported; it may be compressed, cut short or an HLO proto"
    )


def artifact_version(content: bytes) -> str | None:
    """The version of StableHLO that a portable artifact is written in."""
    match = _PORTABLE_ARTIFACT.match(content)
    return match[1].decode() if match else None


def clean_text(content: bytes) -> bytes:
    """UTF-8 with no byte-order mark or Markdown fence. Lines end in LF, and keep their numbers."""
    if _is_utf16(content):
        content = content.decode("utf-16", errors="replace").encode()
    content = content.removeprefix(codecs.BOM_UTF8)
    if _LONE_CR.search(content):
        content = _KEPT_OR_LONE_CR.sub(lambda match: match[1] or b"\n", content)
    return _FENCE.sub(b"", content) if b"```" in content[:_HEAD] else content


def first_word(text: bytes) -> bytes:
    """Empty if the text has only comments."""
    comments = _COMMENTS.match(text)
    assert comments is not None
    return b"".join(text[comments.end() : comments.end() + _HEAD].split()[:1])


def _is_utf16(content: bytes) -> bool:
    return content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
