"""The steps that turn the scores, q·kᵀ, into the logits that enter the softmax."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stablehlo_passes.analysis.axes import Labelled
from stablehlo_passes.ir.types import DType
from stablehlo_passes.passes.raise_attention.tracing.factors import Factors


@dataclass(frozen=True)
class Scale:
    """Multiplies the scores by a constant."""

    factor: float


@dataclass(frozen=True)
class Multiply:
    """Multiplies the scores by tensors, such as a temperature or a scale for each key."""

    factors: Factors


@dataclass(frozen=True)
class Tanh:
    """Takes the tanh of the scores. With the scales before and after it, that is a soft cap."""

    result: Labelled


@dataclass(frozen=True)
class Round:
    """Converts the scores to another type."""

    dtype: DType


@dataclass(frozen=True)
class Bias:
    """Adds a tensor to the scores, or subtracts it."""

    tensor: Labelled
    sign: float


@dataclass(frozen=True)
class Mask:
    """Keeps a score where `tensor` equals `keeps`, and puts `fill` elsewhere."""

    tensor: Labelled
    keeps: bool
    fill: float | Labelled
    """A scalar tensor if it is known only at run time."""


Step = Scale | Multiply | Tanh | Round | Bias | Mask


def after_step(number: float, steps: Sequence[Step], index: int) -> float:
    """What the later constant scales and roundings make of a number."""
    dtype = [step.dtype for step in steps[:index] if isinstance(step, Round)][-1]
    with np.errstate(over="ignore"):
        for step in steps[index + 1 :]:
            if isinstance(step, Scale):
                number *= step.factor
            elif isinstance(step, Round):
                dtype = step.dtype
            number = float(np.asarray(number).astype(dtype))
    return number
