"""FFI handlers in Python, which need no compiler. They stand in where the native one is missing.

The structs are the leading fields of those in XLA's `ffi/api/c_api.h`.
"""

from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_int, c_size_t, c_void_p, sizeof
from typing import Any

_METADATA_EXTENSION = 1
_FAILED_PRECONDITION = 9
_HEADER = (("struct_size", c_size_t), ("extension_start", c_void_p))


class _Version(Structure):
    _fields_ = (*_HEADER, ("major", c_int), ("minor", c_int))


class _Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version))


class _Extension(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


class _ErrorArguments(Structure):
    _fields_ = (*_HEADER, ("message", c_char_p), ("code", c_int))


class _Api(Structure):
    _fields_ = (
        *_HEADER,
        ("version", _Version),
        ("internal", c_void_p),
        ("create_error", CFUNCTYPE(c_void_p, POINTER(_ErrorArguments))),
    )


class _CallFrame(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("extension", POINTER(_Extension)),
        ("api", POINTER(_Api)),
    )


Handler = CFUNCTYPE(c_void_p, POINTER(_CallFrame))
"""Gives an error, or null."""

_kept: list[object] = []


def stand_in(name: str, find: Callable[[], Any]) -> Any:
    """A C function pointer that stays valid for as long as the process runs.

    It hands each call to the `Handler` that `find` gives. If `find` raises, the call fails with
    that reason, where XLA would say no more than that the target is unknown.
    """

    def handle(frame: Any) -> Any:
        api, extension = frame[0].api[0], frame[0].extension
        if extension and extension[0].type == _METADATA_EXTENSION:  # XLA asks as it registers.
            extension[0].metadata[0].version = api.version
            return None
        try:
            return find()(frame)
        except BaseException as error:  # ctypes would only print it, even a KeyboardInterrupt.
            text = f"{name} can't run: {str(error) or repr(error)}".encode(errors="replace")
        arguments = _ErrorArguments(sizeof(_ErrorArguments), None, text, _FAILED_PRECONDITION)
        return api.create_error(byref(arguments))

    _kept.append(Handler(handle))
    return _kept[-1]
