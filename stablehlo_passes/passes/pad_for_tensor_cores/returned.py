"""Aligns a large result that is returned, such as logits, without holding it twice.

XLA writes an unpadded product straight into the caller's buffer. A padded one doesn't fit there, so
it would be computed whole in temporary memory, and then copied. Instead the product, and the ops
that read it, run in a loop that fills the caller's buffer a piece at a time:

- If those ops treat each column by itself, a piece is an aligned number of columns, and the last
  overlaps the one before. Nothing is padded, so the weight is not copied either.
- Otherwise, as for a softmax, the product is padded, and a piece is some of its rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from stablehlo_passes.analysis.axes import Axis
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.rows import RowPlan, plan_rows
from stablehlo_passes.analysis.tracking import Place
from stablehlo_passes.backends.chunks.loop import chunk_size, in_chunks
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Op, Rewriter, Value, traits, walls
from stablehlo_passes.ir.effects import is_pure
from stablehlo_passes.ir.ops import Constant, Dot, Product
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.ir.precision import uses_tf32
from stablehlo_passes.ir.types import round_up
from stablehlo_passes.ir.walks import reach, source_of
from stablehlo_passes.passes.pad_for_tensor_cores.planning import WIDE_MULTIPLE, Plan, Planner
from stablehlo_passes.passes.pad_for_tensor_cores.sides import LHS, RESULT

_FEWEST_BYTES = 1 << 26
_MOST_PIECES = 16
_NARROWEST_PIECE = 1024
"""Columns or rows. A narrower product would not fill the GPU."""
_MOST_OPS = 200
"""The bound keeps the search from running through a whole model."""


@dataclass(frozen=True)
class Pieces:
    plan: RowPlan
    size: int
    later: list[Op]
    """The ops between the plan's outputs and the return."""

    def build(self, rewriter: Rewriter) -> None:
        end = self.plan.steps[-1].op.block.ops[-1]
        rewriter.insert_before(end)
        results = in_chunks(rewriter, self.plan, self.size)
        rewriter.move_before(self.later, end)
        pairs = zip(self.plan.outputs, results, strict=True)
        rewriter.replace_values({part.value: result for part, result in pairs})


def dims_to_split(op: Product, padding: Plan, planner: Planner, target: Target) -> list[int]:
    """Those of a large result that grows with its weight, but for any that is sharded."""
    if not planner.only_profitable or not isinstance(op, Dot):
        return []
    # Without Triton's products XLA pads half precision itself, and so has the copy anyway.
    if op.result.type.nbytes < _FEWEST_BYTES or not (target.triton_gemm or uses_tf32(op)):
        return []
    # A weight's gradient is a large result too, but its operand is padded already.
    grown = (op.rhs if x.dims[LHS] is None else op.lhs for x in padding if not x.is_contracted)
    if not any(map(_is_weight, grown)):
        return []
    return [dim for dim in range(op.result.rank) if not planner.shardings.splits(op.result, [dim])]


def pieces_of_columns(op: Product, padding: Plan, dims: list[int]) -> Pieces | None:
    """For the original product, if all that is odd is one long side of its weight."""
    side, *others = padding
    dim = side.dims[RESULT]
    if others or dim is None or dim not in dims or side.size < _MOST_PIECES * _NARROWEST_PIECE:
        return None
    return _pieces(op, dim, round_up(chunk_size(side.size, _MOST_PIECES), WIDE_MULTIPLE))


def pieces_of_rows(padded: Op, padding: Plan, dims: Iterable[int]) -> Pieces | None:
    shape = padded.result.shape
    grown = {side.dims[RESULT] for side in padding}
    dim = max((dim for dim in dims if dim not in grown), key=shape.__getitem__, default=None)
    if dim is None:
        return None
    rows = padded.result.type.size // max(shape[each] for each in grown if each is not None)
    size = chunk_size(shape[dim], min(max(rows // _NARROWEST_PIECE, 4), _MOST_PIECES))
    # The rows may be the innermost dimension, which must stay aligned.
    size = round_up(size, 8) if dim == len(shape) - 1 else size
    return _pieces(padded, dim, size) if size < shape[dim] else None


def _pieces(product: Op, dim: int, size: int) -> Pieces | None:
    """None unless a tensor about as large as the product's result is returned."""

    def is_large(value: Value) -> bool:
        return 2 * value.type.size > product.result.type.size

    tail = _ops_until_the_return(product)
    large = {x for op in tail for x in op.results if is_large(x)}
    inside: set[Op] = set()
    for op in reversed(tail):
        users = (user for x in op.results for user in x.users)
        if not large.isdisjoint((*op.operands, *op.results)) or not inside.isdisjoint(users):
            inside.add(op)
    ops = [op for op in tail if op in inside]
    outputs = [x for op in ops for x in op.results if not inside.issuperset(x.users)]
    if large.isdisjoint(outputs) or walls.reasons(tail):
        return None
    rows = Place(Axis(product.result.shape[dim], "rows"), dim)
    try:
        plan = plan_rows(ops, rows, outputs, ConstantValues())
    except Declined:
        return None
    if any(step.is_sum for step in plan.steps):  # In pieces it would be rounded differently.
        return None
    return Pieces(plan, size, [op for op in tail if op not in inside])


def _ops_until_the_return(product: Op) -> list[Op]:
    """The product and all that depends on it, in order. Empty if the model goes on after it."""
    found = reach([product], lambda op: (user for x in op.results for user in x.users), _MOST_OPS)
    later = [op for op in found[1:] if op.name not in ("func.return", "sdy.return")]
    are_plain = all(op.block == product.block and op.is_static and is_pure(op) for op in later)
    if not are_plain or len(found) >= _MOST_OPS or any(isinstance(op, Product) for op in later):
        return []
    return sorted([product, *later], key=in_block_order)


def _is_weight(value: Value) -> bool:
    op = source_of(value, (*traits.VIEWS, "convert")).producer
    return op is None or isinstance(op, Constant)
