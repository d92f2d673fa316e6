"""The masks and biases that are constants, and which keys they leave to each query."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from stablehlo_passes.analysis.axes import Labelled, size_of, varying_axes, without
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.composites.attention.description import HIDING
from stablehlo_passes.composites.attention.roles import Roles
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.types import F32, Array
from stablehlo_passes.passes.raise_attention.matching.diagonals import Diagonals
from stablehlo_passes.passes.raise_attention.matching.outcomes import Condition
from stablehlo_passes.passes.raise_attention.tracing.steps import Bias, Mask, Step, after_step

_CLEARLY_VISIBLE = -1000.0


def known_masks(
    steps: Sequence[Step | Condition], roles: Roles, constants: ConstantValues
) -> "KnownMasks":
    """Conditions, which hide a key where they fail, must come after all the steps."""
    by_distance = _ByDistance(steps, roles, Diagonals(roles, constants))
    if any(constants.is_from_constants(step.tensor.value) for step in by_distance.unknown):
        return min(by_distance, _ByPair(steps, roles, constants), key=lambda k: len(k.unknown))
    return by_distance


class KnownMasks(ABC):
    """Evaluates the steps that are constants, as if the others hid and added nothing."""

    def __init__(
        self, steps: Sequence[Step | Condition], roles: Roles, blank_shape: Sequence[int]
    ) -> None:
        self._queries, self._keys = size_of(roles.queries), size_of(roles.keys)
        self.unknown: list[Mask | Bias | Condition] = []
        self._kept: Array = np.ones(blank_shape, bool)
        self._bias: Array = np.zeros(blank_shape, F32)
        self._logits = self._bias
        """The logits that the masks and biases would give if every score were zero."""
        chain = [step for step in steps if not isinstance(step, Condition)]
        for index, step in enumerate(steps):
            if isinstance(step, Mask | Bias | Condition):
                array = self._array(step.tensor)
                if array is None:
                    self.unknown.append(step)
                elif isinstance(step, Condition):
                    self._hide(array != step.value, -math.inf)
                elif isinstance(step, Mask):
                    fill = step.fill if isinstance(step.fill, float) else -math.inf
                    self._hide(array != step.keeps, after_step(fill, chain, index))
                else:
                    factor = np.float32(after_step(step.sign, chain, index))
                    with np.errstate(over="ignore", invalid="ignore"):
                        added = array.astype(F32) * factor
                        self._bias, self._logits = self._bias + added, self._logits + added
        self._visible = self._kept & ~(self._bias <= HIDING)

    def _hide(self, hidden: Array, fill: float) -> None:
        self._kept = self._kept & ~hidden
        self._logits = np.where(hidden, np.float32(fill), self._logits)

    @abstractmethod
    def _distances(self) -> Array:
        """By how much the query comes after the key, for each element of an array."""

    @abstractmethod
    def _array(self, x: Labelled) -> Array | None: ...

    @abstractmethod
    def _count_by_row(self, flags: Array) -> Array:
        """How many keys are flagged, as [other..., query]."""

    @abstractmethod
    def _visible_distances(self) -> tuple[int, int]:
        """The least and the greatest by which a query comes after a key that it sees."""

    @property
    def is_whole(self) -> bool:
        return not self.unknown

    def every_row_sees_a_key(self) -> bool:
        return bool(self._count_by_row(self._kept & (self._bias > _CLEARLY_VISIBLE)).all())

    def bias_lifts_a_fill(self) -> bool:
        return bool((~self._kept & (self._logits > _CLEARLY_VISIBLE)).any())

    def no_row_sees_two_keys(self) -> bool:
        return bool((self._count_by_row(self._visible) <= 1).all())

    def has_visible_bias(self) -> bool:
        return bool(self._bias.any() and (self._visible & (self._bias != 0)).any())

    def bias_hides(self) -> bool:
        return bool((self._bias <= HIDING).any())

    def hides_nothing_within(self, causal: bool, window: int) -> bool:
        distances = self._distances()
        outside = (causal & (distances < 0)) | (distances >= (window or math.inf))
        return self.is_whole and bool((self._visible | outside).all())

    def band(self) -> tuple[bool, int, bool]:
        """The tightest `causal` and `window`, and whether they hide all that is hidden."""
        if self._visible.all() or not self._visible.any():
            return False, 0, bool(self._visible.all())
        least, greatest = self._visible_distances()
        causal = least >= 0
        window = max(greatest + 1, 1) if greatest < self._queries - 1 else 0
        row, last_key = np.arange(self._queries), self._keys - 1
        low = np.maximum(row - window + 1, 0) if window else 0
        high = np.minimum(row, last_key) if causal else last_key
        # Every visible key is inside the band, so equal counts make them the same keys.
        return causal, window, bool((self._count_by_row(self._visible) == high - low + 1).all())


class _ByDistance(KnownMasks):
    """Arrays have an element for each diagonal."""

    def __init__(
        self, steps: Sequence[Step | Condition], roles: Roles, diagonals: Diagonals
    ) -> None:
        self._diagonals = diagonals
        super().__init__(steps, roles, diagonals.distances.shape)

    def _array(self, x: Labelled) -> Array | None:
        return self._diagonals.array(x)

    def _distances(self) -> Array:
        return self._diagonals.distances

    def _count_by_row(self, flags: Array) -> Array:
        before = np.concatenate([[0], np.cumsum(flags)])
        return np.asarray(before[self._keys :] - before[: self._queries])

    def _visible_distances(self) -> tuple[int, int]:
        distances = self._diagonals.distances[self._visible]
        return int(distances[0]), int(distances[-1])


class _ByPair(KnownMasks):
    """Arrays are [other..., query, key]."""

    def __init__(
        self, steps: Sequence[Step | Condition], roles: Roles, constants: ConstantValues
    ) -> None:
        self._roles, self._constants = roles, constants
        super().__init__(steps, roles, (1, 1))

    def _distances(self) -> Array:
        # A view, since the queries times the keys may be too many to store.
        descending = np.arange(self._queries - 1, -self._keys, -1)
        return np.lib.stride_tricks.sliding_window_view(descending, self._keys)[::-1]

    def _count_by_row(self, flags: Array) -> Array:
        return np.asarray(flags.sum(-1) * (self._keys // flags.shape[-1]))

    def _visible_distances(self) -> tuple[int, int]:
        others = tuple(range(self._visible.ndim - 2))
        anywhere = np.broadcast_to(self._visible.any(axis=others), (self._queries, self._keys))
        first, last = anywhere.argmax(axis=1), self._keys - 1 - anywhere[:, ::-1].argmax(axis=1)
        rows = np.flatnonzero(anywhere.any(axis=1))
        return int((rows - last[rows]).min()), int((rows - first[rows]).max())

    def _array(self, x: Labelled) -> Array | None:
        array = self._constants.array(x.value)
        if array is None:
            return None
        array, roles = compact(array), self._roles
        varying = varying_axes(x.layout, array.shape)
        dims = [(axis,) for axis in roles.batch + roles.heads] + [roles.queries, roles.keys]
        dims = [dim if without(dim, varying) != dim else () for dim in dims]
        shape = tuple(map(size_of, dims))
        joint = np.broadcast_shapes(shape, self._kept.shape, self._bias.shape)
        if math.prod(joint) > self._constants.max_elements:
            return None
        order = [axis for dim in dims for axis in dim]
        array = array.reshape([axis.size for axis in varying])
        array = array.transpose([varying.index(axis) for axis in order if axis in varying])
        array = array.reshape([axis.size if axis in varying else 1 for axis in order])
        return np.broadcast_to(array, [axis.size for axis in order]).reshape(shape)
