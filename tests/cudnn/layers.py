"""Small models of attention, and a reader for the calls that they become."""

import json

import jax
import jax.numpy as jnp
import numpy as np

from stablehlo_passes.backends.cudnn.attention.calls import CONFIG_KEY
from stablehlo_passes.io import reading
from stablehlo_passes.ir.ops import CustomCall
from tests.support import normal


def attend(x, bias=0.0, causal=False):
    scores = jnp.einsum("bthd,bshd->bhts", x, x).astype(bias_type(x)) / 8 + bias
    if causal:
        scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores).astype(x.dtype), x)


def bias_type(x):
    return jnp.promote_types(x.dtype, jnp.float32)


def training(layer=attend, argnums=0):
    return jax.grad(lambda *args: jnp.sin(layer(*args).astype(bias_type(args[0]))).sum(), argnums)


def tokens(length=32, depth=16):
    return normal((1, length, 2, depth))


def in_float64(function, *arguments):
    with jax.enable_x64():
        return jax.device_get(jax.jit(function)(*(np.float64(x) for x in arguments)))


def calls_in(text):
    """Triples of a call's target, its operands' types and its configuration."""
    return [
        (op.target, [x.type for x in op.operands], json.loads(config)[CONFIG_KEY])
        for op in reading.read(text).find(CustomCall)
        if isinstance(config := op.attribute("backend_config"), str) and CONFIG_KEY in config
    ]
