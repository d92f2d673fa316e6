"""What the attention tests share. On a GPU they run cuDNN, and elsewhere the expansion."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np

import stablehlo_passes as shp
from tests.support import lowered_for_cuda, normal

PIPELINE = "raise-attention,cudnn-attention"
BATCH, LENGTH, HEADS, DEPTH = 2, 24, 3, 16
TARGET = r"@__cudnn\$fmha(\w+)"
LOWEST = float(jnp.finfo(jnp.float32).min)


def qkv(queries=LENGTH, keys=LENGTH, heads=HEADS, key_heads=None, depth=DEPTH, dtype="bfloat16"):
    per_key = (BATCH, keys, key_heads or heads, depth)
    shapes = [(BATCH, queries, heads, depth), per_key, per_key]
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def attend(q, k, v, logits=lambda scores: scores, softmax=jax.nn.softmax):
    """Attention on [batch, length, head, depth], with [batch, head, query, key] scores in f32."""
    scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32)
    weights = softmax(logits(scores * q.shape[-1] ** -0.5))
    return jnp.einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)


def with_gradients(function, argnums=(0, 1, 2)):
    """Gives the result and the gradients of a fixed random weighting of it."""

    def loss(*arguments):
        out = function(*arguments)
        return jnp.sum(out * normal(out.shape, "float32", seed=99)), out

    def differentiated(*arguments):
        gradients, out = jax.grad(loss, argnums, has_aux=True)(*arguments)
        return out, gradients

    return differentiated


def padding(lengths, size=LENGTH):
    """[batch, 1, query, key]; as Flax makes it, a padded query sees no key at all."""
    real = np.arange(size) < np.array(lengths)[:, None]
    return (real[:, :, None] & real[:, None, :])[:, None]


class Fused:
    """Checks that a function's attention is fused, with the results of `jax.jit`."""

    def __init__(self, function, *arguments, pipeline=PIPELINE, **options):
        fast = shp.optimize(function, pipeline=pipeline, target="cuda", fallback=False, **options)
        self.report = fast.report(*arguments)
        assert self.report.rewrites("cudnn-attention"), self.report
        assert not self.report.declines("raise-attention"), self.report
        assert not self.report.declines("cudnn-attention"), self.report
        self.text = fast.lower(*arguments).as_text()
        assert "stablehlo.exponential" not in self.text
        fast.check(*arguments)
        self.calls = [line for line in self.text.splitlines() if "@__cudnn$fmha" in line]
        self.targets = re.findall(TARGET, self.text)
        assert re.findall(TARGET, lowered_for_cuda(fast, *arguments)) == self.targets

    @property
    def config(self):
        text = re.search(r'backend_config = "([^"]*)"', self.calls[0])[1]
        return json.loads(text.replace("\\22", '"'))["cudnn_fmha_backend_config"]

    @property
    def operand_shapes(self):
        """Those of the first call."""
        signature = re.search(r"\} : \((.*?)\) ->", self.calls[0])[1]
        return [tuple(map(int, re.findall(r"(\d+)x", x))) for x in signature.split(", ")]


def reason_declined(function, *arguments, pipeline=PIPELINE, target="cuda"):
    fast = shp.optimize(function, pipeline=pipeline, target=target, fallback=False)
    report = fast.report(*arguments)
    assert not report.rewrites("cudnn-attention"), report
    assert report.declines(), report
    return report.declines()[0].message
