import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.xla_metadata import set_xla_metadata

import stablehlo_passes as shp
from tests.passes.attention.support import (
    LENGTH,
    PIPELINE,
    attend,
    qkv,
    reason_declined,
    with_gradients,
)
from tests.support import lower, normal

pytestmark = pytest.mark.each_jax


def with_custom_gradient(change):
    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, None), lambda _, g: (change(g),))
    return identity


def returning_probabilities(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k))
    return jnp.einsum("bhts,bshd->bthd", weights, v), weights


def attending(**changes):
    return lambda q, k, v: attend(q, k, v, **changes)


def softmax_plus_one(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / (1 + weights.sum(-1, keepdims=True))


def shifted_by_column(scores):
    weights = jnp.exp(scores - scores.max(-2, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def with_two_sinks(scores):
    return jax.nn.softmax(jnp.concatenate([scores, jnp.zeros_like(scores[..., :2])], -1))[..., :-2]


def masking_the_exponentials(scores):
    weights = jnp.exp(scores) * jnp.tri(LENGTH)
    return weights / weights.sum(-1, keepdims=True)


CLIP = with_custom_gradient(lambda g: jnp.clip(g, -0.1, 0.1))
NEAR_MISSES = {
    "cap them first": attending(logits=lambda s: 5 * jnp.tanh((s + jnp.eye(LENGTH)) / 5)),
    "are returned": returning_probabilities,
    "not over the keys": attending(softmax=lambda s: jax.nn.softmax(s, axis=-2)),
    "exactly their own sum": attending(softmax=softmax_plus_one),
    "not divided by": attending(softmax=shifted_by_column),
    "does not hide a key": attending(logits=lambda s: jnp.where(jnp.tri(LENGTH), s, -3.0)),
    "use -1e4 or less": attending(logits=lambda s: -jnp.where(jnp.tri(LENGTH), s, -1e9)),
    "if it is a mask, use jnp.where": attending(logits=lambda s: s * jnp.tri(LENGTH)),
    "scaled by what depends on them": attending(logits=lambda s: s / s.std(-1, keepdims=True)),
    "not filled with one number": attending(logits=lambda s: jnp.where(s > 0, s, -1e9)),
    "can't apply concatenate": attending(softmax=with_two_sinks),
    "changed before they are summed": attending(softmax=masking_the_exponentials),
    "a part of the scores is updated": attending(logits=lambda s: s.at[:, :, 1:, 1:].add(1)),
    "custom_vjp": with_gradients(attending(logits=CLIP)),
    "the backward pass": with_gradients(attending(softmax=lambda s: CLIP(jax.nn.softmax(s)))),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_says_why(reason):
    assert reason in reason_declined(NEAR_MISSES[reason], *qkv())


@jax.custom_jvp
def masked_straight_through(scores):
    return jnp.where(jnp.tri(LENGTH, k=-1), scores, -1e9)


masked_straight_through.defjvp(lambda xs, tangents: (masked_straight_through(*xs), *tangents))


def biased_after_the_shift(scores, bias):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True) + bias)
    return weights / weights.sum(-1, keepdims=True)


def summed_from_one(scores):
    weights = jnp.exp(scores)
    return weights / jax.lax.reduce(weights, np.float32(1), lambda a, b: a + b, [3])[..., None]


UNSAFE = {
    "the backward pass": lambda s, x: jax.nn.softmax(masked_straight_through(s)),
    "can't apply add": biased_after_the_shift,
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_what_a_kernel_would_get_wrong_is_declined(reason):
    def model(q, k, v, x):
        return attend(q, k, v, softmax=lambda scores: UNSAFE[reason](scores, x))

    x = normal((LENGTH, LENGTH), "float32")
    assert reason in reason_declined(with_gradients(model), *qkv(), x)


def test_a_sum_that_starts_from_one():
    assert "their own sum" in reason_declined(attending(softmax=summed_from_one), *qkv())


def test_values_that_are_computed_from_the_probabilities():
    def model(q, k, x):
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k))
        v = jnp.tanh(jnp.einsum("bhts,bthd->bshd", weights, x))
        return jnp.einsum("bhts,bshd->bthd", weights, v)

    assert "after their own gradient" in reason_declined(model, *qkv())


def test_a_gradient_that_is_only_scaled_keeps_its_scale():
    model = with_gradients(attending(logits=with_custom_gradient(lambda g: -3 * g)))
    assert shp.optimize(model, pipeline=PIPELINE, require="cudnn-attention").check(*qkv()).agrees


def test_forward_mode_is_declined():
    assert reason_declined(lambda *xs: jax.jvp(attend, xs, xs), *qkv())


def test_a_symbolic_batch_gets_one_remark():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 24, 3, 16"), jnp.bfloat16)
    exported = jax.export.export(jax.jit(jax.grad(lambda *xs: attend(*xs).sum())))(x, x, x)
    [entry] = shp.rewrite(exported, PIPELINE).report.entries
    assert "symbolic" in entry.message


@pytest.mark.parametrize("empty", ["queries and keys", "values"])
def test_a_head_size_of_zero(empty):
    def model(q, k, v):
        return jax.nn.softmax(q @ k.mT) @ v.reshape(2, LENGTH, 3, v.shape[2] // 3).swapaxes(1, 2)

    q = normal((2, 3, LENGTH, 8 * (empty == "values")))
    v = normal((2, LENGTH, 24 * (empty != "values")))
    assert not shp.rewrite(lower(model, q, q, v), PIPELINE).report.rewrites()


@pytest.mark.parametrize("model", [attend, with_gradients(attend)])
def test_a_second_run_leaves_the_decompositions_alone(model):
    once = shp.rewrite(lower(model, *qkv()), "raise-attention")
    assert once.report.rewrites()
    assert not shp.rewrite(once.text, "raise-attention").report.entries


def test_f64_operands():
    with jax.enable_x64():
        assert "q, k or v is f64" in reason_declined(attend, *qkv(dtype="float64"))


def with_metadata(x):
    with set_xla_metadata(tag="mine"):
        return jnp.where(jnp.tri(LENGTH, dtype=bool), x, -1e9)


STOPS = {
    "maximum": lambda x: jnp.clip(x, 0, 1),
    "sine": jnp.sin,
    "optimization_barrier": jax.lax.optimization_barrier,
    "f8E4M3FN": lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype),
    "reverse": lambda x: x[..., ::-1],
    "sort": jnp.sort,
    "mhlo.frontend_attributes": with_metadata,
}


@pytest.mark.parametrize("name", STOPS)
@pytest.mark.parametrize("place", ["scores", "probabilities"])
@pytest.mark.parametrize("is_batched", [True, False])
def test_whichever_op_stops_the_trace_is_named(name, place, is_batched):
    def model(q, k, v):
        before, after = (
            STOPS[name] if place == x else jnp.asarray for x in ("scores", "probabilities")
        )
        return after(jax.nn.softmax(before(q @ k.mT))) @ v

    x = normal((2, LENGTH, 16) if is_batched else (LENGTH, 16))
    reason = reason_declined(model, x, x, x)
    assert name in reason
    assert place in reason


def test_a_softmax_in_a_function_that_is_not_inlined():
    def softmax(scores):
        with set_xla_metadata(tag="mine"):
            return jax.jit(jax.nn.softmax)(scores)

    assert "mhlo.frontend_attributes" in reason_declined(attending(softmax=softmax), *qkv())


def test_a_remark_names_every_obstacle_and_no_consequence():
    def model(q, k, v):
        return attend(q, k, v, jnp.sin, lambda s: jnp.sqrt(jax.nn.softmax(s)))

    with jax.default_matmul_precision("highest"):
        arguments = qkv(queries=8, dtype="float32")
        reason = reason_declined(
            with_gradients(model), *arguments, pipeline="default", target="cuda:sm_75"
        )
    for obstacle in ("sine to the scores", "sqrt to the probabilities", "highest", "sm_80"):
        assert obstacle in reason
    assert reason.count("Also") == 3


def test_pooling_with_one_query_is_too_small():
    reason = reason_declined(with_gradients(attend), *qkv(queries=1), pipeline="default")
    assert "two queries" in reason
    assert "several" not in reason and "backward" not in reason


def test_scores_that_a_vmap_over_the_bias_repeats():
    def model(q, k, v, biases):
        return jax.vmap(lambda bias: attend(q, k, v, lambda s: s + bias))(biases)

    assert "broadcast" in reason_declined(model, *qkv(), normal((3, LENGTH, LENGTH), "float32"))


def test_a_learned_factor_after_a_mask():
    def model(q, k, v, scale):
        return attend(q, k, v, lambda s: jnp.where(jnp.tri(LENGTH), s, -1e9) * scale)

    step = with_gradients(model, (0, 3))
    assert "scale the scores first" in reason_declined(step, *qkv(), np.float32(2))


@pytest.mark.parametrize(
    ("dtype", "length", "depth", "is_causal", "has_dropout", "pays"),
    [
        ("float32", 64, 64, False, False, False),
        ("float32", 128, 64, False, False, True),
        ("float32", 128, 64, True, True, False),
        ("float32", 256, 64, False, True, True),
        ("bfloat16", 256, 64, True, True, True),
        ("bfloat16", 64, 64, False, True, False),
        ("bfloat16", 512, 64, False, True, True),
        ("bfloat16", 4096, 128, False, True, True),  # Little time, but 3/4 of the memory.
    ],
)
def test_default_takes_what_pays(dtype, length, depth, is_causal, has_dropout, pays):
    def loss(x, keep):
        def softmax(s):
            weights = jax.nn.softmax(jnp.where(jnp.tri(length), s, -1e9) if is_causal else s)
            return weights * keep if has_dropout else weights

        return attend(x, x, x, softmax=softmax).sum()

    x = jax.ShapeDtypeStruct((64, length, 12, depth), dtype)
    text = lower(jax.grad(loss), x, jax.ShapeDtypeStruct((length, length), bool))
    report = shp.rewrite(text, target="cuda:sm_90").report
    assert bool(report.rewrites("cudnn-attention")) == pays
    assert ["pay" in entry.message for entry in report.declines("raise-attention")] == [True] * (
        not pays
    )


def test_a_costly_bias_is_mentioned():
    def model(q, k, v, bias, real):
        return attend(q, k, v, lambda s: jnp.where(real, s + bias, -1e9))

    extra = normal((3, LENGTH, LENGTH), "float32"), np.ones((2, 1, 1, LENGTH), bool)
    [entry] = shp.rewrite(lower(model, *qkv(), *extra), "raise-attention").report.entries
    assert "a bias as large as the scores" in entry.message


@pytest.mark.parametrize(
    ("target", "sizes", "reason"),
    [
        ("cuda:sm_75", {}, "needs sm_80"),
        ("cuda:sm_90", {"depth": 264}, "limit on sm_90 is 256"),
        ("cuda:sm_90", {"queries": 1}, "too few"),
    ],
)
def test_default_raises_nothing_that_it_would_not_lower(target, sizes, reason):
    result = shp.rewrite(lower(attend, *qkv(**sizes)), target=target)
    [entry] = result.report.declines("raise-attention")
    assert reason in entry.message
    assert entry.source.file.endswith("support.py")
    assert "composite" not in result.text
    assert "custom_call" not in result.text


def test_default_for_a_cpu_leaves_attention_alone():
    assert "exponential" in shp.rewrite(lower(attend, *qkv()), target="cpu").text


def classifier(x, w, labels):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()


def soft_classifier(x, w, labels):
    return optax.softmax_cross_entropy(x @ w, jax.nn.one_hot(labels, 8, dtype=x.dtype)).mean()


def ensemble(x, w, labels):
    return jax.vmap(classifier, (0, 0, None))(jnp.stack([x, -x]), jnp.stack([w, w]), labels).sum()


def experts(x, w, labels):
    outputs = jnp.stack([x * i for i in range(8)], axis=1)
    return jnp.einsum("be,bed->bd", jax.nn.softmax(x @ w), outputs).sum()


@pytest.mark.parametrize("model", [classifier, soft_classifier, ensemble, experts])
def test_other_softmaxes_get_no_remark(model):
    arguments = normal((32, 16)), normal((16, 8)), np.arange(32) % 8
    report = shp.rewrite(lower(jax.value_and_grad(model, (0, 1)), *arguments), PIPELINE).report
    assert not report.entries


def test_a_bias_that_outweighs_the_fill():
    def model(q, k, v):
        ahead = jnp.arange(LENGTH) - jnp.arange(LENGTH)[:, None]
        return attend(q, k, v, lambda s: jnp.where(ahead <= 0, s, -1e4) + 1000.0 * ahead)

    assert "outweighs the mask's fill" in reason_declined(model, *qkv())
