"""Turn a scatter of one element into each row of a constant into a select.

    full(c).at[row, index[row]].add(u[row])  ==  where(column == index[row], c + u[row], c)

This is the gradient of `take_along_axis` and of `x[arange(n), index]`, and so of a cross-entropy
with integer labels. XLA stores the scatter's result, which for a language model is the logits in
f32. It fuses the select.
"""

from dataclasses import dataclass

import numpy as np

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.analysis.lookups import Lookup, lookup_of, only_adds
from stablehlo_passes.errors import decline_if_any
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.ir import Builder, Value, walls
from stablehlo_passes.ir.ops import Scatter
from stablehlo_passes.ir.types import I32, I64


@dataclass(frozen=True)
class ScatterToSelect(Rule[Scatter]):
    """Turn a scatter of one element into each row of a constant into a select, which XLA fuses."""

    name = "scatter-to-select"
    gain = Gain("{count} scatter{s} made fusable")
    exact = True
    root = Scatter

    def is_candidate(self, op: Scatter) -> bool:
        """Each update must be one element, unlike the rows of an embedding's gradient."""
        if not only_adds(op):
            return False
        return not op.is_static or all(op.operands[2].shape[dim] == 1 for dim in op.dims.window)

    def rewrite(self, op: Scatter, context: PassContext) -> Rewrite | None:
        if not op.is_static and not op.dims.operand_batch:
            return None
        op.require_static()
        constants = ConstantValues(through_walls=True)
        # Into anything but a constant, a scatter works in place and touches far less.
        lookup = None if constants.splat(op.operand) is None else lookup_of(op, constants)
        # If the index has only the target's own axes, each row gets one element.
        if lookup is None or lookup.picks or op.result.type != op.operand.type:
            return None
        decline_if_any(walls.between({lookup.index.value, lookup.picked.value}, op.results))
        selected = _as_select(lookup, context.rewriter)
        return Rewrite(f"a select makes the {op.result.type} rows", selected)


def _as_select(lookup: Lookup, b: Builder) -> Value:
    lb, target, layout = LabelledBuilder(b), lookup.table.value, lookup.table.layout
    is_narrow = np.can_cast(lookup.index.value.dtype, I32) and target.shape[lookup.dim] < 2**31
    wanted = lb.arrange(lb.convert(lookup.index, I32 if is_narrow else I64), layout)
    is_hit = b.compare("EQ", b.iota(wanted.type, lookup.dim), wanted)
    return b.select(is_hit, b.elementwise("add", target, lb.arrange(lookup.picked, layout)), target)
