"""Find attention in plain arithmetic, with its gradient, and emit composites.

    dropout(softmax(mask(cap(scale * q·kᵀ) + bias)))·v   ==   attention(q, k, v, bias, keep)

`logits` finds a product that leads to a summed exponential. `tracing` follows all that is computed
from it and proves which values are attention's results, `matching` checks that the composite can
give them, and `emission` replaces them.
"""

from dataclasses import dataclass

from stablehlo_passes.backends.cudnn.attention.support import obstacles_to_a_gain
from stablehlo_passes.composites.attention.description import Form
from stablehlo_passes.framework.passes import Pass, PassContext, option
from stablehlo_passes.passes.raise_attention.search import Search


@dataclass(frozen=True)
class RaiseAttention(Pass):
    """Find attention in plain arithmetic, with its gradient, and emit composites."""

    name = "raise-attention"
    exact = False

    assume_visible_key: bool = option(
        False, "promise that the masks and biases leave every query at least one key"
    )
    only_profitable: bool = option(False, "raise only what the target's kernel runs, and gains by")

    def run(self, context: PassContext) -> None:
        def objections(form: Form) -> list[str]:
            return list(obstacles_to_a_gain(form, context.target)) if self.only_profitable else []

        Search(context, self.assume_visible_key, objections).run()
