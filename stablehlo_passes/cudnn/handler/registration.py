"""Registers the batch-norm targets with XLA."""

import ctypes
from functools import cache
from importlib import metadata
from typing import Any

import jax

from stablehlo_passes.cudnn.batch_norm.calls import Kind
from stablehlo_passes.cudnn.handler import building, plans
from stablehlo_passes.cudnn.handler.refusal import refusing_handler

_NEEDS_GPU = "it needs an NVIDIA GPU; the pass expand-cudnn-calls makes the module portable"


def has_cuda_plugin() -> bool:
    return any("cuda" in plugin.name for plugin in metadata.entry_points(group="jax_plugins"))


@cache
def register() -> str | None:
    """Gives what keeps the calls from running on CUDA, if anything does. They then say the same."""
    _refuse("cpu", _NEEDS_GPU)
    if not has_cuda_plugin():
        return "JAX's CUDA plugin, which brings cuDNN, is not installed"
    try:
        library = ctypes.CDLL(str(building.library_path()))
    except (building.BuildError, OSError) as error:
        _refuse("CUDA", str(error))
        return str(error)
    library.set_plan_maker(plans.make_plan)
    for kind in Kind:
        _register(kind, library[kind.rpartition(".")[2]], "CUDA")
    return None


def _refuse(platform: str, reason: str) -> None:
    for kind in Kind:
        _register(kind, refusing_handler(f"{kind} can't run: {reason}"), platform)


def _register(kind: Kind, handler: Any, platform: str) -> None:
    jax.ffi.register_ffi_target(kind.value, jax.ffi.pycapsule(handler), platform=platform)
