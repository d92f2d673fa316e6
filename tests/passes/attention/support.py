"""What the attention tests share. On a GPU they run cuDNN, and elsewhere the expansion."""

import contextlib
import dataclasses
import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.backends.cudnn import versions
from stablehlo_passes.io import reading, writing
from stablehlo_passes.ir import guard
from stablehlo_passes.ir.effects import OWN_REGION, ops_outside_own_decompositions
from stablehlo_passes.runtime.session import Session
from tests.support import lowered_for_cuda, normal, relative_error

PIPELINE = "raise-attention,cudnn-attention"
BATCH, LENGTH, HEADS, DEPTH = 2, 24, 3, 16
TARGET = r"@__cudnn\$fmha(\w+)"
LOWEST = float(jnp.finfo(jnp.float32).min)
BOUNDS = {"bfloat16": 2 * 2.0**-7, "float16": 2 * 2.0**-10, "float32": 2 * 2.0**-10}
"""Two epsilons of the type to which the products round their operands. For f32 that is TF32."""


def qkv(queries=LENGTH, keys=LENGTH, heads=HEADS, key_heads=None, depth=DEPTH, dtype="bfloat16"):
    per_key = (BATCH, keys, key_heads or heads, depth)
    shapes = [(BATCH, queries, heads, depth), per_key, per_key]
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def wide(x):
    """f32, unless the oracle runs the model in f64."""
    return jnp.promote_types(x.dtype, jnp.float32)


def attend(q, k, v, logits=lambda scores: scores, softmax=jax.nn.softmax):
    """Attention on [batch, length, head, depth], with [batch, head, query, key] scores in f32."""
    scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=wide(q))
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


@contextlib.contextmanager
def rewriting_each_module_once():
    """A function is lowered to be shown, to be run and for CUDA, mostly to the same module."""
    results = {}

    rewrite = Session.rewrite

    def run(session, copy_module, module=None):
        if module:
            return rewrite(session, copy_module, module)
        key = writing.to_text(copy_module()), session.pipeline, session.target, *session.required
        if key not in results:
            results[key] = rewrite(dataclasses.replace(session, estimates=False), copy_module)
        module, report = results[key]
        return reading.read(module), dataclasses.replace(report, entries=[*report.entries])

    with mock.patch.object(Session, "rewrite", run):
        yield


class Fused:
    """Checks that a function's attention is fused, with the results of `jax.jit`.

    Only comparing those compiles anything, so `compare=False` suits a test that needs no numbers.
    """

    @rewriting_each_module_once()
    def __init__(self, function, *arguments, pipeline=PIPELINE, compare=True, **options):
        fast = shp.optimize(function, pipeline=pipeline, target="cuda", fallback=False, **options)
        self.report = fast.report(*arguments)
        assert self.report.rewrites("cudnn-attention"), self.report
        assert not self.report.declines("raise-attention"), self.report
        assert not self.report.declines("cudnn-attention"), self.report
        self.text = fast.lower(*arguments).as_text()
        again = shp.rewrite(self.text, "raise-attention").report
        assert not again.entries, again
        self.is_guarded = OWN_REGION in self.text
        self.description = self.report.rewrites("raise-attention")[0].message
        # Only the guard and the merging of parts may have an exponential.
        if not self.is_guarded and not re.search("dropout|sink", self.description):
            assert "stablehlo.exponential " not in self.text
        if compare:
            fast.check(*arguments)
        self.fast = fast
        self.calls = [line for line in self.text.splitlines() if "@__cudnn$fmha" in line]
        self.targets = re.findall(TARGET, self.text)
        assert re.findall(TARGET, lowered_for_cuda(fast, *arguments)) == self.targets

    def stores_outside_guards(self, shape):
        """Whether the usual path has a tensor whose last dimensions are these."""
        ops = ops_outside_own_decompositions(reading.read(self.text))
        return any(x.shape[-len(shape) :] == shape for op in ops for x in op.results)

    @property
    def config(self):
        text = re.search(r'backend_config = "([^"]*)"', self.calls[0])[1]
        return json.loads(text.replace("\\22", '"'))["cudnn_fmha_backend_config"]

    @property
    def operand_shapes(self):
        """Those of the first call."""
        signature = re.search(r"\} : \((.*?)\) ->", self.calls[0])[1]
        return [tuple(map(int, re.findall(r"(\d+)x", x))) for x in signature.split(", ")]


def accurate(model, *arguments, cotangent=None, argnums=(0, 1, 2), **options):
    """Checks that it is fused, and near its own run in float64, in the result and each gradient."""
    if cotangent is None:
        cotangent = normal(jax.eval_shape(model, *arguments).shape, "float32", seed=99)

    def step(cotangent, *arguments):
        def varied(*values):
            given = dict(zip(argnums, values, strict=True))
            return model(*(given.get(i, x) for i, x in enumerate(arguments)))

        out, backward = jax.vjp(varied, *(arguments[i] for i in argnums))
        return out, *backward(cotangent.astype(out.dtype))

    def widened(x):
        return np.asarray(x, np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x

    fused = Fused(step, cotangent, *arguments, **options)
    with jax.enable_x64():
        expected = jax.device_get(jax.jit(step)(*map(widened, (cotangent, *arguments))))
    errors = list(map(relative_error, fused.fast(cotangent, *arguments), expected))
    assert all(error < BOUNDS[arguments[0].dtype.name] for error in errors), errors
    return fused


def is_replayed(function, *arguments):
    """Whether a guard takes its slow branch for these arguments, whose results must be finite."""

    def with_nan_for_the_original(b, is_wrong, fast, inputs, _, guarded=guard.guarded):
        return guarded(b, is_wrong, fast, inputs, lambda *_: [b.full(x.type, np.nan) for x in fast])

    # A new function, so that JAX has no lowering of it from before.
    fast = shp.optimize(
        lambda *given: function(*given), pipeline=PIPELINE, target="cuda", require="cudnn-attention"
    )
    with mock.patch.object(guard, "guarded", with_nan_for_the_original):
        return not all(np.isfinite(x).all() for x in jax.tree.leaves(fast(*arguments)))


def skip_without_score_mod():
    if versions.jaxlib() < (0, 11, 2):
        pytest.skip("XLA has no score_mod")


def reason_declined(function, *arguments, pipeline=PIPELINE, target="cuda"):
    fast = shp.optimize(function, pipeline=pipeline, target=target, fallback=False)
    report = fast.report(*arguments)
    assert not report.rewrites("cudnn-attention"), report
    assert report.declines(), report
    return report.declines()[0].message
