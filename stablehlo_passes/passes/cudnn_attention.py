"""Lower the attention composites to cuDNN's fused kernels.

The kernels take half precision, a bias, and a causal mask or window. f32 is scaled into f16,
and in training the keys are centred. Dropout, sinks and rows that see no key are built around the
calls.
"""

from dataclasses import dataclass

from stablehlo_passes.backends.cudnn.attention.lowering import AttentionOnCudnn
from stablehlo_passes.framework.passes import Gain, Pass, PassContext


@dataclass(frozen=True)
class CudnnAttention(Pass):
    """Lower raised attention, forward and backward, to cuDNN's fused kernels."""

    name = AttentionOnCudnn.pass_name
    gain = Gain("")
    exact = False
    lowers = "raise-attention"

    def run(self, context: PassContext) -> None:
        AttentionOnCudnn(context).run()
