"""Guesses, from a square root, which tensor is normalized and along which dimension."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stablehlo_passes.analysis.axes import moves_data_only, repeats_data
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Convert, Elementwise, Reduce, ShardingConstraint
from stablehlo_passes.ir.types import is_float
from stablehlo_passes.ir.walks import source_of
from stablehlo_passes.recognition.formulas.formula import Guess
from stablehlo_passes.recognition.neighborhood import reachable, rearranges, without_constant
from stablehlo_passes.recognition.sources import narrowest, widens

_MAX_INPUTS = 6
_AFFINE_DEPTH = 3
_AFFINE = ("add", "subtract", "multiply")
_GATHERING = ("all_reduce", "concatenate", "slice")


@dataclass(frozen=True)
class BatchNormGuess(Guess):
    """The anchor raises `variance + epsilon` to the power of one half, or of minus one half."""

    feature_index: int
    variance: Value
    epsilon: float
    is_inverse: bool
    is_training: bool
    """Whether the variance comes from a reduction, and is not given."""


def guesses_at(root: Op, constants: ConstantValues) -> Iterator[BatchNormGuess]:
    channels = root.result.type.size
    if channels < 2 or channels not in root.result.shape or not is_float(root.result.dtype):
        return
    exponents = {"sqrt": 0.5, "rsqrt": -0.5}
    exponent = exponents.get(root.short_name) or constants.splat(root.operands[1])
    if exponent not in exponents.values() or not (scaled := list(_scaled_by(root.result))):
        return

    variance, epsilon = without_constant(root.operand, constants)
    behind = [x.producer for x in reachable(variance, _statistic_sources) if x.producer]
    if any(op.short_name == "all_reduce" for op in behind):
        raise Declined("its statistics span devices")
    is_training = any(isinstance(op, Reduce) for op in behind)
    if is_training:
        squared = [x for op in behind if (x := _squared_by(op)) and x.type.size > channels]
        inputs = [x for value in squared for x in reversed(_affine_sources(value, 1))]
    else:
        inputs = [x for value in scaled for x in reversed(_affine_sources(value, _AFFINE_DEPTH))]
    for x in _with_origins(inputs)[:_MAX_INPUTS]:
        for dim in range(x.rank):
            if x.shape[dim] == channels < x.type.size:
                others = tuple(other for other in range(x.rank) if other != dim)
                is_inverse = exponent == exponents["rsqrt"]
                yield BatchNormGuess(
                    root, x, others, dim, variance, epsilon, is_inverse, is_training
                )


def _scaled_by(stddev: Value) -> Iterator[Value]:
    """The larger tensors that are multiplied or divided by something made from `stddev`."""

    def derived(value: Value) -> Iterator[Value]:
        for op in value.users:
            is_small = op.is_static and value.type.size == stddev.type.size
            is_step = is_small and (isinstance(op, Elementwise) or moves_data_only(op))
            if is_step or isinstance(op, ShardingConstraint) or op.is_marker:
                yield op.result

    for value in reachable(stddev, derived):
        for op in value.users:
            if op.short_name == "dynamic_broadcast_in_dim":
                op.require_static()
        if value.type.size > stddev.type.size:
            for op in value.users:
                if op.short_name in ("multiply", "divide"):
                    yield from (other for other in op.operands if other is not value)


def _statistic_sources(value: Value) -> list[Value]:
    op = value.producer
    if op is None or not op.is_static:
        return []
    if _squared_by(op) and any(isinstance(user, Reduce) for user in value.users):
        return []
    is_arithmetic = isinstance(op, Elementwise | Reduce) or moves_data_only(op) or op.is_marker
    return op.operands if is_arithmetic or op.short_name in _GATHERING else []


def _squared_by(op: Op) -> Value | None:
    is_square = op.short_name == "multiply" and op.operands[0] is op.operands[1]
    return op.operand if is_square or op.short_name in ("chlo.square", "power") else None


def _affine_sources(value: Value, steps: int) -> list[Value]:
    """The value, and what it was before each of its last steps with a broadcast operand."""
    chain = [value]
    while op := chain[-1].producer:
        if widens(op) or isinstance(op, ShardingConstraint) or op.is_marker:
            # What follows a wall is a candidate of its own, since x may well come out of one.
            chain[-1:] = [chain[-1], op.operand] if op.wall else [op.operand]
        elif steps and op.short_name in _AFFINE and any(map(_is_repeated, op.operands)):
            steps -= 1
            chain.append(min(op.operands, key=_is_repeated))
        else:
            break
    return chain


def _with_origins(values: Iterable[Value]) -> list[Value]:
    """Each value, and then what it is a reshaped or transposed copy of."""
    found = []
    for value in values:
        found.append(narrowest(value))
        while (op := found[-1].producer) and rearranges(op) and not op.wall:
            found.append(narrowest(op.operand))
    return list(dict.fromkeys(found))


def _is_repeated(value: Value) -> bool:
    op = source_of(value, lambda op: rearranges(op) or isinstance(op, Convert)).producer
    return op is not None and op.is_static and repeats_data(op)
