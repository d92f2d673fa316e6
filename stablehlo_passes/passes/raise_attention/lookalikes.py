"""Finds the attention that can't even be traced, so that it gets a remark too."""

from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Dot, Elementwise, Reduce
from stablehlo_passes.passes.raise_attention import reasons
from stablehlo_passes.passes.raise_attention.logits import MAX_OPS_SEARCHED, paths_to

_MOVES = ("transpose", "reshape", "dynamic_reshape", "sdy.sharding_constraint")
_EDITS = ("concatenate", "dynamic_update_slice", "pad", "scatter", "slice")


def find_lookalike(exponential: Op) -> tuple[Dot, str] | None:
    """For a summed exponential between two batched products: the first, and what is in the way."""
    path = next((p for p in paths_to(exponential, _carriers) if _is_batched(p.product)), None)
    if path is None:
        return None
    users = _users(exponential.result)
    is_summed = any(isinstance(op, Reduce) and op.combiner == "add" for op in users)
    if not is_summed or not any(map(_is_batched, users)):
        return None
    if not all(op.is_static for op in (path.product, *path.inputs)):
        return path.product, "the shapes are symbolic, and fused attention needs static ones"
    for op in path.inputs:
        if op.short_name in _EDITS:
            return path.product, reasons.unknown_step(op)
    if not all(x.type.size for x in path.product.operands):
        return None
    return path.product, "the exponentials are changed before they are summed; mask the scores"


def _is_batched(op: Op) -> bool:
    return isinstance(op, Dot) and bool(op.dims.lhs_batch)


def _carriers(op: Op) -> list[Value]:
    return op.operands if isinstance(op, Elementwise) or op.short_name in _MOVES + _EDITS else []


def _users(value: Value) -> set[Op]:
    """Direct ones, and those behind ops that carry the value on."""
    found: set[Op] = set()
    pending = value.users
    while pending and len(found) < MAX_OPS_SEARCHED:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += op.result.users if _carriers(op) else []
    return found
