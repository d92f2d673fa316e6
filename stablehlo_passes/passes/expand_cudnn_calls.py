"""Turn every cuDNN call back into portable StableHLO.

An expansion is built from the call's operands and attributes alone, and does what the kernel does.
So running it on a CPU tests the lowering that made the call.
"""

from dataclasses import dataclass

from stablehlo_passes.backends.lowerings import EXPANSIONS
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Gain, OpPass, PassContext
from stablehlo_passes.ir.effects import OWN_PREFIX
from stablehlo_passes.ir.ops import CustomCall


@dataclass(frozen=True)
class ExpandCudnnCalls(OpPass[CustomCall]):
    """Turn every cuDNN call back into portable StableHLO."""

    name = "expand-cudnn-calls"
    gain = Gain("")
    exact = False
    root = CustomCall

    def run(self, context: PassContext) -> None:
        """Last to first, since a backward call's score_mod is found through its forward call."""
        self.rewrite_each(reversed(context.module.find(CustomCall)), context)

    def rewrite(self, op: CustomCall, context: PassContext) -> str | None:
        target = op.target
        if target not in EXPANSIONS:
            if target.startswith(("__cudnn$", f"{OWN_PREFIX}cudnn_")):
                raise Declined(f"{target} has no expansion")
            return None
        op.require_no_wall()
        context.rewriter.replace(op, *EXPANSIONS[target](op, context.rewriter))
        return f"expanded {target}"
