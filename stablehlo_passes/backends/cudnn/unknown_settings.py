"""Finds what a call says beyond what its expansion knows. Any of that might change its meaning."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from stablehlo_passes.ir import annotations
from stablehlo_passes.ir.ops import CustomCall

_OF_EVERY_CALL = {
    "api_version",
    "backend_config",
    "call_target_name",
    "operand_layouts",
    "result_layouts",
}
_HARMLESS_IF_EMPTY = {"called_computations", "has_side_effect", "output_operand_aliases"}


def unknown_attributes(call: CustomCall, known: Collection[str]) -> Iterator[str]:
    """A reason to decline for each one."""
    for name in call.attribute_names:
        if name not in _OF_EVERY_CALL and name not in known and not _is_harmless(call, name):
            yield f"the expansion doesn't know the call's attribute {name}"


def _is_harmless(call: CustomCall, name: str) -> bool:
    value = call.attribute(name)
    if name in _HARMLESS_IF_EMPTY:
        return not value
    # Other passes may ignore a call's configuration, but its expansion may not.
    return name != "mhlo.backend_config" and annotations.is_harmless(name, value)


def unknown_keys(config: Mapping[str, Any], known: Collection[str]) -> Iterator[str]:
    """A reason to decline for each one."""
    for key in config:
        if key not in known:
            yield f"the expansion doesn't know '{key}' in the call's backend_config"
