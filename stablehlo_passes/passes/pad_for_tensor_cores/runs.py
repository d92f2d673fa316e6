"""Builds, for the cost model alone, the padded form of products that each feed the next.

A product that is padded by itself needs a copy before it and one after it. Inside a run those
copies vanish, so a run can pay although none of its products would.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Rewriter, Value
from stablehlo_passes.ir.ops import Dims, Product
from stablehlo_passes.passes.pad_for_tensor_cores.operands import PaddedOperands
from stablehlo_passes.passes.pad_for_tensor_cores.planning import Planner
from stablehlo_passes.passes.pad_for_tensor_cores.sides import LHS, RESULT, RHS, padded_shapes

_LONGEST = 4
"""The rest of a longer run starts from a padded tensor, and is priced when its turn comes."""


class Run(NamedTuple):
    products: list[Product]
    result: Value
    """Stands for that of the last product."""


def runs_from(
    op: Product, shapes: list[Dims], planner: Planner, operands: PaddedOperands, b: Rewriter
) -> Iterator[Run]:
    """`op` alone, then with the next product, and so on. `shapes` are its padded ones."""
    products, lhs = [op], operands.preview(op, LHS, shapes[LHS])
    with suppress(Declined):
        while len(products) <= _LONGEST:
            inputs = [lhs, operands.preview(op, RHS, shapes[RHS])]
            padded = b.clone(op, inputs, [op.result.type.with_shape(shapes[RESULT])]).result
            yield Run(products, b.slice_to(padded, op.result.shape))
            value, lhs = operands.preview_after(op.result, padded)
            user = value.sole_user
            if not isinstance(user, Product) or user.lhs != value or user.block != op.block:
                return
            if lhs.shape == value.shape or not planner.has_odd_side(user):
                return
            op, products = user, [*products, user]
            shapes = padded_shapes(op, planner.plan(op))
            if shapes[LHS] != lhs.shape:
                return
