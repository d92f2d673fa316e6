"""Attention is fused under `jax.grad` of a `shard_map`, or else nothing is computed twice."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stablehlo_passes as shp
from stablehlo_passes.framework.passes import Pass
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.io import reading
from stablehlo_passes.ir import Rewriter
from stablehlo_passes.ir.sharding import ShardMap
from stablehlo_passes.passes.raise_attention.preparing.concatenations import (
    paths_among,
    split_sink_columns,
)
from stablehlo_passes.passes.raise_attention.preparing.draft import Draft
from stablehlo_passes.passes.raise_attention.preparing.shard_maps import Recomputation, gradient_of
from stablehlo_passes.pipelines import PASSES
from tests.passes.attention.support import LOWEST, attend, reason_declined
from tests.passes.attention.test_sharding import (
    BY_BATCH_AND_HEAD,
    inputs,
    mesh,
    placed,
    training,
)
from tests.support import lower, lowered_for_cuda

pytestmark = [
    pytest.mark.slow,
    pytest.mark.each_jax,
    pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices"),
]


def mapped(model, *more_specs, spec=BY_BATCH_AND_HEAD, kind=AxisType.Auto, **options):
    specs = {"in_specs": (spec, spec, spec, *more_specs), "out_specs": spec}
    return jax.shard_map(model, mesh=mesh(kind), **specs, **options)


def simplified(text):
    rewriter = Rewriter(reading.read(text))
    simplify(rewriter)
    return rewriter


def recompute_scores(rewriter):
    """Whether the first shard_map's softmax goes into its gradient, whatever the matcher says."""
    forward = next(op for op in rewriter.module.body.walk() if op.name == ShardMap.NAME)
    [path] = paths_among(forward.regions[0].ops)
    if not (backward := gradient_of(forward, path.product)):
        return False
    pair = Recomputation(rewriter, forward, backward, [path.product])
    draft = Draft(rewriter, (forward, backward), pair.build())
    is_recomputed = path.exponential.result in pair.copies[1]
    draft.seal()
    draft.keep()
    split_sink_columns(rewriter)
    return is_recomputed


def square_residuals(module):
    """The types of what passes between shard_maps with an entry for each query and key."""
    maps = [op for op in module.body.walk() if op.name == ShardMap.NAME]
    return [x.dtype.name for op in maps for x in op.results if x.shape[-2:] == (24, 24)]


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("manual", "spec"), [({"data", "model"}, BY_BATCH_AND_HEAD), ({"data"}, P("data"))]
)
def test_meshes(fused_locally, manual, spec, kind, check_vma):
    with jax.set_mesh(mesh(kind)):
        model = mapped(attend, spec=spec, kind=kind, axis_names=manual, check_vma=check_vma)
        fused = fused_locally(training(model), *inputs(BY_BATCH_AND_HEAD, kind))
    assert fused.operand_shapes[0] == (2, 24, 2, 16)


def late_division(q, k, v):
    scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32) / 4
    e = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    out = jnp.einsum("bhts,bshd->bhtd", e.astype(v.dtype), v) / e.sum(-1, keepdims=True)
    return out.astype(v.dtype).swapaxes(1, 2)


def after_a_branch(q, k, v):
    return attend(jax.lax.cond(q[0, 0, 0, 0] > 0, lambda: q + k, lambda: q - k), k, v)


MODELS = {
    "library": mapped(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True)),
    "one tensor": mapped(lambda q, k, v: attend(q, q, q)),
    "one tensor three times": lambda q, k, v: mapped(attend)(q, q, q),
    "computed": mapped(lambda q, k, v: attend((q + v) * 0.5, jnp.tanh(k), v)),
    "widened": mapped(lambda *xs: attend(*(x.astype("float32") for x in xs)).astype("bfloat16")),
    "repeated": mapped(lambda q, *xs: attend(q, *(jnp.repeat(x[:, :, :1], 2, 2) for x in xs))),
    "late division": mapped(late_division),
    "branch": mapped(after_a_branch),
    "collective": mapped(lambda q, k, v: attend(q, k + jax.lax.pmean(k, "model"), v)),
    "layers": mapped(lambda q, k, v: attend(q + attend(q, k, v), k, v)),
    "regions": lambda q, k, v: mapped(attend)(q + mapped(attend)(q, k, v), k, v),
    "checkpoint": jax.checkpoint(mapped(attend)),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(fused_locally, name):
    fused_locally(training(MODELS[name]), *inputs(BY_BATCH_AND_HEAD))


def test_a_causal_mask_is_rebuilt_from_the_padding(fused_locally):
    def model(q, k, v, real):
        mask = jnp.tri(24, dtype=bool) & real[:, None, None]
        return attend(q, k, v, lambda s: jnp.where(mask, s, LOWEST))

    real = np.arange(24) < np.arange(3, 27, 3)[:, None]
    real = jax.device_put(real, NamedSharding(mesh(), P("data")))
    step, arguments = training(mapped(model, P("data"))), [*inputs(BY_BATCH_AND_HEAD), real]
    assert not square_residuals(reading.read(fused_locally(step, *arguments).text))


def test_a_bias_that_the_shards_share(fused_locally):
    model = mapped(lambda q, k, v, bias: attend(q, k, v, lambda s: s + bias), P("model"))
    fused_locally(training(model), *inputs(BY_BATCH_AND_HEAD), placed(P("model"), (4, 24, 24)))


def clipped(q, k, v):
    return attend(q, k, v, lambda s: jnp.clip(s, -2, 2))


def test_only_the_attention_that_is_fused_is_computed_again():
    step = training(mapped(lambda q, k, v: attend(q + clipped(q, k, v), k, v)))
    arguments = inputs(BY_BATCH_AND_HEAD)
    fast = shp.optimize(step, pipeline="raise-attention,cudnn-attention", target="cuda")
    text = fast.lower(*arguments).as_text()
    assert text.count("stablehlo.exponential") == 1
    assert "Backward" in text
    fast.check(*arguments)


@pytest.mark.parametrize(
    ("model", "spec"),
    [
        (mapped(clipped), BY_BATCH_AND_HEAD),
        (mapped(attend, spec=P("data"), axis_names={"data"}), P("data", "model")),
    ],
    ids=["clipped", "a sharded sequence"],
)
def test_nothing_changes_for_an_attention_that_is_declined(model, spec):
    text = lower(training(model), *inputs(spec))
    assert str(reading.read(shp.rewrite(text, "raise-attention").text).raw) == str(
        simplified(text).module.raw
    )


def test_the_remark_names_what_keeps_it_from_being_fused_with_its_gradient():
    reason = reason_declined(training(mapped(clipped)), *inputs(BY_BATCH_AND_HEAD))
    assert "maximum to the scores" in reason
    assert "returned" not in reason


def test_a_second_run_changes_nothing():
    text = lower(training(MODELS["regions"]), *inputs(BY_BATCH_AND_HEAD))
    once = shp.rewrite(text, "raise-attention").text
    assert shp.rewrite(once, "raise-attention").text == once


def test_a_sharding_that_stands_for_a_sum_is_a_wall():
    model = mapped(attend, spec=P("data"), axis_names={"data"})
    text = lower(training(model), *inputs(P("data")))
    text, count = re.subn(r"(in_shardings=\[<[^>]*)>", r'\1, unreduced={"model"}>', text)
    assert count == 2
    assert not recompute_scores(simplified(text))


def test_a_residual_that_is_sharded_otherwise_on_its_way_is_another_value():
    def forward(q, k):
        e = jnp.exp(jnp.einsum("bthd,bshd->bhts", q, k))
        return e / e.sum(-1, keepdims=True)

    def model(q, k):
        p = jax.shard_map(forward, mesh=mesh(), in_specs=P("data"), out_specs=P("data"))(q, k)
        return jax.shard_map(jnp.sin, mesh=mesh(), in_specs=P("model"), out_specs=P("model"))(p)

    assert not recompute_scores(simplified(lower(model, *inputs(P("data"))[:2])))


class Recompute(Pass):
    """Computes every softmax again, whatever the matcher would say."""

    name = "recompute"
    exact = False

    def run(self, context):
        simplify(context.rewriter)
        assert recompute_scores(context.rewriter)
        context.rewritten("computed the scores again")


def keep(x):
    key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("data"))
    return jax.random.bernoulli(key, 0.9, x.shape)


def with_sink(s, per_head):
    column = jnp.broadcast_to(per_head[:, None, None], (*s.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([s, column], -1))[..., :-1]


@pytest.mark.parametrize(
    ("softmax", "passed"),
    [
        (lambda s, _: jax.nn.softmax(s) * (keep(s).astype(s.dtype) / 0.9), ["bool"]),
        (lambda s, _: jnp.where(keep(s), jax.nn.softmax(s) / 0.9, 0), ["bool"]),
        (lambda s, per_head: jax.nn.softmax(s * jnp.cos(per_head)[:, None, None]), []),
        (lambda s, per_head: jax.nn.softmax(s / (1 + (per_head**2).sum())), []),
        (with_sink, []),
    ],
    ids=["dropout by a factor", "dropout by a select", "per-head factor", "scalar", "sink"],
)
def test_what_is_passed(fused_locally, softmax, passed, monkeypatch):
    def model(q, k, v, per_head):
        return attend(q, k, v, softmax=lambda s: softmax(s, per_head.astype(s.dtype)))

    step = jax.jit(training(mapped(model, P("model"))))
    arguments = [*inputs(BY_BATCH_AND_HEAD), placed(P("model"), (4,))]
    monkeypatch.setitem(PASSES, Recompute.name, Recompute)
    for text in (lower(step, *arguments), lowered_for_cuda(step, *arguments)):
        before, after = (shp.rewrite(text, name).text for name in ("simplify", Recompute.name))
        assert square_residuals(reading.read(after)) == passed
        assert after.count("stablehlo.xor") == before.count("stablehlo.xor")
        assert "x25x" not in after
    fused_locally(step, *arguments)
