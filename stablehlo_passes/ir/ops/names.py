"""What the views share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")

Dims = tuple[int, ...]


def in_stablehlo(names: str) -> tuple[str, ...]:
    return tuple(f"stablehlo.{name}" for name in names.split())


def from_attribute(name: str, convert: Callable[[Any], T], default: Any = None) -> T:
    """A read-only property of a view, which reads the op's attribute of that name each time."""
    return cast(T, property(lambda op: convert(op.attribute(name, default))))
