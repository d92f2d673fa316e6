"""What all the back ends offer together: for a CPU to run their calls, and for `doctor` to try."""

from collections.abc import Mapping, Sequence

from stablehlo_passes.backends.cudnn.attention.lowering import AttentionOnCudnn
from stablehlo_passes.backends.cudnn.batch_norm.lowering import BatchNormOnCudnn
from stablehlo_passes.framework.lowering import Expansion
from stablehlo_passes.framework.trials import Sample

EXPANSIONS: Mapping[str, Expansion] = {**AttentionOnCudnn.expansions, **BatchNormOnCudnn.expansions}
SAMPLES: Sequence[Sample] = [*AttentionOnCudnn.samples, *BatchNormOnCudnn.samples]
