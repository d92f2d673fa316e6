"""Compute logits, their loss and their gradients over chunks of tokens.

The whole logits then never exist. The weight's gradient is added up in f32. On a mesh, each device
goes through its own tokens, and the devices add up their gradients once.
"""

from dataclasses import dataclass

from stablehlo_passes.backends.chunks.lowering import CrossEntropyInChunks
from stablehlo_passes.composites import cross_entropy
from stablehlo_passes.framework.passes import Gain, Pass, PassContext, option
from stablehlo_passes.ir.ops import Composite


@dataclass(frozen=True)
class ChunkCrossEntropy(Pass):
    """Compute logits, their loss and their gradients over chunks of tokens."""

    name = CrossEntropyInChunks.pass_name
    gain = Gain("")
    exact = False
    lowers = "raise-cross-entropy"

    chunks: int = option(0, "how many; 0 is one for 2,048 tokens, and at least four", minimum=0)

    def run(self, context: PassContext) -> None:
        if any(op.composite_name == cross_entropy.NAME for op in context.module.find(Composite)):
            CrossEntropyInChunks(context, self.chunks).run()
