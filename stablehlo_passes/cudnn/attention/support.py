"""Which attention cuDNN runs, and at which padded sizes."""

import dataclasses

from stablehlo_passes.errors import Declined
from stablehlo_passes.ir.attention import Sizes
from stablehlo_passes.ir.types import BF16, F16, HALF_TYPES, round_up, type_name
from stablehlo_passes.target import Target

HIDDEN = {BF16: -(2.0**41), F16: -(2.0**15)}
"""The bias that hides a key. cuDNN mishandles larger magnitudes."""

_OLDEST_GPU = 80
_HOPPER = 90
_DEPTH_MULTIPLE = 8
_KEY_TILE = 128
_EXTRA_HIDDEN_KEYS = 8
_MAX_GRID = 65535
_SHORTEST_THAT_PAYS = 16


def check(sizes: Sizes, target: Target, training: bool) -> None:
    """Decline what the kernel can't run, even when padded."""
    capability = target.capability if target.is_cuda else _HOPPER
    if capability < _OLDEST_GPU:
        raise Declined(f"cuDNN attention needs sm_{_OLDEST_GPU} or later, not sm_{capability}")
    if sizes.dtype not in HALF_TYPES:
        raise Declined(f"cuDNN attention needs bf16 or f16, not {type_name(sizes.dtype)}")
    depth = max(sizes.depth, sizes.value_depth)
    limit = 256 if capability == _HOPPER else 128
    if depth > limit:
        raise Declined(f"the head size is {depth}, and cuDNN's limit on sm_{capability} is {limit}")
    if sizes.keys == 1 or (training and sizes.queries == 1):
        raise Declined("cuDNN attention needs two keys or more, and for a gradient two queries")
    if max(sizes.batch, sizes.heads) > _MAX_GRID:
        raise Declined(f"cuDNN attention takes at most {_MAX_GRID} sequences and as many heads")


def require_gain(sizes: Sizes, target: Target, training: bool) -> None:
    """Decline what the kernel can't run, or would run no faster than XLA's own code."""
    check(sizes, target, training)
    if min(sizes.queries, sizes.keys) < _SHORTEST_THAT_PAYS:
        raise Declined(f"{sizes.queries}x{sizes.keys} scores are too few for cuDNN to pay")


def padded(sizes: Sizes, has_bias: bool, is_backward: bool) -> Sizes:
    """Keys and values get one head size, a multiple of 8. With a bias, lengths are even."""
    depth = round_up(max(sizes.depth, sizes.value_depth), _DEPTH_MULTIPLE)
    length_multiple = 2 if has_bias else 1
    keys = round_up(sizes.keys, length_multiple)
    if is_backward and has_bias and _ends_at_half_a_tile(keys):
        keys += _EXTRA_HIDDEN_KEYS
    return dataclasses.replace(
        sizes,
        queries=round_up(sizes.queries, length_multiple),
        keys=keys,
        depth=depth,
        value_depth=depth,
    )


def backward_needs_lengths(sizes: Sizes, causal: bool) -> bool:
    """Whether the call must spell out its lengths, as nothing else hides the end of a tile."""
    return _ends_at_half_a_tile(sizes.keys) and not (causal and sizes.queries <= sizes.keys)


def _ends_at_half_a_tile(keys: int) -> bool:
    """There cuDNN's backward kernel for sm_90 gives the missing keys a score of zero.

    In a row whose real scores are all below -88 their weight overflows, and d_q is NaN.
    """
    return keys % _KEY_TILE == _KEY_TILE // 2


def takes_band(sizes: Sizes, causal: bool, window: int, has_bias: bool) -> bool:
    """Whether the kernel's own masks can say `causal` and `window`."""
    return not window or (causal and not has_bias and sizes.queries <= sizes.keys)
