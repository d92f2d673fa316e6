"""Reductions and pooling."""

from dataclasses import dataclass

from stablehlo_passes.ir.graph import Block, Op, Value
from stablehlo_passes.ir.ops.names import Dims, from_attribute, in_stablehlo


def combiner_of(body: Block) -> str | None:
    """`add` for a region that returns the sum of its two arguments, and so on."""
    ops = body.ops
    if len(ops) != 2 or len(body.arguments) != 2 or body.returned != list(ops[0].results):
        return None
    return ops[0].short_name if ops[0].operands == body.arguments else None


class Reduce(Op, names=in_stablehlo("reduce")):
    dims: Dims = from_attribute("dimensions", tuple)

    @property
    def init(self) -> Value:
        return self.operands[len(self.results)]

    @property
    def combiner(self) -> str | None:
        return combiner_of(self.regions[0])


@dataclass(frozen=True)
class PoolWindow:
    """Every field has one entry for each dimension of the operand."""

    shape: Dims
    strides: Dims
    low: Dims
    high: Dims
    base_dilation: Dims
    dilation: Dims


class Pooling(Op):
    @property
    def window(self) -> PoolWindow:
        rank = self.operand.rank
        padding = self.attribute("padding")
        pairs = [(0, 0)] * rank if padding is None else padding.tolist()
        return PoolWindow(
            self.attribute("window_dimensions") or (1,) * rank,
            self.attribute("window_strides") or (1,) * rank,
            tuple(low for low, _ in pairs),
            tuple(high for _, high in pairs),
            self.attribute("base_dilations") or (1,) * rank,
            self.attribute("window_dilations") or (1,) * rank,
        )


class ReduceWindow(Pooling, names=in_stablehlo("reduce_window")):
    pass


class SelectAndScatter(Pooling, names=in_stablehlo("select_and_scatter")):
    pass
