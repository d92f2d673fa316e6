"""A sink that is concatenated to the scores is taken out again, from the gradient too."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.io import reading
from stablehlo_passes.ir import Rewriter
from stablehlo_passes.passes.raise_attention.preparing.concatenations import split_sink_columns
from tests.passes.attention.support import HEADS, LENGTH, attend, qkv
from tests.support import lower, normal, relative_error, run

WITH_SINK = re.compile(rf"[<x]{LENGTH + 1}x")
BOUNDS = {"float32": 1e-5, "bfloat16": 3e-2}
SHIFTS = {
    "none": lambda x: x,
    "stopped": lambda x: x - jax.lax.stop_gradient(x.max(-1, keepdims=True)),
    "differentiated": lambda x: x - x.max(-1, keepdims=True),
}


def with_sink(first=False, shift=SHIFTS["none"], dtype="float32", **placed):
    def model(q, k, v, sink):
        def softmax(scores):
            shape = (*scores.shape[:-1], 1)
            column = jnp.broadcast_to(sink[:, None, None], shape, **placed).astype(dtype)
            pieces = [scores.astype(dtype), column]
            weights = jax.nn.softmax(shift(jnp.concatenate(pieces[:: -1 if first else 1], -1)))
            return weights[..., 1:] if first else weights[..., :-1]

        return attend(q, k, v, softmax=softmax)

    return model


def training(model):
    def step(d_out, *arguments):
        out, backward = jax.vjp(model, *arguments)
        return out, *backward(d_out)

    return step


def inputs(dtype="float32", heads=HEADS):
    q, k, v = qkv(dtype=dtype, heads=heads)
    return normal(q.shape, dtype, seed=7), q, k, v, normal((heads,), dtype, seed=8) + 2


def formula(*arguments):
    """The result and the gradients, in float64."""
    d_out, q, k, v, sink = (np.asarray(x).astype(np.float64) for x in arguments)
    scale = q.shape[-1] ** -0.5
    e, of_sink = np.exp(np.einsum("bthd,bshd->bhts", q, k) * scale), np.exp(sink)[:, None, None]
    total = e.sum(-1, keepdims=True) + of_sink
    p, d_p = e / total, np.einsum("bthd,bshd->bhts", d_out, v)
    mean = (p * d_p).sum(-1, keepdims=True)
    d_s = p * (d_p - mean) * scale
    return (
        np.einsum("bhts,bshd->bthd", p, v),
        np.einsum("bhts,bshd->bthd", d_s, k),
        np.einsum("bhts,bthd->bshd", d_s, q),
        np.einsum("bhts,bthd->bshd", p, d_out),
        -(of_sink / total * mean).sum((0, 2, 3)),
    )


def text_of(module):
    assert module.raw.operation.verify()
    return str(module.raw)


def simplified(function, arguments):
    rewriter = Rewriter(reading.read(lower(function, *arguments)))
    simplify(rewriter)
    return rewriter


def split(function, arguments):
    rewriter = simplified(function, arguments)
    assert split_sink_columns(rewriter)
    assert not split_sink_columns(rewriter)
    text = text_of(rewriter.module)
    assert not WITH_SINK.search(text)
    return text


def assert_close(actual, expected, dtype="float32"):
    for x, y in zip(actual, expected, strict=True):
        assert relative_error(x, y) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize("first", [False, True])
def test_results_and_gradients(first, shift, dtype):
    arguments = inputs(dtype)
    text = split(training(with_sink(first, SHIFTS[shift], dtype)), arguments)
    assert_close(run(text, *arguments), formula(*arguments), dtype)


def vmapped(q, k, v, sink):
    one = lambda *each: with_sink()(*(x[None] for x in each), sink)[0]  # noqa: E731
    return jax.vmap(one)(q, k, v)


def grouped(q, k, v, sink):
    """The scores are [batch, group, head, query, key] until the sink joins them."""
    q, k = (x.reshape(*x.shape[:2], 2, 2, -1) for x in (q, k))
    scores = jnp.einsum("btghd,bsghd->bghts", q, k) * q.shape[-1] ** -0.5
    column = jnp.broadcast_to(sink.reshape(2, 2, 1, 1), (*scores.shape[:-1], 1))
    joined = jnp.concatenate([scores, column], -1).reshape(-1, 4, LENGTH, LENGTH + 1)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(joined)[..., :-1], v)


@pytest.mark.parametrize("model", [vmapped, grouped, jax.checkpoint(with_sink())])
def test_other_spellings(model):
    arguments = inputs(heads=4)
    assert_close(run(split(training(model), arguments), *arguments), formula(*arguments))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("numpy", [np, jnp])
def test_layers_that_share_a_mask_with_a_column_for_the_sink(numpy, first):
    def model(q, k, v, sink):
        visible = numpy.tri(LENGTH, LENGTH + 1, 3, dtype=bool)
        layer = with_sink(first, lambda x: jnp.where(visible, x, -1e30))
        return layer(layer(q, k, v, sink), k, v, sink)

    step, arguments = training(model), inputs()
    assert_close(run(split(step, arguments), *arguments), step(*arguments))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        *tensors, sink = inputs(heads=4)
        arguments = [*jax.device_put(tensors, P("data", None, "model")), sink]
        text = split(training(with_sink(out_sharding=P("data", "model"))), arguments)
    assert "sdy.sharding_constraint" in text


@pytest.mark.parametrize(
    "use",
    [
        lambda x, p: p,
        lambda x, p: p[..., 1:],
        lambda x, p: jnp.cumsum(p, -1)[..., :-1],
        lambda x, p: p.reshape(LENGTH + 1, LENGTH).sum(0),
        lambda x, p: (p[..., :-1], x.argmax(-1)),
        lambda x, p: jax.lax.optimization_barrier(p)[..., :-1],
        lambda x, p: jnp.exp(x)[..., :-1],
    ],
    ids=["returned", "sliced", "scanned", "reshaped", "argmax", "barrier", "not summed"],
)
def test_nothing_changes_if_keys_and_sink_are_needed_together(use):
    def model(q, k, sink):
        x = jnp.concatenate([q @ k.T, sink], -1)
        return use(x, jax.nn.softmax(x))

    rewriter = simplified(model, [normal((LENGTH, n), "float32") for n in (8, 8, 1)])
    before = text_of(rewriter.module)
    assert not split_sink_columns(rewriter)
    assert text_of(rewriter.module) == before
