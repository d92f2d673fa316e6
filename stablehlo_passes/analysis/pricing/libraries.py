"""The time that a library's kernel needs for its arithmetic, apart from its traffic to memory.

What a pass knows about XLA's choice of kernels is stated here, and nowhere else.
"""

import json
import math
from collections.abc import Sequence

import jax

from stablehlo_passes.analysis.convolutions import (
    is_depthwise,
    is_filter_gradient,
    runs_as_plain_loops_on_cpu,
)
from stablehlo_passes.analysis.pricing.rates import CPU, Rates
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import (
    Convolution,
    CustomCall,
    Dot,
    Function,
    Product,
    RaggedDot,
    ReduceWindow,
    Reverse,
    SelectAndScatter,
    Transpose,
    combiner_of,
)
from stablehlo_passes.ir.precision import uses_tf32
from stablehlo_passes.ir.sharding import unconstrained
from stablehlo_passes.ir.types import BF16, F16, F32, HALF_TYPES, DType, is_integer, round_up
from stablehlo_passes.ir.walks import source_of

LOAD_BYTES = 16
"""Tensor cores reach their full rate only on rows that start at a multiple of this."""
_MISALIGNED_MATMUL = 1 / 3
"""The share of that rate which remains. Padding GPT-2's vocabulary by hand gained about 3x."""
_MISALIGNED_CONVOLUTION = 1 / 2
_CONVOLUTION = 3 / 4
"""Of a matmul's rate, since it must also gather each pixel's neighbours."""
_TILE_BYTES = 128
"""A convolution sums over this much of each pixel at once, also if it has fewer channels."""
_SOFTMAX, _BIAS = 32, 48
"""For each score, these take as long in cuDNN's attention as a head that is this much larger."""
_SCORE_TILE = 64
_SORTED_TILE = 4096
"""XLA:GPU sorts this many in one kernel. The n-th merge of a bitonic sort then takes n + 1 more."""
_MOST_KEPT, _SHORTEST_ROW = 16, 1024
"""The `top_k` that XLA:GPU does in one pass."""

# Nanoseconds on the CPU of the table of rates. `python -m benchmarks.cpu_rates` measures them.
_CALL = 20_000
_GATHERING, _DEPTHWISE_GATHERING, _GROUPED_GATHERING = 5.5, 2, 12
"""For each tap of each pixel's patch."""
_DEPTHWISE_PIXEL, _DEPTHWISE_TAP = 14, 0.5
"""The usual depthwise convolution has a kernel of its own, which is slow to start each pixel."""
_VOLUME_TAP, _VOLUME_CHANNEL = 3, 1.5
"""In three dimensions the library gathers a tap's channels one by one."""
_ACROSS_GROUPS = 1
"""The gradient of a grouped filter multiplies every group with every other, in a plain loop."""
_ACROSS_CHANNELS, _FEWEST_CHANNELS = 0.01, 24
"""That of a depthwise filter does so in the library, and is no faster for fewer channels."""
_TRANSPOSING = 6
"""For each element of the images, in the gradient of a 1x1 filter."""
_UNUSUAL = 5
"""Gathering is this much slower in f64, and for groups in a gradient or in three dimensions."""
_REPACKING, _CACHED_WEIGHTS = 2, 1 << 20
"""For each weight of a filter that has more than fit in the cache."""
_JOINING, _CACHED_JOINING, _CACHED_PATCHES = 2.5, 0.3, 1 << 20
"""For each element of the patches, if XLA's own loops make them; less if they fit in the cache."""
_FASTEST_LOOP, _SLOWEST_LOOP, _FEW_WEIGHTS = 0.25, 1.4, 256
"""For each multiplication of a plain loop. It slows down with the root of a group's weights."""
_SLOWEST_GRADIENT_LOOP = 0.8
"""That of a filter's gradient slows down less."""
_FEW_CHANNELS = 32
"""That of a 1x1 convolution slows down with its input channels, and has the usual speed here."""
_SCALAR_MULTIPLICATION, _UNVECTORIZED_CHANNELS = 0.4, range(9, 33)
"""XLA's own loops over that many channels run no faster than scalar code."""
_COMPARISON, _TOP_K = 6, 3
"""For each element: one of a sort's log(n) comparisons, and `top_k`'s look at it."""
_PLAIN_COMPARISON = 1.5
"""A sort of one operand of integers needs no call of a comparator."""
_SEARCH, _SHORTEST_SEARCH = 3, 64
"""For each element of an `argmax` over rows of at least this length, which is not vectorized."""
_SLOW_MATVEC = 0.8
"""For each element of a matrix that XLA transposes, or converts to f32, to multiply one row."""
_CPU_TILE = 16
"""The library computes this many output channels at once."""
_CPU_HALF_DEPTH = 24
"""A matmul that sums this many terms runs at half the rate."""
_POOLED_SUM, _POOLED_MAXIMUM, _POOLED_WINNER = 0.2, 0.4, 1.5
"""For each tap of each window."""
_POOLED_INDICES = 6
"""For each element of a max-pool's gradient: writing its coordinates, and the scatter."""
_POOLED_BF16 = 8
"""Pooling is this much slower in bf16, which is rounded after each tap."""
_CUMULATIVE = 6
"""For each element of a cumulative sum over any axis but the last."""


def arithmetic_seconds(op: Op, operands: Sequence[Value], rates: Rates) -> float:
    """`operands` are the op's own, or those that a rewrite would give it."""
    if isinstance(op, Dot):
        return _matmul(op, operands, rates)
    if isinstance(op, RaggedDot):
        masked = op.sizes.shape[-1] * sum(x.type.nbytes for x in operands[: 2 - len(op.group_dims)])
        rate = matmul_rate(op.lhs.dtype, op.asks_highest_precision, rates)
        return 2 * op.multiplications / rate + masked / rates.bytes_per_second
    if isinstance(op, Convolution):
        return _cpu_convolution(op) if rates is CPU else _gpu_convolution(op, operands, rates)
    if isinstance(op, CustomCall) and op.target.startswith("__cudnn$fmha"):
        return _attention(op, rates)
    if op.short_name in ("sort", "chlo.top_k"):
        return _sort(op, rates)
    if isinstance(op, SelectAndScatter) and rates is CPU:
        taps = op.operands[1].type.size * math.prod(op.window.shape)
        return (taps * _POOLED_WINNER + op.result.type.size * _POOLED_INDICES) * 1e-9
    return 0


def cpu_reduction_seconds(op: Op) -> float:
    """What XLA:CPU's own kernel for it takes beyond its instructions."""
    return _cpu_pooling(op) if isinstance(op, ReduceWindow) else _cpu_search(op)


def _cpu_pooling(op: ReduceWindow) -> float:
    """Nothing for windows that don't overlap or, except in bf16, that have one dimension."""
    result, window = op.results[0].type, op.window
    if (dim := op.cumulative_dim) is not None:
        return result.size * _CUMULATIVE * 1e-9 * (dim < len(result.shape) - 1)
    overlapping = sum(size > step for size, step in zip(window.shape, window.strides, strict=True))
    if overlapping < (1 if result.dtype == BF16 else 2):
        return 0
    each = _POOLED_SUM if combiner_of(op.regions[0]) == "add" else _POOLED_MAXIMUM
    each *= _POOLED_BF16 if result.dtype == BF16 else 1
    return result.size * math.prod(window.shape) * each * 1e-9


def _cpu_search(op: Op) -> float:
    """For a reduction of several operands, such as `argmax`."""
    if op.short_name != "reduce" or len(op.results) == 1:
        return 0
    size = op.operand.type.size
    return size * _SEARCH * 1e-9 if size >= _SHORTEST_SEARCH * op.results[0].type.size else 0


def _sort(op: Op, rates: Rates) -> float:
    """A `top_k` is a sort of values and indices, unless XLA has a kernel for its case."""
    x, dim = op.operand, op.attribute("dimension", -1)
    length, kept = x.shape[dim], op.result.shape[dim]
    if rates is CPU:
        is_plain = len(op.operands) == 1 and op.has_regions and is_integer(x.dtype)
        whole = (_PLAIN_COMPARISON if is_plain else _COMPARISON) * math.log2(max(length, 2))
        has_kernel = kept < length and x.dtype == F32
        each = min(whole, _TOP_K + 3 * whole * kept / length) if has_kernel else whole
        return x.type.size * each * 1e-9
    if kept <= _MOST_KEPT and length >= _SHORTEST_ROW and x.dtype in (F32, BF16):
        return 0
    moved = x.type.size * sum(result.dtype.itemsize for result in op.results)
    merges = max(math.ceil(math.log2(max(length, 1) / _SORTED_TILE)), 0)
    passes = 1 + merges * (merges + 3) // 2
    return passes * (rates.launch_seconds + 2 * moved / rates.bytes_per_second)


def matmul_rate(dtype: DType, asks_highest_precision: bool, rates: Rates) -> float:
    """That of a large and aligned one."""
    may_round = dtype != F32 or not asks_highest_precision
    return rates.matmul_rate(dtype, may_round and rates.has_tensor_cores_for(dtype))


def uses_tensor_cores(op: Product, rates: Rates) -> bool:
    return rates.has_tensor_cores_for(op.lhs.dtype) and (op.lhs.dtype != F32 or uses_tf32(op))


def matrix_side(op: Dot) -> int | None:
    """Which operand is the matrix, if the other is a single row or column."""
    if not op.is_static or op.dims.lhs_batch or len(op.dims.lhs_contracting) != 1:
        return None
    sizes, depth = [x.type.size for x in op.operands], op.depth
    sides = (i for i, x in enumerate(op.operands) if x.rank == 2 and sizes[1 - i] == depth)
    return next((side for side in sides if sizes[side] > depth > 1), None)


def widens_its_matrix(op: Dot) -> bool:
    """Whether XLA:CPU makes an f32 copy of bf16 weights for this product alone.

    It has no kernel for one row. A loop, or several products, share one copy.
    """
    if op.lhs.element_type != BF16 or (side := matrix_side(op)) is None:
        return False
    matrix = op.operands[side]
    is_stored = source_of(matrix, {"convert"}) in op.module.frozen_arguments
    is_argument = (matrix.producer is None or is_stored) and isinstance(op.block.owner, Function)
    has_kernel = jax.__version_info__ >= (0, 12) and side == 1 and op.result.type.size <= op.depth
    others = (x for x in matrix.users if x is not op and isinstance(x, Dot))
    return is_argument and not has_kernel and all(matrix_side(x) is None for x in others)


def _matmul(op: Dot, operands: Sequence[Value], rates: Rates) -> float:
    if rates is CPU and (side := matrix_side(op)) is not None:
        is_transposed = isinstance(operands[side].producer, Transpose)
        if (is_transposed and jax.__version_info__ >= (0, 11)) or widens_its_matrix(op):
            return op.multiplications * _SLOW_MATVEC * 1e-9
    on_tensor_cores = uses_tensor_cores(op, rates)
    rate = rates.matmul_rate(op.lhs.dtype, on_tensor_cores)
    if on_tensor_cores:
        summed, free = (zip(operands, x, strict=True) for x in (op.contracted_dims, op.free_dims))
        sides = [*summed, *free]
        # The side that holds a tensor's last dimension is its row. The result's is the columns.
        rows = [(x, side) for x, side in sides if x.rank - 1 in side] + sides[-1:]
        lengths = (math.prod(x.shape[dim] for dim in side) for x, side in rows)
        if not all(length == 1 or _is_aligned(length, op.lhs.dtype) for length in lengths):
            rate *= _MISALIGNED_MATMUL
    depth = op.depth + _CPU_HALF_DEPTH * (rates is CPU)
    return 2 * op.result.type.size * depth / rate


def _gpu_convolution(op: Convolution, operands: Sequence[Value], rates: Rates) -> float:
    dims, dtype, work = op.dims, op.lhs.dtype, float(op.multiplications)
    # XLA takes a convolution for an input's gradient only if its filter comes from a `reverse`.
    # Any other multiplies the zeros that dilation has inserted.
    if isinstance(unconstrained(operands[1]).producer, Reverse) or math.prod(op.taps) == 1:
        work /= math.prod(op.window.lhs_dilation)
    inputs = op.rhs.shape[dims.kernel_input]
    if is_filter_gradient(op):
        inputs = op.result.shape[dims.output_batch]
    if (op.is_grouped and inputs == 1) or not uses_tensor_cores(op, rates):
        return 2 * work / rates.matmul_rate(dtype, on_tensor_cores=False)
    share = min(1, inputs * dtype.itemsize / _TILE_BYTES)
    is_aligned = _is_aligned(inputs, dtype) and _is_aligned(op.rhs.shape[dims.kernel_output], dtype)
    if not is_aligned and dtype != F16:  # XLA pads f16 itself.
        share = min(share, max(share, 1 / 2) * _MISALIGNED_CONVOLUTION)
    rate = rates.matmul_rate(dtype, on_tensor_cores=True) * _CONVOLUTION * share
    return 2 * work / rate if work else 0


def _cpu_convolution(op: Convolution) -> float:
    """The library gathers a patch for each pixel and group, and multiplies tiles of channels."""
    dims, work, groups = op.dims, op.multiplications, op.feature_groups * op.batch_groups
    outputs = op.rhs.shape[dims.kernel_output] // groups
    rate = CPU.matmul_rate(op.lhs.dtype, on_tensor_cores=False) * _CONVOLUTION
    slides = math.prod(op.taps) > 1 and any(op.result.shape[x] > 1 for x in dims.output_spatial)
    if op.batch_groups > 1 and outputs * op.result.shape[dims.output_batch] > 1:
        return work * groups * _ACROSS_GROUPS * 1e-9
    if not work or (op.is_grouped and not slides):  # XLA writes it as other ops.
        return 2 * work / rate
    if runs_as_plain_loops_on_cpu(op):
        weights, inputs = op.rhs.type.size / groups, op.rhs.shape[dims.kernel_input]
        growth = (
            math.sqrt(max(weights / _FEW_WEIGHTS, 1)) if slides else (inputs / _FEW_CHANNELS) ** 2
        )
        slowest = _SLOWEST_GRADIENT_LOOP if is_filter_gradient(op) else _SLOWEST_LOOP
        return work * min(_FASTEST_LOOP * growth, slowest) * 1e-9
    overhead = _CALL + op.result.type.size / outputs * _patch_nanoseconds(op) if slides else 0
    if op.batch_groups > 1:
        return (overhead + work * max(groups, _FEWEST_CHANNELS) * _ACROSS_CHANNELS) * 1e-9
    if not slides and math.prod(op.taps) > 1 and is_filter_gradient(op):
        overhead += (op.lhs.type.size + op.rhs.type.size) * _TRANSPOSING
    overhead += repacks_large_filter(op) * op.rhs.type.size * _REPACKING
    return overhead * 1e-9 + 2 * work * round_up(outputs, _CPU_TILE) / outputs / rate


def _patch_nanoseconds(op: Convolution) -> float:
    """What the library needs to gather the patch of one pixel and group."""
    taps = math.prod(op.taps)
    if len(op.taps) > 2 and op.feature_groups == 1:
        return taps * (_VOLUME_TAP + _VOLUME_CHANNEL * op.rhs.shape[op.dims.kernel_input])
    if op.batch_groups > 1:
        return taps * _DEPTHWISE_GATHERING
    is_gradient = op.is_grouped and math.prod(op.window.lhs_dilation) > 1
    is_usual = len(op.taps) < 3 and op.lhs.dtype in (F32, *HALF_TYPES) and not is_gradient
    if is_usual and is_depthwise(op):
        return _DEPTHWISE_PIXEL + taps * _DEPTHWISE_TAP
    per_tap = _GROUPED_GATHERING if op.is_grouped else _GATHERING
    per_tap = _DEPTHWISE_GATHERING if is_depthwise(op) else per_tap
    return taps * per_tap * (1 if is_usual else _UNUSUAL)


def unvectorized_seconds(op: Convolution) -> float:
    """What a depthwise filter's gradient loses as a loop over rows, if it has few channels."""
    is_scalar = op.batch_groups in _UNVECTORIZED_CHANNELS
    return is_scalar * op.multiplications * _SCALAR_MULTIPLICATION * 1e-9


def repacks_large_filter(op: Convolution) -> bool:
    """Whether XLA:CPU's library spends long on the filter itself, which matters on small images."""
    is_plain = op.rhs.dtype == F32 and math.prod(op.taps) > 1 == math.prod(op.window.lhs_dilation)
    return is_plain and op.rhs.type.size > _CACHED_WEIGHTS and not is_filter_gradient(op)


def patches_seconds(op: Convolution, folded: int) -> float:
    """What XLA:CPU needs, beyond moving their bytes, to join slices of the image."""
    outputs = op.rhs.shape[op.dims.kernel_output] // (op.feature_groups * op.batch_groups)
    elements = op.multiplications / outputs / math.prod(op.taps[folded:])
    return joining_seconds(elements, op.is_grouped and elements <= _CACHED_PATCHES)


def joining_seconds(elements: float, is_cached: bool) -> float:
    return elements * (_CACHED_JOINING if is_cached else _JOINING) * 1e-9


def _attention(call: CustomCall, rates: Rates) -> float:
    """The forward pass has two matmuls, and the backward pass five."""
    q = call.operand
    try:
        config = json.loads(call.attribute("backend_config"))["cudnn_fmha_backend_config"]
        batch, heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    except (LookupError, TypeError, ValueError):  # XLA will refuse it, and say why.
        return 0
    scores = batch * heads * round_up(queries, _SCORE_TILE) * round_up(keys, _SCORE_TILE)
    depth = q.shape[-1] + _SOFTMAX + _BIAS * ("Bias" in call.target)
    work: float = 2 * scores * depth * (5 if "Backward" in call.target else 2)
    if "CAUSAL" in config.get("mask_type", ""):  # The tiles on the diagonal are computed whole.
        work *= min(1, 1 / 2 + _SCORE_TILE / max(keys, 1))
    return work / rates.matmul_rate(q.dtype, rates.has_tensor_cores_for(q.dtype))


def _is_aligned(length: int, dtype: DType) -> bool:
    return length * dtype.itemsize % LOAD_BYTES == 0
