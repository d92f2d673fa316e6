"""What each batch-norm call computes, in plain ops."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stablehlo_passes.backends.cudnn.batch_norm.calls import Activation, BatchNormCall, Kind
from stablehlo_passes.backends.cudnn.unknown_settings import unknown_attributes, unknown_keys
from stablehlo_passes.composites.batch_norm import BatchNormMath, inverse_stddev
from stablehlo_passes.errors import decline_if_any
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.attributes import Assembly
from stablehlo_passes.ir.ops import CustomCall

_BITS = (1 << np.arange(8)).astype(np.uint8)
"""Channel `c` is bit `c % 8` of the mask's byte `c // 8`."""


def _expand(op: CustomCall, builder: Builder) -> Sequence[Value]:
    config = op.attribute("backend_config") or op.attribute("mhlo.backend_config", {})
    types = [v.type for v in op.operands], [v.type for v in op.results]
    call = BatchNormCall.read(op.target, config, *types)
    decline_if_any(_unknown(op, call, config))
    given = dict(zip(call.operands, op.operands, strict=True))
    math = BatchNormMath(builder, given["x"], given["scale"], given["x"].rank - 1)

    if call.kind is Kind.INFERENCE:
        return [math.normalize(given["offset"], given["mean"], given["inv_stddev"])]

    if call.kind is Kind.GRAD:
        dy = given["dy"]
        if "mask" in given:
            dy = builder.select(_unpack(builder, given["mask"], dy.shape), dy, 0)
        gradients = math.grad(given["mean"], given["inv_stddev"], dy)
        return [*gradients, dy] if call.activation is Activation.ADD_RELU else gradients

    mean, variance = math.moments()
    inv_stddev = inverse_stddev(builder, variance, call.epsilon)
    unbiased = builder.elementwise("multiply", variance, call.samples / (call.samples - 1))
    y = math.normalize(given["offset"], mean, inv_stddev)
    if call.activation is Activation.NONE:
        return [y, mean, inv_stddev, unbiased]
    if "residual" in given:
        y = builder.elementwise("add", y, given["residual"])
    # The kernel's ReLU clips at both ends, which a NaN passes.
    ends = builder.compare("LE", y, 0), builder.compare("EQ", y, np.inf)
    mask = _pack(builder, builder.elementwise("not", builder.elementwise("or", *ends)))
    return [builder.elementwise("maximum", y, 0), mean, inv_stddev, unbiased, mask]


def _unknown(op: CustomCall, call: BatchNormCall, config: Mapping[str, Any]) -> Iterator[str]:
    yield from unknown_attributes(op, {"mhlo.backend_config"})
    keys = ["version", "activation", *["epsilon"] * (call.kind is Kind.TRAINING)]
    yield from unknown_keys(config, keys)
    layouts = (*op.attribute("operand_layouts", ()), *op.attribute("result_layouts", ()))
    if not all(map(_is_row_major, layouts)):
        yield "the kernel reads and writes row-major tensors, and the call has another layout"


def _is_row_major(layout: Assembly) -> bool:
    minor_to_major = list(map(int, re.findall(r"\d+", layout.text.partition(":")[0])))
    return minor_to_major == sorted(minor_to_major, reverse=True)


def _pack(builder: Builder, active: Value) -> Value:
    shape = (*active.shape[:-1], active.shape[-1] // 8, 8)
    bits = builder.select(builder.reshape(active, shape), _bit_values(builder, shape), 0)
    return builder.reduce("or", bits, [active.rank])


def _unpack(builder: Builder, mask: Value, shape: Sequence[int]) -> Value:
    spread = builder.broadcast(mask, (*mask.shape, 8), range(mask.rank))
    bits = builder.elementwise("and", spread, _bit_values(builder, spread.shape))
    return builder.reshape(builder.compare("NE", bits, 0), shape)


def _bit_values(builder: Builder, shape: Sequence[int]) -> Value:
    return builder.broadcast(builder.constant(_BITS), shape, [len(shape) - 1])


EXPANSIONS = {kind.value: _expand for kind in Kind}
