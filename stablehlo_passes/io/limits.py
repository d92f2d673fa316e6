"""Refuses the inputs on which MLIR or XLA would overflow their stacks or never finish."""

import graphlib
import re

import numpy as np

from stablehlo_passes.errors import InputError
from stablehlo_passes.ir.graph import Module, Op
from stablehlo_passes.ir.ops import Function, called_function

MAX_BRACKET_DEPTH = 1000
MAX_REGION_DEPTH = 100
MAX_LOCATION_DEPTH = 5000
MAX_ALIAS_EXPANSION = 100_000
MAX_CALL_DEPTH = 1000
MAX_INLINED_OPS = 1_000_000

_NO_STRUCTURE = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"?|//[^\n]*+|->')
"""Strings, comments and arrows. An unclosed string matches too, or each escaped quote in it would
start another search."""
_DEFINITION = re.compile(rb"([#!][\w$.-]++)\s*+=")
_END_OF_DEFINITION = re.compile(rb"\n[^\S\n]*+(?:module|func\.|[(%])")
_ALIAS = re.compile(rb"[#!][\w$.-]++")
_OPENERS, _CLOSERS = b"([{<", b")]}>"


def check_text(text: bytes, name: str) -> None:
    skeleton = _NO_STRUCTURE.sub(b" ", text)
    if _depth(skeleton, _OPENERS, _CLOSERS) > MAX_BRACKET_DEPTH:
        raise InputError(f"{name}: error: brackets are nested over {MAX_BRACKET_DEPTH:,} deep")
    # Braces also surround the module, the function and the innermost op's attributes.
    if _depth(skeleton, b"{", b"}") > MAX_REGION_DEPTH + 3:
        raise InputError(f"{name}: error: regions are nested over {MAX_REGION_DEPTH} deep")
    _check_aliases(skeleton, name)


def ends_inside_brackets(text: bytes) -> bool:
    skeleton = _NO_STRUCTURE.sub(b" ", text)
    return skeleton.count(b"{") > skeleton.count(b"}")


def _depth(skeleton: bytes, openers: bytes, closers: bytes) -> int:
    brackets = skeleton.translate(None, bytes(set(range(256)) - {*openers, *closers}))
    steps = np.where(np.isin(np.frombuffer(brackets, np.uint8), list(openers)), 1, -1)
    depths = np.cumsum(steps)
    # A `>` that closes nothing must not hide later depth.
    return int(np.max(depths - np.minimum(np.minimum.accumulate(depths), 0), initial=0))


def _check_aliases(skeleton: bytes, name: str) -> None:
    """Aliases nest what they name with no deep brackets, and can double it at each step."""
    pieces = _DEFINITION.split(skeleton)
    depths: dict[bytes, int] = {}
    sizes: dict[bytes, int] = {}
    for alias, rest in zip(pieces[1::2], pieces[2::2], strict=True):
        body = _END_OF_DEFINITION.split(rest, maxsplit=1)[0].lstrip()
        parts = [part for part in _ALIAS.findall(body) if part in depths]
        is_location = body.startswith(b"loc")
        own_depth = sum(map(body.count, _OPENERS)) - is_location
        depths[alias] = max(map(depths.__getitem__, parts), default=0) + own_depth
        sizes[alias] = 1 + sum(map(sizes.__getitem__, parts))
        kind = "locations" if is_location else "attributes or types"
        limit = MAX_LOCATION_DEPTH if is_location else MAX_BRACKET_DEPTH
        if parts and depths[alias] > limit:
            raise InputError(f"{name}: error: {kind} are nested over {limit:,} deep")
        if sizes[alias] > MAX_ALIAS_EXPANSION:
            raise InputError(
                f"{name}: error: {alias.decode()} stands for over {MAX_ALIAS_EXPANSION:,} {kind}"
            )


def check_order(module: Module) -> None:
    """MLIR lets values form a cycle outside functions, and inside unknown ops."""
    defined: set[Op | None] = {None}
    for op in module.body.walk():
        is_early = any(operand.producer not in defined for operand in op.operands)
        users = (user for result in op.results for user in result.users)
        if is_early or (op.regions and any(op in user.ancestors() for user in users)):
            place = op.source or module.name
            raise InputError(f"{place}: error: {op} uses a value before it is defined")
        defined.add(op)


def check_calls(module: Module) -> dict[str, list[Op]]:
    """Refuse what can't be inlined. Gives each function's calls and composites, callees first."""
    bodies = {
        name: function.body.walk()
        for name, function in module.symbols.items()
        if isinstance(function, Function) and function.regions
    }
    calls = {
        name: [op for op in body if called_function(op) in bodies] for name, body in bodies.items()
    }
    callees = {name: list(map(called_function, made)) for name, made in calls.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as cycle:
        raise InputError(f"@{cycle.args[1][0]} calls itself, which XLA can't compile") from None
    depths: dict[str, int] = {}
    regions: dict[str, int] = {}
    added: dict[str, int] = {}
    for name in order:
        depths[name] = 1 + max((depths[callee] for callee in callees[name]), default=0)
        if depths[name] > MAX_CALL_DEPTH:
            raise InputError(f"calls are nested over {MAX_CALL_DEPTH:,} deep")
        around = (_regions_around(call) + regions[called_function(call)] for call in calls[name])
        regions[name] = max(around, default=0)
        if regions[name] > MAX_REGION_DEPTH:
            raise InputError(f"through calls, regions are nested over {MAX_REGION_DEPTH} deep")
        added[name] = sum(len(bodies[callee]) + added[callee] for callee in callees[name])
    if sum(added.values()) > MAX_INLINED_OPS:
        raise InputError(f"inlining the module's calls would add over {MAX_INLINED_OPS:,} ops")
    return {name: calls[name] for name in order}


def _regions_around(op: Op) -> int:
    return sum(not isinstance(ancestor, Function) for ancestor in op.ancestors())
