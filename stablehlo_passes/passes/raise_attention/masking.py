"""Decides, from their values, what the masks and biases ask of a kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from stablehlo_passes.analysis.axes import Axes, Labelled, size_of, without
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.types import F32, Array
from stablehlo_passes.passes.raise_attention.logits import Bias, Mask, Round, Scale, Step
from stablehlo_passes.passes.raise_attention.roles import Roles

HIDING = -9000.0
"""A fill or bias at or below this hides a key. The mildest in use is -1e4, rounded to bf16."""

_CLEARLY_VISIBLE = -1000.0
_ABSORBING_SPACING = 4


@dataclass(frozen=True)
class Masking:
    causal: bool = False
    window: int = 0
    needs_bias: bool = False
    may_mask_rows: bool = False
    """A select may replace every score of a row."""
    has_infinite_fill: bool = False
    absorbing: float | None = None
    """If an added fill may hide a whole row: the bias below which rounding loses the scores."""
    has_lone_keys: bool = False
    """Each query sees one key alone, so that no score has any effect."""


def plan_masking(
    steps: Sequence[Step], roles: Roles, constants: ConstantValues, assume_visible_key: bool
) -> Masking:
    fills = [_after(step.fill, steps, i) for i, step in enumerate(steps) if isinstance(step, Mask)]
    for fill in fills:
        if not fill <= HIDING:
            raise Declined(f"the mask's fill, {fill:g}, does not hide a key: use -1e4 or less")
    known = _KnownPart(steps, roles, constants)
    if assume_visible_key or (known.is_whole and known.every_row_sees_a_key()):
        causal, window, is_exact = known.band()
        has_lone_keys = known.is_whole and known.no_row_sees_two_keys()
        if is_exact and known.is_whole and not known.has_visible_bias():
            return Masking(causal, window, has_lone_keys=has_lone_keys)
        return Masking(causal, needs_bias=True, has_lone_keys=has_lone_keys)

    absorbing = _absorbing_bias(steps) if known.bias_may_hide() else None
    if absorbing is not None and any(fill > absorbing for fill in fills):
        raise unseen_row("the mask's fill is mild enough to compete with the bias")
    return Masking(
        needs_bias=True,
        may_mask_rows=bool(fills),
        has_infinite_fill=-math.inf in fills,
        absorbing=absorbing,
    )


def unseen_row(why: str) -> Declined:
    return Declined(
        f"a query may see no key, and its result could not be reproduced because {why}; "
        "if every query sees one, set the option assume-visible-key"
    )


def _after(number: float, steps: Sequence[Step], index: int) -> float:
    """What the later scales and roundings make of a number."""
    dtype = [step.dtype for step in steps[:index] if isinstance(step, Round)][-1]
    with np.errstate(over="ignore"):
        for step in steps[index + 1 :]:
            if isinstance(step, Scale):
                number *= step.factor
            elif isinstance(step, Round):
                dtype = step.dtype
            number = float(np.asarray(number).astype(dtype))
    return number


def _absorbing_bias(steps: Sequence[Step]) -> float:
    first = next(i for i, step in enumerate(steps) if isinstance(step, Bias))
    start = max(i for i, step in enumerate(steps[:first]) if isinstance(step, Round))
    dtypes = [step.dtype for step in steps[start:] if isinstance(step, Round)]
    mantissa = min(int(ml_dtypes.finfo(dtype).nmant) for dtype in dtypes)
    return min(HIDING, -_ABSORBING_SPACING * 2.0**mantissa)


class _KnownPart:
    """The masks and biases that are constants, as arrays of [other..., query, key]."""

    def __init__(self, steps: Sequence[Step], roles: Roles, constants: ConstantValues) -> None:
        self._roles = roles
        self._unknown: list[Step] = []
        self._kept: Array = np.ones((1, 1), bool)
        self._bias: Array = np.zeros((1, 1), F32)
        for index, step in enumerate(steps):
            if isinstance(step, Mask | Bias):
                array = self._array(step.tensor, constants)
                if array is None:
                    self._unknown.append(step)
                elif isinstance(step, Mask):
                    self._kept = self._kept & (array if step.keeps else ~array)
                else:
                    factor = np.float32(_after(step.sign, steps, index))
                    with np.errstate(over="ignore", invalid="ignore"):
                        self._bias = self._bias + array.astype(F32) * factor
        self._visible = self._kept & ~(self._bias <= HIDING)

    @property
    def is_whole(self) -> bool:
        return not self._unknown

    def every_row_sees_a_key(self) -> bool:
        return bool((self._kept & (self._bias > _CLEARLY_VISIBLE)).any(axis=-1).all())

    def no_row_sees_two_keys(self) -> bool:
        return self._visible.shape[-1] > 1 and bool((self._visible.sum(-1) <= 1).all())

    def has_visible_bias(self) -> bool:
        return bool(self._bias.any() and (self._visible & (self._bias != 0)).any())

    def bias_may_hide(self) -> bool:
        unknown = any(isinstance(step, Bias) for step in self._unknown)
        return unknown or bool((self._bias <= HIDING).any())

    def band(self) -> tuple[bool, int, bool]:
        """The tightest `causal` and `window`, and whether they hide all that is hidden."""
        if self._visible.all():
            return False, 0, True
        queries, keys = size_of(self._roles.queries), size_of(self._roles.keys)
        others = tuple(range(self._visible.ndim - 2))
        anywhere = np.broadcast_to(self._visible.any(axis=others), (queries, keys))
        first, last = anywhere.argmax(axis=1), keys - 1 - anywhere[:, ::-1].argmax(axis=1)
        row = np.arange(queries)
        causal = bool((last <= row).all())
        window = max(int((row - first).max()) + 1, 1) if first.any() else 0
        low = np.maximum(row - window + 1, 0) if window else np.zeros_like(row)
        high = np.minimum(row, keys - 1) if causal else np.full_like(row, keys - 1)
        # Every visible key is inside the band, so equal counts make them the same keys.
        counts = np.broadcast_to(self._visible, (*self._visible.shape[:-2], queries, keys)).sum(-1)
        return causal, window, bool((counts == high - low + 1).all())

    def _array(self, x: Labelled, constants: ConstantValues) -> Array | None:
        array = constants.array(x.value)
        if array is None:
            return None
        array, roles = compact(array), self._roles
        varying: Axes = tuple(
            axis
            for dim, size in zip(x.layout, array.shape, strict=True)
            if size > 1
            for axis in dim
        )
        dims = [(axis,) for axis in roles.batch + roles.heads] + [roles.queries, roles.keys]
        dims = [dim if without(dim, varying) != dim else () for dim in dims]
        shape = tuple(map(size_of, dims))
        joint = np.broadcast_shapes(shape, self._kept.shape, self._bias.shape)
        if math.prod(joint) > constants.max_elements:
            return None
        order = [axis for dim in dims for axis in dim]
        array = array.reshape([axis.size for axis in varying])
        array = array.transpose([varying.index(axis) for axis in order if axis in varying])
        array = array.reshape([axis.size if axis in varying else 1 for axis in order])
        return np.broadcast_to(array, [axis.size for axis in order]).reshape(shape)
