"""The versions of the libraries that will run the calls."""

import ctypes
import os
from functools import cache
from importlib import metadata

from stablehlo_passes.backends.cudnn.handler.backend import LIBRARY
from stablehlo_passes.backends.cudnn.handler.registration import has_cuda_plugin
from stablehlo_passes.framework.target import Target, Version

_OLDEST_THAT_JAX_ALLOWS = (9, 8)
_ASSUMED_WITHOUT_A_PLUGIN = (9, 24)


def cudnn_of(target: Target) -> Version:
    return target.cudnn or cudnn()


@cache
def cudnn() -> Version:
    """That of this machine, or else a guess."""
    unknown = _OLDEST_THAT_JAX_ALLOWS if has_cuda_plugin() else _ASSUMED_WITHOUT_A_PLUGIN
    return installed_cudnn() or unknown


def installed_cudnn() -> Version | None:
    """Looks where JAX does: among the loaded libraries, then in a wheel, then on the system."""
    found = _of_library(os.RTLD_NOLOAD) or _of_wheel()
    return found or (_of_library(os.RTLD_LOCAL) if has_cuda_plugin() else None)


@cache
def jaxlib() -> Version:
    return _parsed(metadata.version("jaxlib"))


def _of_library(mode: int) -> Version | None:
    try:
        number = ctypes.CDLL(LIBRARY, mode).cudnnGetVersion()
    except (OSError, AttributeError):
        return None
    return (number // 10000, number // 100 % 100, number % 100) if number else None


def _of_wheel() -> Version | None:
    wheels = (
        wheel for n in (12, 13) for wheel in metadata.distributions(name=f"nvidia-cudnn-cu{n}")
    )
    return min((_parsed(wheel.version) for wheel in wheels), default=None)


def _parsed(version: str) -> Version:
    return tuple(map(int, version.split(".")[:3]))
