"""Reads the text of a compiled HLO module, since jaxlib's bindings give no instruction's shape."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, TypeAlias

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)"
    r"\((?P<operands>.*?)\)(?:, (?P<attributes>.*))?"
)
_ARRAY = re.compile(r"\b(?P<dtype>pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<dims>[\d,]*)\](?:\{(\d+))?")
_NAME = re.compile(r"%([\w.-]+)")


@dataclass(frozen=True)
class Array:
    dtype: str
    element_bytes: float
    dims: tuple[int, ...]
    row_length: int
    """The size of the dimension whose elements are next to each other in memory."""

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> float:
        return self.size * self.element_bytes

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    results: list[Array]
    """A tuple's arrays, flattened. A token has none."""
    operands: list["Instruction"]
    attributes: str
    users: list["Instruction"] = field(default_factory=list, repr=False)

    @property
    def inputs(self) -> list[Array]:
        return [operand.results[0] for operand in self.operands if operand.results]

    def attribute(self, name: str) -> str:
        """A word, a quoted string or a list in braces. Empty if the instruction has none."""
        found = re.search(rf'(?:^|, ){name}=(\{{[^}}]*\}}|"[^"]*"|[^,]*)', self.attributes)
        return found[1].strip('"') if found else ""

    def called(self, *attributes: str) -> list[str]:
        """The names of the computations in those attributes."""
        return [name for each in attributes for name in _NAME.findall(self.attribute(each))]

    def setting(self, key: str) -> Any:
        """The first value of that key at any depth of the JSON in `backend_config`, or None."""
        found = re.search(rf'"{key}":\s*', self.attributes)
        return found and json.JSONDecoder().raw_decode(self.attributes, found.end())[0]


Computation: TypeAlias = list[Instruction]


@dataclass(frozen=True)
class Module:
    entry: Computation
    computations: dict[str, Computation]


def parse(text: str) -> Module:
    entry, computations = None, {}
    current: dict[str, Instruction] | None = None
    for line in text.splitlines():
        if start := _HEADER.match(line):
            header, current = start, {}
        elif current is not None and line.startswith("}"):
            computations[header["name"]] = list(current.values())
            entry = computations[header["name"]] if header["entry"] else entry
            current = None
        elif current is not None and line.strip():
            instruction = _instruction(line, current)
            current[instruction.name] = instruction
    if entry is None:
        raise ValueError("the text is no HLO module: it has no ENTRY computation")
    return Module(entry, computations)


def _instruction(line: str, earlier: dict[str, Instruction]) -> Instruction:
    # To skip a line instead would make the program look faster than it is.
    if not (parts := _INSTRUCTION.fullmatch(line)):
        raise ValueError(f"can't read this HLO instruction: {line.strip()[:200]}")
    operands = [earlier[name] for name in _NAME.findall(parts["operands"])]
    results = [_array(*found) for found in _ARRAY.findall(parts["type"])]
    instruction = Instruction(
        parts["name"], parts["opcode"], results, operands, parts["attributes"] or ""
    )
    for operand in operands:
        operand.users.append(instruction)
    return instruction


def _array(dtype: str, bits: str, sizes: str, minor: str) -> Array:
    dims = tuple(int(size) for size in sizes.split(",") if size)
    return Array(dtype, int(bits or 8) / 8, dims, dims[int(minor)] if minor else 1)
