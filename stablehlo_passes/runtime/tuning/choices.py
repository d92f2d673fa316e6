"""The choices that a fixed rule can get wrong."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stablehlo_passes.framework.passes import Pass
from stablehlo_passes.framework.target import Target
from stablehlo_passes.passes.cudnn_batch_norm import CudnnBatchNorm
from stablehlo_passes.passes.raise_batch_norm.pass_ import RaiseBatchNorm


@dataclass(frozen=True)
class Choice:
    passes: tuple[str, ...]
    """Kept or left out together. The first takes the settings."""
    settings: Sequence[Mapping[str, Any]] = ()
    addition: Sequence[Pass] = ()
    """Tried at the end of a pipeline for a GPU that lacks these passes."""

    @property
    def name(self) -> str:
        return self.passes[-1]

    def alternatives(
        self, steps: Sequence[Pass], target: Target
    ) -> Iterator[tuple[str, list[Pass]]]:
        """Other pipelines to time, each with a label."""
        for index, step in enumerate(steps):
            if step.name == self.passes[0]:
                for setting in self.settings:
                    changed = dataclasses.replace(step, **setting)
                    yield str(changed), [*steps[:index], changed, *steps[index + 1 :]]
        if self.addition and target.is_cuda and not any(s.name in self.passes for s in steps):
            yield f"adding {self.name}", [*steps, *self.addition]

    def without(self, steps: Sequence[Pass], required: Sequence[str]) -> list[Pass] | None:
        """The pipeline without these passes, if it has them and may lose them."""
        kept = [step for step in steps if step.name not in self.passes]
        return None if len(kept) == len(steps) or set(required) & set(self.passes) else kept


_EVERYWHERE = {"only_profitable": False}

CHOICES = [
    Choice(("raise-attention", "cudnn-attention"), [_EVERYWHERE]),
    Choice(("fold-into-weights",)),
    Choice(("space-to-depth",), [_EVERYWHERE]),
    Choice(("pad-for-tensor-cores",), [_EVERYWHERE, *({"multiple": n} for n in (8, 32, 128))]),
    Choice(
        ("raise-batch-norm", "cudnn-batch-norm"),
        addition=[RaiseBatchNorm(inference=False), CudnnBatchNorm()],
    ),
]
