"""The time of each kernel of a compiled program, on an H200.

    time = launch + max(bytes / bandwidth, operations / rate)

Only cuBLAS's and cuDNN's operations count: XLA's own kernels are taken to be bound by memory.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.estimate.hlo import Array, Computation, Instruction, Module

DEVICE = "NVIDIA H200"

LAUNCH_SECONDS = 2e-6
BYTES_PER_SECOND = 3.4e12
# Operations in a second, in half precision. TF32 runs at half these rates.
PRODUCT_RATE = 650e12
ATTENTION_RATE = 420e12
CONVOLUTION_RATE = 500e12

# These four were fitted to the times of models that were rewritten by hand.
UNALIGNED_RATE = 250e12
RATE_PER_INPUT_CHANNEL = 11e12
"""A convolution over few channels, such as RGB, leaves most of each tensor core idle."""
BIAS_SLOWDOWN = 1.7
WIDE_HEAD_SPEED_UP = 1.55

_WIDE_HEAD = 128
_CAUSAL_SHARE = 0.6
"""Over a half, since the blocks on the diagonal are computed whole."""
_BACKWARD_WORK = 2.5
"""Attention's backward pass has five products, and its forward pass two."""
_ALIGNED_ROW_BYTES, _ALIGNED_CHANNELS = 32, 8

_NO_KERNEL = frozenset(
    {
        "add-dependency",
        "after-all",
        "bitcast",
        "constant",
        "get-tuple-element",
        "parameter",
        "tuple",
    }
)
_BODIES = {
    "call": ["to_apply"],
    "while": ["body"],
    "conditional": ["branch_computations", "true_computation", "false_computation"],
}


class Kernel(NamedTuple):
    label: str
    """XLA's name for it and its largest array, so that the layers of a model share labels."""
    seconds: float
    launches: int = 1
    """More in a loop. `seconds` is for all of them."""


def kernels(module: Module) -> list[Kernel]:
    return list(_kernels_of(module.entry, module))


def total_seconds(found: Iterable[Kernel]) -> float:
    return sum(kernel.seconds for kernel in found)


def costliest(found: Iterable[Kernel]) -> list[Kernel]:
    """One for all those of each label, the costliest first."""
    groups: dict[str, Kernel] = {}
    for label, seconds, launches in found:
        before = groups.get(label, Kernel(label, 0, 0))
        groups[label] = Kernel(label, before.seconds + seconds, before.launches + launches)
    return sorted(groups.values(), key=lambda group: -group.seconds)


def _kernels_of(computation: Computation, module: Module) -> Iterator[Kernel]:
    for op in computation:
        if op.opcode in _BODIES:
            yield from _control_flow(op, module)
        elif op.opcode not in _NO_KERNEL and not op.opcode.endswith("-done"):
            yield _kernel(op, module)


def _control_flow(op: Instruction, module: Module) -> Iterator[Kernel]:
    """A conditional takes its cheapest branch, and a loop of unknown length one turn."""
    bodies = (module.computations[name] for name in op.called(*_BODIES[op.opcode]))
    cheapest = min((list(_kernels_of(body, module)) for body in bodies), key=total_seconds)
    turns = int((op.setting("known_trip_count") or {"n": 1}).get("n", 0))
    for label, seconds, launches in cheapest:
        yield Kernel(label, seconds * turns, launches * turns)


def _kernel(op: Instruction, module: Module) -> Kernel:
    results, calls = op.results, []
    if op.opcode == "fusion-start":  # Its type has the operands, the results, and a handle.
        results = results[len(op.inputs) : -1]
    if op.opcode == "custom-call":  # The last of several results is the library's workspace.
        results, calls = results[:-1] or results, [op]
    if op.opcode.startswith("fusion"):
        body = module.computations[op.called("calls")[0]]
        moved = _bytes_of_fusion(results, body)
        calls = [inner for inner in body if inner.opcode == "custom-call"]
    else:
        moved = _bytes(op.inputs + results)
    seconds = max(moved / BYTES_PER_SECOND, sum(map(_arithmetic_seconds, calls)))
    name = calls[0].attribute("custom_call_target") if calls else re.sub(r"(\.\d+)+$", "", op.name)
    data = (array for array in op.inputs + results if array.dtype != "s8")  # That is workspace.
    largest = max(data, key=lambda array: array.size, default="")
    return Kernel(f"{name} {largest}".strip(), LAUNCH_SECONDS + seconds)


def _bytes(arrays: Iterable[Array]) -> float:
    return sum(array.bytes for array in arrays)


def _bytes_of_fusion(results: list[Array], body: Computation) -> float:
    """Its results and what it reads of its operands, less what an update in place leaves alone."""
    moved = _bytes(results)
    for op in body:
        if op.opcode == "parameter":
            moved += _bytes_read(op, _bytes(op.results))
        elif op.opcode == "dynamic-update-slice":
            moved -= op.results[0].bytes - op.inputs[1].bytes
        elif op.opcode == "scatter":  # The other elements are neither read nor written.
            moved -= 2 * max(op.results[0].bytes - op.inputs[-1].bytes, 0)
    return max(moved, 0)


def _bytes_read(value: Instruction, whole: float) -> float:
    def read_by(user: Instruction) -> float:
        match user.opcode if user.operands[0] is value else None:
            case "bitcast":
                return _bytes_read(user, whole)
            case "slice" | "dynamic-slice" | "gather":
                return user.results[0].bytes
            case "dynamic-update-slice":
                return 0
        return whole

    return min(sum(map(read_by, value.users)), whole)


def _arithmetic_seconds(call: Instruction) -> float:
    target = call.attribute("custom_call_target")
    if "fmha" in target:
        return _attention_seconds(call, target)
    if "cublas" in target:
        seconds = _product_seconds(call)
    elif "$conv" in target:
        seconds = _convolution_seconds(call, target)
    else:
        return 0
    return 2 * seconds if call.inputs[0].dtype == "f32" else seconds


def _product_seconds(call: Instruction) -> float:
    lhs, rhs, result = *call.inputs[:2], call.results[0]
    terms = math.prod(lhs.dims[int(dim)] for dim in call.setting("lhs_contracting_dimensions"))
    is_aligned = not any(
        array.row_length * array.element_bytes % _ALIGNED_ROW_BYTES for array in (lhs, rhs, result)
    )
    return 2 * terms * result.size / (PRODUCT_RATE if is_aligned else UNALIGNED_RATE)


def _attention_seconds(call: Instruction, target: str) -> float:
    scores = math.prod(map(int, call.setting("intermediate_tensor_shape")["dimensions"]))
    head = call.inputs[0].dims[-1]
    seconds = 4 * scores * head / ATTENTION_RATE
    if "Backward" in target:
        seconds *= _BACKWARD_WORK
    if "CAUSAL" in (call.setting("mask_type") or ""):
        seconds *= _CAUSAL_SHARE
    if "Bias" in target:
        seconds *= BIAS_SLOWDOWN
    return seconds / WIDE_HEAD_SPEED_UP if head >= _WIDE_HEAD else seconds


def _convolution_seconds(call: Instruction, target: str) -> float:
    if call.attribute("feature_group_count"):  # Taken to be depthwise, and so bound by memory.
        return 0
    # Each gradient takes as many operations as the forward pass, whose arrays it has too.
    if "BackwardFilter" in target:
        weights, output = call.results[0], call.inputs[1]
    else:
        weights = call.inputs[1]
        output = call.inputs[0] if "BackwardInput" in target else call.results[0]
    axes = re.split("_|->", call.attribute("dim_labels"))[1]  # As in b01f_o01i->b01f.
    inputs, outputs = (weights.dims[axes.index(axis)] for axis in "io")
    is_aligned = inputs % _ALIGNED_CHANNELS == outputs % _ALIGNED_CHANNELS == 0
    rate = min(CONVOLUTION_RATE if is_aligned else UNALIGNED_RATE, inputs * RATE_PER_INPUT_CHANNEL)
    return 2 * output.size * weights.size / outputs / rate
