"""Where chunks pay: they save a tenth of the peak of memory, and cost under 2% of the time."""

from stablehlo_passes.analysis.cost import total
from stablehlo_passes.analysis.tracking import Tracked
from stablehlo_passes.backends.chunks.splitting import Splitting
from stablehlo_passes.composites.cross_entropy import Logits
from stablehlo_passes.errors import Cause, Declined, Reason
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Convolution, CustomCall, Dot, While
from stablehlo_passes.ir.sharding import shard_count
from stablehlo_passes.ir.walks import source_of

_FEWEST_SAVED_BYTES = 1 << 27
_LEAST_SAVING, _MOST_DELAY = 0.1, 0.02


def require_gain(splitting: Splitting, context: PassContext) -> None:
    if text := _lack_of_saving(splitting):
        raise Declined(Reason(text, Cause.NO_GAIN))
    if context.costs.peak_bytes > context.target.memory:
        return  # A delay is better than running out of memory.
    b, logits = context.rewriter, splitting.logits
    seconds = total(context.costs.whole())
    with b.tentatively():
        b.insert_after(logits.ops[-1])
        replacements = dict(zip(logits.outputs, splitting.build(b), strict=True))
        change = context.costs.change(replacements, b.created)
    if (delay := change.added - change.removed) > _MOST_DELAY * seconds:
        text = f"chunks would save memory, but add {delay / (seconds or delay):.0%} to the time"
        raise Declined(Reason(text, Cause.NO_GAIN))


def _lack_of_saving(splitting: Splitting) -> str | None:
    """The figures are for one device, on which all tensors are taken to be sharded alike."""
    logits, plan, chunks = splitting.logits, splitting.plan, splitting.chunks
    share, product = 1 / shard_count(splitting.axes), logits.product
    whole = share * product.result.type.nbytes
    sums = [x.value for x in plan.outputs if not x.places]
    # The sum of the chunks' gradients is in f32, where the whole one may have been narrower.
    widened = sum(_bytes_in_f32(x) - x.type.nbytes for x in sums)
    copied = share * sum(x.value.type.nbytes for x in plan.inputs if _is_copied(x, logits))
    # A chunk's results exist beside the whole ones, to which they are then added or written.
    by_rows = share * sum(x.value.type.nbytes for x in plan.outputs if x.places)
    results = sum(map(_bytes_in_f32, sums)) + by_rows / chunks
    saved = whole * (1 - 1 / chunks) - results - widened - copied
    if saved <= 0:
        return "a chunk's results and operands would take the memory that the logits save"
    has_gradient = any(isinstance(op, Dot) for op in logits.ops[1:])
    earlier = [op for op in product.block.ops if op.precedes(product)] if has_gradient else []
    peak = whole + share * sum(map(_stored_bytes, earlier))
    if saved < max(_FEWEST_SAVED_BYTES, _LEAST_SAVING * peak):
        return "the logits are too small a part of the memory for chunks to pay"
    return None


def _bytes_in_f32(value: Value) -> int:
    return max(value.type.nbytes, 4 * value.type.size)


def _is_copied(x: Tracked, logits: Logits) -> bool:
    """Whether the loop needs a large operand in a buffer that XLA would have done without.

    One that lacks some rows is padded. One that ordinary ops make would have been fused away.
    """
    if not x.places or x.value in logits.product.operands:
        return False
    op = source_of(x.value, ("reshape",)).producer
    return x.has_window or (op is not None and not _stored_bytes(op))


def _stored_bytes(op: Op) -> int:
    """What a forward pass keeps for its gradient is about what its large kernels give."""
    if not isinstance(op, Dot | Convolution | CustomCall | While):
        return 0
    kept = (
        x for n, x in enumerate(op.results) if not (isinstance(op, While) and op.is_invariant(n))
    )
    return sum(x.type.nbytes for x in kept if x.is_static)
