"""Where shifted products are faster than the device's own depthwise convolution."""

import math

from stablehlo_passes.analysis.convolutions import runs_as_plain_loops_on_cpu
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import sharding, traits
from stablehlo_passes.ir.ops import Convolution, Elementwise
from stablehlo_passes.ir.walks import source_of

_MOST_READS_PER_BYTE = 2.25
"""How often an H100's cores can read each input, per byte of it, before cuDNN is as fast.

A read costs the same instructions in any type, while the traffic that is saved grows with the
type. By the estimate, 3x3 at stride 1 gains 1.5x in f32, and loses a tenth in bf16.
"""
_COSTLY = ("exponential", "exponential_minus_one", "logistic", "tanh", "chlo.erf", "chlo.erfc")
_FUSED_COPIES = traits.VIEWS - {"broadcast_in_dim"} | {"pad"}
_COSTLY_READ = 3
"""XLA computes a SiLU or a GELU before the convolution again for each read."""
_MOST_TAPS_AGAINST_PLAIN_LOOPS = 25
"""Measured on an AMD EPYC: 3x3 and 5x5 are up to six times faster, and 7x7 a third slower."""


def require_gain_on_cpu(conv: Convolution) -> None:
    """XLA:CPU calls a dense convolution for each channel, which is 10 to 100 times slower."""
    taps = math.prod(conv.taps)
    if taps == 1 or all(conv.result.shape[dim] == 1 for dim in conv.dims.output_spatial):
        raise Declined("nothing slides over the image, so the convolution is as fast")
    if runs_as_plain_loops_on_cpu(conv) and taps > _MOST_TAPS_AGAINST_PLAIN_LOOPS:
        raise Declined(f"with {taps} taps, XLA's own loop is faster")


def require_gain_on_cuda(conv: Convolution) -> None:
    reads = math.prod(conv.taps) / math.prod(conv.window.strides)
    most_reads = _MOST_READS_PER_BYTE * conv.lhs.dtype.itemsize
    if reads > most_reads:
        raise Declined(f"each input would be read {reads:.0f} times, and cuDNN is faster")
    if reads * _COSTLY_READ > most_reads and _follows_costly_function(conv):
        raise Declined(
            f"the activation before it would be computed {reads:.0f} times, so cuDNN is as fast"
        )
    if _has_filter_gradient(conv):
        raise Declined("the filter's gradient needs the input in memory, so cuDNN is as fast")
    if not _has_elementwise_neighbour(conv):
        raise Declined("no elementwise op beside it would fuse with it")


def _follows_costly_function(conv: Convolution) -> bool:
    """Among the ops that XLA would fuse into the convolution, since nothing else reads them."""
    pending = [conv.lhs]
    while pending:
        value = pending.pop()
        if not (op := value.producer) or not value.sole_user:
            continue
        if op.short_name in _COSTLY:
            return True
        if isinstance(op, Elementwise) or op.short_name in _FUSED_COPIES:
            pending += set(op.operands)
    return False


def _has_filter_gradient(conv: Convolution) -> bool:
    """It reads the input of the forward convolution, and that of the input's gradient too."""
    users = (use.op for use in sharding.final_uses(conv.lhs))
    return any(isinstance(op, Convolution) and op.batch_groups > 1 for op in users)


def _has_elementwise_neighbour(conv: Convolution) -> bool:
    op = source_of(conv.lhs, traits.VIEWS).producer
    after = (use.op for use in sharding.final_uses(conv.result))
    return any(isinstance(x, Elementwise) or (x and x.short_name == "pad") for x in (op, *after))
