"""The models as an expert would rewrite them. Each function gives an `apply` and its variables."""

from functools import partial
from itertools import pairwise
from typing import TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from flax.linen.module import Interceptor, InterceptorContext
from jax import lax

from benchmarks.aliases import Function, Rewritten, Tree, Variables
from benchmarks.models.llama import Llama
from benchmarks.models.resnet import ResNet
from benchmarks.models.transformer import BERT, GPT2, ViT

Arguments: TypeAlias = tuple[Tree, ...]
Options: TypeAlias = dict[str, object]

NHWC = ("NHWC", "HWIO", "NHWC")


def _fused_attention(*arguments: jax.Array, **options: jax.Array | bool) -> jax.Array:
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(*arguments, **options, implementation=implementation)


def _padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(
        x, [(0, -n % multiple if i == axis % x.ndim else 0) for i, n in enumerate(x.shape)]
    )


def _intercepted(model: nn.Module, interceptor: Interceptor) -> Function:
    def apply(*arguments: Tree, **options: object) -> Tree:
        with nn.intercept_methods(interceptor):
            return model.apply(*arguments, **options)

    return apply


def gpt2(model: GPT2, variables: Variables) -> Rewritten:
    def pad_vocabulary(
        method: Function, arguments: Arguments, options: Options, context: InterceptorContext
    ) -> Tree:
        if context.method_name != "attend":
            return method(*arguments, **options)
        table = _padded(context.module.embedding.astype(model.dtype), 0, 64)
        return (arguments[0] @ table.T)[..., : model.vocabulary]

    fused = model.clone(attention_fn=lambda q, k, v: _fused_attention(q, k, v, is_causal=True))
    return _intercepted(fused, pad_vocabulary), variables


def llama(model: Llama, variables: Variables) -> Rewritten:
    return model.clone(attention_fn=_fused_attention).apply, variables


def encoder(model: BERT | ViT, variables: Variables) -> Rewritten:
    """Padding is given to cuDNN as lengths. That changes the padded tokens, which no one reads."""

    def attention(
        q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        length = q.shape[1]
        if mask is None and length % 2 == 0:
            return _fused_attention(q, k, v)
        lengths = jnp.full(len(q), length) if mask is None else mask[:, 0, 0].sum(-1, dtype=int)
        q, k, v = (_padded(x, 1, 2) for x in (q, k, v))
        out = _fused_attention(q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
        return out[:, :length]

    return model.clone(attention_fn=attention).apply, variables


def padded_channels(model: nn.Conv, variables: Variables) -> Rewritten:
    def apply(variables: Variables, x: jax.Array) -> jax.Array:
        kernel = _padded(_padded(variables["params"]["kernel"].astype(x.dtype), 2, 8), 3, 8)
        y = lax.conv_general_dilated(_padded(x, 3, 8), kernel, (1, 1), "SAME", None, None, NHWC)
        return y[..., : model.features]

    return apply, variables


def dense_stem(model: ResNet, variables: Variables) -> Rewritten:
    return _intercepted(model, _space_to_depth), variables


def folded(model: nn.Module, variables: Variables, images: np.ndarray) -> Rewritten:
    """Each batch norm is folded into the convolution before it, once, ahead of time."""
    params, statistics = map(
        traverse_util.flatten_dict, (variables[c] for c in ("params", "batch_stats"))
    )
    calls = []

    def record(
        method: Function, arguments: Arguments, options: Options, context: InterceptorContext
    ) -> Tree:
        if isinstance(context.module, nn.Conv | nn.BatchNorm) and context.method_name == "__call__":
            calls.append((context.module.path, getattr(context.module, "epsilon", None)))
        return method(*arguments, **options)

    jax.eval_shape(_intercepted(model, record), variables, images)
    for (conv, _), (norm, epsilon) in pairwise(calls):
        if epsilon is not None:
            scale = params[*norm, "scale"] / np.sqrt(statistics[*norm, "var"] + epsilon)
            params[*conv, "kernel"] = params[*conv, "kernel"] * scale
            params[*norm, "bias"] = params[*norm, "bias"] - statistics[*norm, "mean"] * scale

    def bias_only(
        method: Function, arguments: Arguments, options: Options, context: InterceptorContext
    ) -> Tree:
        if isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__":
            return arguments[0] + context.module.get_variable("params", "bias")
        return _space_to_depth(method, arguments, options, context)

    half = jax.tree.map(
        partial(np.asarray, dtype=model.dtype), traverse_util.unflatten_dict(params)
    )
    return _intercepted(model, bias_only), {"params": half}


def _space_to_depth(
    method: Function, arguments: Arguments, options: Options, context: InterceptorContext
) -> Tree:
    """ResNet's 7x7 stem at stride 2 becomes 4x4 at stride 1, over 16 channels."""
    conv = context.module
    if context.method_name != "__call__" or getattr(conv, "kernel_size", None) != (7, 7):
        return method(*arguments, **options)
    x = _padded(arguments[0].astype(conv.dtype), 3, 4)
    kernel = conv.get_variable("params", "kernel").astype(conv.dtype)
    kernel = jnp.pad(kernel, [(1, 0), (1, 0), (0, 1), (0, 0)])
    batch, height, width, _ = x.shape
    x = x.reshape(batch, height // 2, 2, width // 2, 2, 4).swapaxes(2, 3)
    x = x.reshape(batch, height // 2, width // 2, 16)
    kernel = kernel.reshape(4, 2, 4, 2, 4, -1).swapaxes(1, 2).reshape(4, 4, 16, -1)
    return lax.conv_general_dilated(x, kernel, (1, 1), [(2, 1), (2, 1)], None, None, NHWC)
