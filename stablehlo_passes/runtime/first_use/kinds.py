"""A sample of every kind of call that the passes emit."""

from stablehlo_passes.backends.cudnn.attention import samples as attention
from stablehlo_passes.backends.cudnn.batch_norm import samples as batch_norm
from stablehlo_passes.framework.trials import Sample

KINDS: list[Sample] = [*attention.every_kind(), *batch_norm.every_kind()]
