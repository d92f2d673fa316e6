"""The lowerings of each kind of composite, in order of preference.

Whatever depends on the back ends asks this table: the recognizers' `only-profitable`, the `default`
pipeline, `tune`, `doctor`, and the expansion of calls for a CPU.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stablehlo_passes.backends.chunks.lowering import CrossEntropyInChunks
from stablehlo_passes.backends.cudnn.attention.lowering import AttentionOnCudnn
from stablehlo_passes.backends.cudnn.batch_norm.lowering import BatchNormOnCudnn
from stablehlo_passes.backends.lowering import Expansion, Lowering
from stablehlo_passes.framework.target import Target
from stablehlo_passes.framework.trials import Sample

LOWERINGS: Mapping[str, Sequence[type[Lowering[Any]]]] = {
    "attention": [AttentionOnCudnn],
    "batch_norm": [BatchNormOnCudnn],
    "cross_entropy": [CrossEntropyInChunks],
}

_ALL = [lowering for each in LOWERINGS.values() for lowering in each]
EXPANSIONS: Mapping[str, Expansion] = {
    target: expansion for lowering in _ALL for target, expansion in lowering.expansions.items()
}
SAMPLES: Sequence[Sample] = [sample for lowering in _ALL for sample in lowering.samples]


def obstacles_to_a_gain(kind: str, form: object, target: Target) -> list[str]:
    """Empty if one of the lowerings runs that form of composite, and faster than XLA would."""
    each = [list(lowering.obstacles_to_a_gain(form, target)) for lowering in LOWERINGS[kind]]
    return [reason for reasons in each for reason in reasons] if all(each) else []
