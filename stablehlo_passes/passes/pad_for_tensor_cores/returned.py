"""Aligns a large f32 result that is returned, such as logits, without holding it twice.

Padded, it would be computed whole and then copied without the padding. XLA pads half precision
itself, and so has that copy anyway. In f32 it would be new. So there the product is computed in
pieces of an aligned width, of which the last overlaps the one before.
"""

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.rows import RowPlan, Rows, plan_rows
from stablehlo_passes.backends.chunks.loop import chunk_size, in_chunks
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Rewriter, Value, traits
from stablehlo_passes.ir.ops import Constant, Dot, Elementwise, Product
from stablehlo_passes.ir.producers import source_of
from stablehlo_passes.ir.types import F32, round_up
from stablehlo_passes.passes.pad_for_tensor_cores.planning import Plan
from stablehlo_passes.passes.pad_for_tensor_cores.profit import WIDE_MULTIPLE
from stablehlo_passes.passes.pad_for_tensor_cores.sides import LHS, RESULT

_FEWEST_BYTES = 1 << 27
_FEWEST_COLUMNS = 1 << 14
_PIECES = 16


def pieces_for(op: Product, padding: Plan) -> RowPlan | None:
    """None unless only the result's one long side is odd, and the result is returned."""
    (side, *others), is_large = padding, op.result.type.nbytes >= _FEWEST_BYTES
    dim = side.dims[RESULT]
    if not isinstance(op, Dot) or op.lhs.dtype != F32 or op.module.partitions > 1:
        return None
    if others or dim is None or not is_large or side.size < _FEWEST_COLUMNS:
        return None
    # A weight's gradient is such a result too, but its operand is padded already.
    if not _is_weight(op.lhs if side.dims[LHS] is not None else op.rhs):
        return None
    ops: list[Op] = [op]
    while (user := ops[-1].result.sole_user) and user.block == op.block and _only_passes_on(user):
        ops.append(user)
    if user is None or user.name != "func.return":
        return None
    try:
        return plan_rows(ops, Rows(dim, 0, side.size), ops[-1].results, ConstantValues())
    except Declined:
        return None


def compute_in_pieces(pieces: RowPlan, rewriter: Rewriter) -> int:
    """Gives their width."""
    last = pieces.steps[-1].op
    width = round_up(chunk_size(pieces.total, _PIECES), WIDE_MULTIPLE)
    rewriter.insert_before(last)
    rewriter.replace(last, *in_chunks(rewriter, pieces, width))
    return width


def _is_weight(value: Value) -> bool:
    op = source_of(value, (*traits.VIEWS, "convert")).producer
    return op is None or isinstance(op, Constant)


def _only_passes_on(op: Op) -> bool:
    return (isinstance(op, Elementwise) or op.short_name in traits.VIEWS) and not op.wall
