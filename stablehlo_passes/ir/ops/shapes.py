"""Ops that move elements, or leave them where they are."""

from stablehlo_passes.ir.graph import Op, Value
from stablehlo_passes.ir.ops.names import Dims, from_attribute, in_stablehlo


class Reshape(Op, names=in_stablehlo("reshape")):
    pass


class Transpose(Op, names=in_stablehlo("transpose")):
    permutation: Dims = from_attribute("permutation", tuple)
    """For each dimension of the result, the operand's."""


class Broadcast(Op, names=in_stablehlo("broadcast_in_dim")):
    dims: Dims = from_attribute("broadcast_dimensions", tuple)
    """For each dimension of the operand, the result's."""


class Reverse(Op, names=in_stablehlo("reverse")):
    dims: Dims = from_attribute("dimensions", tuple)


class Slice(Op, names=in_stablehlo("slice")):
    starts: Dims = from_attribute("start_indices", tuple)
    limits: Dims = from_attribute("limit_indices", tuple)
    strides: Dims = from_attribute("strides", tuple)


class Pad(Op, names=in_stablehlo("pad")):
    low: Dims = from_attribute("edge_padding_low", tuple)
    high: Dims = from_attribute("edge_padding_high", tuple)
    interior: Dims = from_attribute("interior_padding", tuple)

    @property
    def fill(self) -> Value:
        return self.operands[1]


class Barrier(Op, names=in_stablehlo("optimization_barrier")):
    pass


class ShardingConstraint(Op, names=("sdy.sharding_constraint",)):
    pass
