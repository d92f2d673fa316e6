"""Subtract a norm's mean again in the backward pass, instead of storing the centered tensor.

    d_scale = sum((x - mean) * dy)

XLA:CPU stores x - mean for this one sum, although the rest of the gradient keeps x too. Writing it
is slow, since each call gets fresh memory from the system. A subtraction that only the sum reads
is fused into the sum. A barrier on the small mean keeps XLA from merging it with the first.
"""

from dataclasses import dataclass

from stablehlo_passes.analysis.cost import Change
from stablehlo_passes.analysis.pricing.rates import CPU
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Op, Value, walls
from stablehlo_passes.ir.ops import Broadcast, Elementwise, Reduce
from stablehlo_passes.ir.types import F32
from stablehlo_passes.ir.walks import uses_after

_FEWEST_ELEMENTS, _LEAST_REPEATS = 1 << 16, 16
"""A smaller tensor costs less than the further kernel, and a larger mean as much as it saves."""


@dataclass(frozen=True)
class RepeatCentering(Rule[Elementwise]):
    """Subtract a norm's mean again for its gradient, instead of storing the result, for a CPU."""

    name = "repeat-centering"
    gain = Gain("{count} centered tensor{s} no longer stored")
    exact = False  # XLA may order the fused sum differently.
    root = Elementwise

    def is_candidate(self, op: Elementwise) -> bool:
        if op.short_name != "subtract" or op.result.element_type != F32 or not op.is_static:
            return False
        size, repeated = op.result.type.size, walls.before_annotations(op.operands[1]).producer
        return (
            isinstance(repeated, Broadcast)
            and repeated.operand.type.size * _LEAST_REPEATS <= size
            and (size >= _FEWEST_ELEMENTS or not self.only_profitable)
        )

    def rewrite(self, op: Elementwise, context: PassContext) -> Rewrite | None:
        b, (x, means), centered = context.rewriter, op.operands, op.result
        repeated, users = walls.before_annotations(means).producer, _readers(centered)
        products = list(filter(_is_summed_product, users))
        # An x that is reduced, as for its mean, is in memory anyway.
        is_stored = any(isinstance(user, Reduce) for user in _readers(walls.before_annotations(x)))
        if not (is_stored and len(users) == 2 and len(products) == 1 and repeated):
            return None
        [product] = products
        if product.block != op.block:  # XLA would repeat it in each turn of a loop.
            return None
        others = [
            each for each in product.operands if walls.before_annotations(each) is not centered
        ]
        decline_if_any(walls.between([x, repeated.operand, *others], product.results))
        if repeated.operand.is_partial_sum or x.is_partial_sum:
            return None  # Behind a barrier, XLA would add it up twice.
        placed = (x, centered, *product.operands, product.result)
        for dim in range(x.rank):
            if len({frozenset(context.shardings.axes(each, [dim])) for each in placed}) > 1:
                raise Declined("the norm's input and its gradient are sharded differently")
        b.insert_before(product)
        again = b.clone(op, [x, b.clone(repeated, b.barrier(repeated.operand)).result]).result
        new = b.clone(product, [each if each in others else again for each in product.operands])
        stored = Change(2 * centered.type.nbytes / CPU.bytes_per_second, 0)
        text = f"subtracted the mean from {x.type} again"
        return Rewrite(text, new.result, old=product.result, unseen=stored)


def _readers(value: Value) -> set[Op]:
    return {user for user, _ in uses_after(value, walls.is_annotation)}


def _is_summed_product(op: Op) -> bool:
    return op.short_name == "multiply" and isinstance(walls.sole_reader(op.result), Reduce)
