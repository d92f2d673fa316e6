"""Ops that move elements, or leave them where they are."""

from stablehlo_passes.ir.graph import Op, Value
from stablehlo_passes.ir.ops.names import Dims, in_stablehlo


class Reshape(Op, names=in_stablehlo("reshape")):
    pass


class Transpose(Op, names=in_stablehlo("transpose")):
    @property
    def permutation(self) -> Dims:
        """For each dimension of the result, the operand's."""
        return tuple(self.attribute("permutation"))


class Broadcast(Op, names=in_stablehlo("broadcast_in_dim")):
    @property
    def dims(self) -> Dims:
        """For each dimension of the operand, the result's."""
        return tuple(self.attribute("broadcast_dimensions"))


class Reverse(Op, names=in_stablehlo("reverse")):
    @property
    def dims(self) -> Dims:
        return tuple(self.attribute("dimensions"))


class Slice(Op, names=in_stablehlo("slice")):
    @property
    def starts(self) -> Dims:
        return tuple(self.attribute("start_indices"))

    @property
    def limits(self) -> Dims:
        return tuple(self.attribute("limit_indices"))

    @property
    def strides(self) -> Dims:
        return tuple(self.attribute("strides"))


class Pad(Op, names=in_stablehlo("pad")):
    @property
    def fill(self) -> Value:
        return self.operands[1]

    @property
    def low(self) -> Dims:
        return tuple(self.attribute("edge_padding_low"))

    @property
    def high(self) -> Dims:
        return tuple(self.attribute("edge_padding_high"))

    @property
    def interior(self) -> Dims:
        return tuple(self.attribute("interior_padding"))


class Barrier(Op, names=in_stablehlo("optimization_barrier")):
    pass


class ShardingConstraint(Op, names=("sdy.sharding_constraint",)):
    pass
