"""Keep XLA from merging large products that share an operand, such as those for q, k and v.

    x @ wq, x @ wk, x @ wv  ->  split(x @ concatenate(wq, wk, wv))          what XLA would do

That helps products that are too small to fill the GPU. For large ones it only adds copies: the
split, and a concatenation of the three cotangents in the gradient. And cuBLAS can no longer add
the biases. A barrier on each product's operands hides that they are shared, and moves no data.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from stablehlo_passes.framework.passes import Pass, PassContext, Tuning, option
from stablehlo_passes.ir import Block, Value, traits
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.ops import Dims, Dot


@dataclass(frozen=True)
class SeparateProducts(Pass):
    """Keep XLA from merging large products that share an operand, which would add copies."""

    name = "separate-products"
    exact = True
    tuned_by = Tuning()

    min_operations: float = option(2e9, "leave smaller products to be merged", minimum=0)

    def run(self, context: PassContext) -> None:
        sharing: dict[tuple[Block, Value, int], list[Dot]] = defaultdict(list)
        for op in ops_outside_own_decompositions(context.module):
            if isinstance(op, Dot) and op.is_static and self._is_large(op, context):
                for operand, dims in zip(op.operands, op.contracted_dims, strict=True):
                    sharing[op.block, _source(operand), _size(operand, dims)].append(op)

        separate = (op for group in sharing.values() for op in group[1:] if op is not group[0])
        for op in dict.fromkeys(separate):
            with context.attempt(op):
                op.require_no_wall()
                b, operands = context.rewriter, op.operands
                barrier = b.create(
                    "stablehlo.optimization_barrier", operands, [x.type for x in operands]
                )
                for position, result in enumerate(barrier.results):
                    b.set_operand(op, position, result)
                context.rewritten(
                    "kept a product apart from another of the same operand", op.source
                )

    def _is_large(self, op: Dot, context: PassContext) -> bool:
        operations = 2 * op.result.type.size * _size(op.lhs, op.dims.lhs_contracting)
        return (
            not op.dims.lhs_batch and operations >= self.min_operations * context.module.partitions
        )


def _size(value: Value, dims: Dims) -> int:
    return math.prod(value.shape[dim] for dim in dims)


def _source(value: Value) -> Value:
    while (op := value.producer) and op.short_name in traits.VIEWS:
        value = op.operand
    return value
