"""Find batch norm in plain arithmetic, with its gradient, and make one op of each.

With s = sqrt(variance + epsilon), and sums over every axis but the features:

    y       = (x - mean) / s * scale + offset
    doffset = Σ dy
    dscale  = Σ dy * (x - mean) / s
    dx      = (dy - doffset / n - (x - mean) / s * dscale / n) * scale / s

A square root is the anchor. What is computed from it, from x and from dy is brought to a normal
form and compared with these formulas, so the spelling does not matter.
"""

from dataclasses import dataclass

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.framework.passes import Pass, PassContext, option
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.passes.raise_batch_norm.anchors import anchor_at
from stablehlo_passes.passes.raise_batch_norm.matching import match
from stablehlo_passes.passes.raise_batch_norm.replacing import replace


@dataclass(frozen=True)
class RaiseBatchNorm(Pass):
    """Find batch norm in plain arithmetic, with its gradient, and make one op of each."""

    name = "raise-batch-norm"
    exact = False

    inference: bool = option(True, "also raise batch norm with given statistics")

    def run(self, context: PassContext) -> None:
        simplify(context.rewriter)
        constants = ConstantValues(through_walls=True)
        ops = ops_outside_own_decompositions(context.module)
        positions = {op: position for position, op in enumerate(ops)}
        for op in ops:
            if op.is_erased or op.short_name not in ("rsqrt", "sqrt", "power") or not op.is_static:
                continue
            with context.attempt(op):
                source, anchor = op.source, anchor_at(op, constants)
                if anchor is None or not (anchor.is_training or self.inference):
                    continue
                if found := match(anchor, constants, positions):
                    for phase in replace(found, context.rewriter):
                        context.rewritten(f"raised batch-norm {phase}", source)
        simplify(context.rewriter)  # So that a second run changes nothing.
