"""Where chunks pay: they save a tenth of the peak of memory, and cost under 1% of the time."""

import math
from collections.abc import Iterator

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.rows import Part, RowPlan
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends.chunks.splitting import Splitting, sharded_tokens
from stablehlo_passes.composites.cross_entropy import Logits
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Compare, Convolution, CustomCall, Dot, While
from stablehlo_passes.ir.sharding import shard_count
from stablehlo_passes.ir.walks import source_of

_FEWEST_TOKENS = 1024
"""In a chunk. With fewer, reading the weight and adding to its gradient outlast the products."""
_FEWEST_SAVED_BYTES = 1 << 27
_LEAST_SAVING, _MOST_DELAY = 0.1, 0.01
_BYTES_PER_SECOND, _OPERATIONS_PER_SECOND = 3.4e12, 650e12
_SECONDS_PER_CHUNK = 12e-6
"""For launching its half a dozen kernels."""


def local_tokens(logits: Logits, shardings: Shardings) -> int:
    axes = [axis for each in sharded_tokens(logits, shardings)[1].values() for axis in each]
    return logits.tokens // shard_count(axes)


def obstacles(logits: Logits, shardings: Shardings, chunks: int) -> Iterator[str]:
    """The figures are for one device, on which all tensors are taken to be sharded alike."""
    if (tokens := local_tokens(logits, shardings)) < chunks * _FEWEST_TOKENS:
        yield f"with {tokens} tokens on a device, chunks would be too small to run at full speed"
        return
    share, product = tokens / logits.tokens, logits.product
    whole = share * product.result.type.nbytes
    plan = Splitting.of(logits, chunks, shardings).plan
    sums = [x for x, rows in plan.outputs if rows is None]
    # The sum of the chunks' gradients is in f32, where the whole one may have been narrower.
    widened = sum(_bytes_in_f32(x) - x.type.nbytes for x in sums)
    copied = share * sum(x.value.type.nbytes for x in plan.inputs if _is_copied(x, plan, logits))
    # A chunk's results exist beside the whole ones, to which they are then added or written.
    by_rows = share * sum(x.type.nbytes for x, rows in plan.outputs if rows)
    results = sum(map(_bytes_in_f32, sums)) + by_rows / chunks
    saved = whole * (1 - 1 / chunks) - results - widened - copied
    if saved <= 0:
        yield "a chunk's results and operands would take the memory that the logits save"
        return
    has_gradient = any(isinstance(op, Dot) for op in logits.ops[1:])
    earlier = [op for op in product.block.ops if op.precedes(product)] if has_gradient else []
    peak = whole + share * sum(map(_stored_bytes, earlier))
    if saved < max(_FEWEST_SAVED_BYTES, _LEAST_SAVING * peak):
        yield "the logits are too small a part of the memory for chunks to pay"
        return

    delay = (widened + 2 * copied) / _BYTES_PER_SECOND + chunks * _SECONDS_PER_CHUNK
    operations = share * sum(map(_operations, product.module.body.walk()))
    if delay > _MOST_DELAY * operations / _OPERATIONS_PER_SECOND:
        yield "chunks would save memory, but cost over 1% of the time"


def _bytes_in_f32(value: Value) -> int:
    return max(value.type.nbytes, 4 * value.type.size)


def _is_copied(part: Part, plan: RowPlan, logits: Logits) -> bool:
    """Whether the loop needs a large operand in a buffer that XLA would have done without.

    One that lacks some rows is padded. One that ordinary ops make would have been fused away.
    """
    value, rows = part
    if rows is None or value in logits.product.operands:
        return False
    op = source_of(value, ("reshape",)).producer
    return rows.count < plan.total or (op is not None and not _stored_bytes(op))


def _stored_bytes(op: Op) -> int:
    """What a forward pass keeps for its gradient is about what its large kernels give."""
    if not isinstance(op, Dot | Convolution | CustomCall | While):
        return 0
    kept = (
        x for n, x in enumerate(op.results) if not (isinstance(op, While) and op.is_invariant(n))
    )
    return sum(x.type.nbytes for x in kept if x.is_static)


def _operations(op: Op) -> float:
    """As many as take its time in half precision."""
    if not isinstance(op, Dot | Convolution) or not op.is_static:
        return 0
    depth = math.prod(op.rhs.shape[dim] for dim in op.contracted_dims[1])
    repeats = math.prod(_iterations(loop) for loop in op.ancestors() if isinstance(loop, While))
    return repeats * depth * op.result.type.size * op.lhs.dtype.itemsize


def _iterations(loop: While) -> float:
    """Those of a `scan`, which counts from zero to a constant. One for any other loop."""
    test: Value = loop.regions[0].returned[0]
    if isinstance(test.producer, Compare) and test.producer.direction == "LT":
        return ConstantValues().splat(test.producer.operands[1]) or 1
    return 1
