"""Emits the calls.

forward    (q, k, v, [bias])                               -> (out, [lse], workspace)
backward   (q, k, v, lse, d_out, [bias], out, [lengths])   -> (d_q, d_k, d_v, [d_bias], workspace)

Operands are [batch, length, head, depth]. The results that correspond to them are declared as
[batch, head, length, depth], with a layout that makes the transpose back free.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from stablehlo_passes.cudnn.attention import support
from stablehlo_passes.ir import Builder, TensorType, Value
from stablehlo_passes.ir.attention import Inputs, Options, Residuals, Sizes
from stablehlo_passes.ir.attributes import Assembly, layout, row_major
from stablehlo_passes.ir.types import F32, I32, type_name

FORWARD = "__cudnn$fmhaSoftmax"
FORWARD_WITH_BIAS = "__cudnn$fmhaScaleBiasSoftmax"
BACKWARD = f"{FORWARD}Backward"
BACKWARD_WITH_BIAS = f"{FORWARD_WITH_BIAS}Backward"

CONFIG_KEY = "cudnn_fmha_backend_config"
SWAP_LENGTH_AND_HEAD = (0, 2, 1, 3)

_WORKSPACE = TensorType((0,), np.dtype(np.uint8))  # XLA resizes it.
_LENGTH_MAJOR_LAYOUT = (3, 1, 2, 0)


def forward(builder: Builder, inputs: Inputs, options: Options, with_lse: bool) -> Sequence[Value]:
    sizes = inputs.sizes
    out = inputs.q.type.with_shape((*inputs.q.shape[:3], sizes.value_depth))
    lse = TensorType((sizes.batch, sizes.heads, sizes.queries), F32)
    products = {"bmm1": _product(3, 3, lhs_head=2), "bmm2": _product(3, 1, lhs_head=1)}
    target = FORWARD_WITH_BIAS if inputs.bias else FORWARD
    config = _config(sizes, options, products)
    return _call(builder, target, inputs.present, [out], [lse] if with_lse else [], config)


def backward(
    builder: Builder, inputs: Inputs, residuals: Residuals, options: Options, with_d_bias: bool
) -> Sequence[Value]:
    (q, k, v, *bias), sizes = inputs.present, inputs.sizes
    lengths = []
    if support.backward_needs_lengths(sizes, options.causal):
        per_sequence = TensorType((sizes.batch,), I32)
        lengths = [builder.full(per_sequence, length) for length in (sizes.queries, sizes.keys)]
    products = {
        "bmm1_grad_gemm1": _product(2, 1, lhs_head=1),
        "bmm1_grad_gemm2": _product(3, 1, lhs_head=1),
        "bmm2_grad_gemm1": _product(2, 1, lhs_head=1),
        "bmm2_grad_gemm2": _product(3, 3, lhs_head=2),
    }
    return _call(
        builder,
        BACKWARD_WITH_BIAS if bias else BACKWARD,
        [q, k, v, residuals.lse, residuals.d_out, *bias, residuals.out, *lengths],
        [q.type, k.type, v.type],
        [bias[0].type] if with_d_bias else [],
        _config(sizes, options, products, has_lengths=bool(lengths)),
    )


def _call(
    builder: Builder,
    target: str,
    operands: Sequence[Value],
    per_token: Sequence[TensorType],
    others: Sequence[TensorType],
    config: str,
) -> Sequence[Value]:
    swapped = [t.with_shape(t.shape[dim] for dim in SWAP_LENGTH_AND_HEAD) for t in per_token]
    plain = [*others, _WORKSPACE]
    attrs = {
        "call_target_name": target,
        "api_version": Assembly("2 : i32"),
        "backend_config": config,
        "operand_layouts": [row_major(operand.type) for operand in operands],
        "result_layouts": [layout(_LENGTH_MAJOR_LAYOUT)] * len(swapped) + [*map(row_major, plain)],
    }
    results = builder.create("stablehlo.custom_call", operands, swapped + plain, attrs).results
    restored = [builder.transpose(x, SWAP_LENGTH_AND_HEAD) for x in results[: len(swapped)]]
    return [*restored, *results[len(swapped) : -1]]


def _product(lhs_contracting: int, rhs_contracting: int, lhs_head: int) -> dict[str, list[int]]:
    return {
        "lhs_contracting_dimensions": [lhs_contracting],
        "rhs_contracting_dimensions": [rhs_contracting],
        "lhs_batch_dimensions": [0, lhs_head],
        "rhs_batch_dimensions": [0, 2],
    }


def _config(
    sizes: Sizes, options: Options, products: dict[str, Any], has_lengths: bool = False
) -> str:
    """XLA's `GpuBackendConfig` message, as JSON."""
    masks = ["PADDING"] * has_lengths + ["CAUSAL"] * options.causal
    config = {
        "algorithm": {
            "math_type": "TENSOR_OP_MATH",
            "tuning_knobs": {"17": "1", "24": "0"},
            "is_cudnn_frontend": True,
            "workspace_size": "0",
        },
        "fmha_scale": options.scale,
        "intermediate_tensor_shape": {
            "element_type": type_name(sizes.dtype).upper(),
            "dimensions": [str(n) for n in (sizes.batch, sizes.heads, sizes.queries, sizes.keys)],
            "layout": {"minor_to_major": ["3", "2", "1", "0"]},
            "is_dynamic_dimension": [False] * 4,
        },
        "is_flash_attention": True,
        "mask_type": "_".join(masks) or "NO_MASK",
        "sliding_window_length": options.window,
        "dropout_rate": 0.0,
        "max_seg_per_batch": 1,
        **{f"{name}_dot_dimension_numbers": dims for name, dims in products.items()},
    }
    return json.dumps({CONFIG_KEY: config})
