"""Groups the ops of one block into kernels, roughly as XLA does.

A library call, a loop or a branch is a kernel of its own, and its operands must be in memory. A
reduction ends a kernel. Any other op is computed inside the kernels that read it, unless there are
several of those, and storing its result once is cheaper than computing it in each.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from stablehlo_passes.analysis.pricing.rates import Rates
from stablehlo_passes.ir import Op, Value, traits
from stablehlo_passes.ir.ops import Constant, Elementwise
from stablehlo_passes.ir.types import is_float

_PICKING = traits.SLICING | {"gather"}
IN_PLACE = {"dynamic_update_slice", "scatter"}
"""Their first operand is in memory, and they touch only a part of it."""
_ENDING = IN_PLACE | {"reduce", "reduce_window"}
ALIASES = frozenset({"reshape", "sdy.sharding_constraint", "sdy.reshard", "bitcast_convert"})
_MOVING = ALIASES | (traits.MOVING - _ENDING) | {"iota"}
_SLOW_FUNCTIONS = """
    atan2 cbrt cosine divide exponential exponential_minus_one exp2 log log2 log_plus_one logistic
    power remainder rsqrt sine sqrt tan tanh
"""
_INSTRUCTIONS = {
    **dict.fromkeys(_SLOW_FUNCTIONS.split(), 5),
    **dict.fromkeys(("concatenate", "gather", "pad"), 6),  # For their indices and bounds.
    **dict.fromkeys((*ALIASES, "transpose"), 0),
}
"""For each element. Any other op takes one, or three times a slow function's if it is from CHLO."""
_MOST_COPIES, _MOST_SOURCES = 8, 8
"""These keep the work linear in the number of ops."""

Bytes = Callable[[Value], float]


@dataclass(eq=False)
class Kernel:
    root: Op
    """The op whose results it writes."""
    fused: list[Op] = field(default_factory=list)
    reads: dict[Value, float] = field(default_factory=dict)
    """How often it reads each element of a value, on average."""
    instructions: float = 0


def is_fusible(op: Op) -> bool:
    if isinstance(op, Constant):
        return op.is_splat
    return isinstance(op, Elementwise) or op.short_name in _MOVING or op.is_marker


def is_generated_by_xla(op: Op) -> bool:
    """Whether XLA writes its kernel's code, and so can compute the operands there."""
    return op.short_name in _ENDING or is_fusible(op)


def kernels_of(
    inputs: Mapping[Op, Sequence[Value]], outputs: Collection[Value], rates: Rates, size: Bytes
) -> list[Kernel]:
    """In the order of `inputs`, which has each op after those that it depends on.

    `outputs` must end up in memory. `size` gives a value's bytes on one device.
    """
    fusible = {op for op in inputs if is_fusible(op)}
    redoing = _cost_of_recomputing(inputs, fusible, rates, size)
    readers: dict[Value, dict[Kernel, float]] = defaultdict(dict)
    stored, kernels = set(outputs), []
    for op in reversed(list(inputs)):
        evaluations: dict[Kernel, float] = {}
        has_own_kernel = op not in fusible
        if op in fusible:
            value = op.result
            count, storing = len(readers[value]), size(value) / rates.bytes_per_second
            if value in stored:
                is_reread = redoing[op] > storing
            else:
                saved, added = (count - 1) * redoing[op], (count + 1) * storing
                is_shallow = count <= _MOST_COPIES or not any(map(size, inputs[op]))
                is_reread = saved > added + rates.launch_seconds or not (
                    is_shallow or op.short_name in traits.SHAPE_OPS
                )
            evaluations = {} if is_reread else readers.pop(value)
            has_own_kernel = is_reread or value in stored
            for kernel in evaluations:
                kernel.fused.append(op)
        if has_own_kernel:
            kernels.append(Kernel(op))
            evaluations[kernels[-1]] = 1
        if is_generated_by_xla(op):
            stored.update(inputs[op][:1] if op.short_name in IN_PLACE else ())
            _pass_to_operands(op, inputs[op], evaluations, readers, size)
        else:
            stored.update(inputs[op])
            kernels[-1].reads = dict.fromkeys(inputs[op], 1)
    for value, reading in readers.items():
        for kernel, times in reading.items():
            kernel.reads[value] = times
            kernel.instructions += times * _elements(value, size)
    return kernels[::-1]


def _pass_to_operands(
    op: Op,
    operands: Sequence[Value],
    evaluations: Mapping[Kernel, float],
    readers: dict[Value, dict[Kernel, float]],
    size: Bytes,
) -> None:
    """Two slices of a value compute it twice, where two elementwise ops share each element."""
    name = op.short_name
    if name in IN_PLACE:
        counted = operands[-1 if name == "scatter" else 1]
    else:
        counted = operands[0] if name in _ENDING else op.result
    elements = _elements(counted, size)
    instructions = elements * _instructions(op, operands)
    for kernel, times in evaluations.items():
        kernel.instructions += times * instructions
    reads_a_part = name in _PICKING or name in IN_PLACE
    for operand in operands[reads_a_part:]:
        reading = readers[operand]
        for kernel, times in evaluations.items():
            if times > reading.get(kernel, 0):
                reading[kernel] = times
    if reads_a_part and name != "dynamic_update_slice":
        reading, share = readers[operands[0]], elements / max(_elements(operands[0], size), 1)
        for kernel, times in evaluations.items():
            reading[kernel] = reading.get(kernel, 0) + times * share


def _cost_of_recomputing(
    inputs: Mapping[Op, Sequence[Value]], fusible: Collection[Op], rates: Rates, size: Bytes
) -> dict[Op, float]:
    """The seconds that it takes to compute each op from the values that are likely in memory."""
    uses = Counter(x for operands in inputs.values() for x in set(operands))
    sources: dict[Value, dict[Value, float]] = {}
    instructions: dict[Value, float] = defaultdict(float)
    seconds = {}
    for op, operands in inputs.items():
        if op not in fusible:
            continue
        value, own = op.result, size(op.result)
        read = {x: n for each in operands for x, n in sources.get(each, {each: size(each)}).items()}
        if op.short_name in _PICKING:
            read = {x: min(n, own) for x, n in read.items()}
        work = max(map(instructions.__getitem__, operands), default=0)
        work += _instructions(op, operands) * _elements(value, size)
        moving = sum(read.values()) / rates.bytes_per_second
        seconds[op] = max(moving, work / rates.instructions_per_second)
        is_likely_stored = uses[value] > 1 and sum(read.values()) > 2 * own
        if not is_likely_stored and len(read) <= _MOST_SOURCES:
            sources[value], instructions[value] = read, work
    return seconds


def _instructions(op: Op, operands: Sequence[Value]) -> int:
    if not operands or (op.short_name == "broadcast_in_dim" and not operands[0].rank):
        return 0
    if op.short_name in _INSTRUCTIONS:
        return _INSTRUCTIONS[op.short_name]
    if op.name.startswith("chlo.") and op.name != "chlo.square":
        return 3 * _INSTRUCTIONS["tanh"]
    # Integers have half the units, and half precision is converted for each op.
    dtype = operands[-1].element_type
    return 1 if dtype is not None and is_float(dtype) and dtype.itemsize >= 4 else 2


def _elements(value: Value, size: Bytes) -> float:
    return (found := size(value)) and found / value.type.dtype.itemsize
