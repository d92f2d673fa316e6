"""Attributes to and from plain Python values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxlib.mlir import ir as mlir

from stablehlo_passes.ir import constants
from stablehlo_passes.ir.types import TensorType

_ENUM = re.compile(r"#\w+<\w+ (\w+)>")


@dataclass(frozen=True)
class Assembly:
    """An attribute given as MLIR text, such as `2 : i32`."""

    text: str


def lookup(op: Any, name: str) -> Any:
    """A raw op's raw attribute, or None. A complex tensor, which has no handle, is `Assembly`."""
    try:
        return op.attributes[name]
    except KeyError:
        return None
    except TypeError:
        return Assembly(str(op.attributes[op.attributes.keys().index(name)]))


def decode(attribute: Any) -> Any:
    """Lists become tuples, and enums and symbols their names. Anything unknown is `Assembly`."""
    match attribute:
        case Assembly():
            return attribute
        case mlir.BoolAttr() | mlir.IntegerAttr() | mlir.FloatAttr() | mlir.FlatSymbolRefAttr():
            return attribute.value
        case mlir.StringAttr():
            return attribute.value_bytes.decode(errors="surrogateescape")
        case mlir.UnitAttr():
            return True
        case mlir.DenseI64ArrayAttr() | mlir.DenseI32ArrayAttr() | mlir.DenseBoolArrayAttr():
            return tuple(attribute)
        case mlir.DenseElementsAttr() if (array := constants.read_attribute(attribute)) is not None:
            return array
        case mlir.ArrayAttr():
            return tuple(decode(element) for element in attribute)
        case mlir.DictAttr():
            entries = (attribute[index] for index in range(len(attribute)))
            return {entry.name: decode(entry.attr) for entry in entries}
    text = str(attribute)
    return enum[1] if (enum := _ENUM.fullmatch(text)) else Assembly(text)


def encode(value: Any, context: Any) -> Any:
    """A tuple becomes an `array<i64>`, a list an array of attributes, and a float an f64."""
    match value:
        case mlir.Attribute():
            return value
        case Assembly():
            return mlir.Attribute.parse(value.text, context)
        case bool():
            return mlir.BoolAttr.get(value, context)
        case int():
            return mlir.IntegerAttr.get(mlir.IntegerType.get_signless(64, context), value)
        case float():
            f64 = mlir.F64Type.get(context)
            return mlir.FloatAttr.get(f64, value, loc=mlir.Location.unknown(context))
        case str():
            return mlir.StringAttr.get(value, context)
        case tuple():
            return mlir.DenseI64ArrayAttr.get([int(element) for element in value], context)
        case list():
            return mlir.ArrayAttr.get([encode(element, context) for element in value], context)
        case np.ndarray():
            return constants.write(value, context)
        case Mapping():
            entries = {name: encode(entry, context) for name, entry in value.items()}
            return mlir.DictAttr.get(entries, context)
    raise TypeError(f"no attribute can hold {value!r}")


def symbol(name: str) -> Assembly:
    return Assembly(f'@"{name}"')


def layout(minor_to_major: Sequence[int]) -> Assembly:
    return Assembly(f"dense<{list(minor_to_major)}> : tensor<{len(minor_to_major)}xindex>")


def row_major(tensor: TensorType) -> Assembly:
    return layout(range(len(tensor.shape))[::-1])


def float32(number: float) -> Assembly:
    return Assembly(f"0x{np.float32(number).view(np.uint32):08X} : f32")
