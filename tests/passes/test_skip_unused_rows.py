from unittest.mock import Mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import stablehlo_passes as shp
from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.io import reading
from stablehlo_passes.passes.skip_unused_rows import sweeps
from stablehlo_passes.passes.skip_unused_rows.accesses import accesses_of
from stablehlo_passes.passes.skip_unused_rows.pass_ import SkipUnusedRows
from tests.passes.less_work import messages, multiplications, on_a_mesh, rewritten, sharded_report
from tests.support import lower, normal, random_variables

pytestmark = pytest.mark.each_jax

PASS = "skip-unused-rows"
B, T, D, V = 4, 12, 8, 10
X, W, OUT = (
    normal((B, T, D), "float32"),
    normal((D, D), "float32", 1) / 3,
    normal((D, V), "float32", 2),
)
INDEX = np.int32([[3, 3], [-1, 0], [11, 5], [7, 2]])

# Each has the share of the rows that it reads.
TAKES = {
    "last": (lambda y, i: y[:, -1], 1 / T),
    "completion": (lambda y, i: y[:, -5:-1], 4 / T),
    "strided": (lambda y, i: y[:, 1::4], 3 / T),
    "two dimensions": (lambda y, i: y[1:3, 2:5], 6 / B / T),
    "split": (lambda y, i: jnp.split(y, 3, 1)[1], 1 / 3),
    "dynamic": (lambda y, i: lax.dynamic_slice_in_dim(y, i[0, 0], 2, 1), 2 / T),
    "dynamic, clamped": (lambda y, i: lax.dynamic_slice_in_dim(y, i[2, 0], 3, 1), 3 / T),
    "one for each sequence": (lambda y, i: y[jnp.arange(B), i[:, 0]], 1 / T),
    "along an axis": (lambda y, i: jnp.take_along_axis(y, i[..., None], 1), 2 / T),
    "the same for all": (lambda y, i: y[:, i[1]], 2 / T),
    "out of range": (lambda y, i: y[:, i[0] * 5 - 4 * jnp.arange(2)], 2 / T),
    "one under vmap": (lambda y, i: jax.vmap(lambda y, i: y[i])(y, i[:, 0] * 2), 1 / T),
    "clipped": (lambda y, i: jnp.take(y, i[0] * 9 - i[1], 1, mode="clip"), 2 / T),
    "vmapped": (lambda y, i: jax.vmap(lambda y, i: y[i])(y, i), 2 / T),
}


def head(x, w, out):
    x = x + jnp.tanh(nn.standardize(x) @ w)
    return nn.standardize(x) @ out


def flat_head(x, w, out):
    return head(x.reshape(B * T, D), w, out).reshape(B, T, V)


@pytest.mark.parametrize("model", [head, flat_head])
@pytest.mark.parametrize("name", TAKES)
def test_a_training_step_does_only_the_share_that_is_read(name, model):
    take, share = TAKES[name]

    def loss(x, w, out, index):
        return (jnp.sin(take(model(x, w, out), index)) + 2).sum()  # No terms cancel.

    step, arguments = jax.value_and_grad(loss, (0, 1, 2)), (X, W, OUT, INDEX)
    assert SkipUnusedRows().may_gain(Dataflow(reading.read(lower(loss, *arguments))))
    before = multiplications(shp.rewrite(lower(step, *arguments), "simplify").text)
    assert multiplications(rewritten(PASS, step, *arguments).text) == round(share * before)


def test_several_slices_share_one_range():
    def two(x, w):
        y = jnp.tanh(x @ w)
        return y[:, 2], y[:, 4:6]

    assert multiplications(rewritten(PASS, two, X, W).text) == B * 4 * D * D


def test_a_start_that_is_computed_after_the_matmul():
    def late(x, w, index):
        y = jnp.tanh(x @ w)
        return y[:, (x.sum() > 0) + index[0, 0]]

    assert multiplications(rewritten(PASS, late, X, W, INDEX).text) == B * D * D


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ((y := x @ w)[:, -1], y.sum()),
        lambda x, w: (x @ w).cumsum(1)[:, -1],
        lambda x, w: jax.nn.softmax(x @ w, 1)[:, -1],
        lambda x, w: jnp.roll(jnp.tanh(x @ w)[:, ::-1], 1, 1)[:, 0],
        lambda x, w: (x @ w)[:, :-1],
        lambda x, w: (x @ w).reshape(B, D, T)[:, 0],
        lambda x, w: jnp.pad(x, ((0, 0), (0, 40), (0, 0)), constant_values=1) @ w,
        lambda x, w: jnp.exp(jnp.pad(x, ((0, 0), (0, 40), (0, 0)))) @ w,
        lambda x, w: (jnp.pad(x, ((0, 0), (0, 40), (0, 0))) + 1) @ w,
    ],
)
def test_rows_that_are_needed_stay(function):
    assert not rewritten(PASS, function, X, W).report.rewrites(PASS)


def test_a_sum_over_padded_rows_is_not_zero_in_the_others():
    def function(x, w):
        y = jnp.pad(x, ((0, 0), (0, 40), (0, 0))) @ w
        return (y + y.sum(1, keepdims=True)) @ w

    assert rewritten(PASS, function, X, W).report.rewrites(PASS)


def test_the_mean_of_an_empty_segment_stays_a_nan():
    def function(x, w, index):
        sums, counts = (jax.ops.segment_sum(y, index, 64) for y in (x, x * x))
        return (sums / counts) @ w

    rewritten(PASS, function, X[0], W, np.arange(T, dtype=np.int32))


@pytest.mark.parametrize("row", [lambda n: 0, lambda n: n], ids=["the same row", "other rows"])
def test_the_work_grows_linearly_with_the_number_of_heads(row, monkeypatch):
    def looks_at_ops(heads):
        def function(x, w):
            found = []
            for n in range(heads):
                x = jnp.tanh(x)
                found.append((x @ w)[row(n)])
            return x, found

        monkeypatch.setattr(sweeps, "accesses_of", spy := Mock(wraps=accesses_of))
        text = lower(function, np.ones((128, D), "float32"), W)
        assert len(shp.rewrite(text, PASS).report.rewrites(PASS)) == heads
        return spy.call_count

    monkeypatch.setattr(sweeps, "_DEEPEST_PROOF", 8)  # So that a short model is longer than that.
    assert looks_at_ops(80) < 2.3 * looks_at_ops(40)


def test_it_goes_back_to_the_last_layer_s_keys_and_values():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            mask = nn.make_causal_mask(x[..., 0])
            x += nn.MultiHeadDotProductAttention(2, use_bias=False)(nn.LayerNorm()(x), mask=mask)
            return x + nn.Dense(D)(nn.gelu(nn.Dense(4 * D)(nn.LayerNorm()(x))))

    def loss(params, x):
        return jnp.sin(Layer().apply(params, x)[:, -1]).sum()

    result = rewritten(PASS, jax.grad(loss, (0, 1)), random_variables(Layer(), X), X)
    keys_and_values, one_token = 2 * B * T * D * D, B * D * (10 * D + 2 * T)
    assert multiplications(result.text) == 3 * (keys_and_values + one_token)


def test_a_nan_in_an_unused_row_stays_out_of_the_results():
    x = X.copy()
    x[:, 0], x[1, -1] = np.nan, np.nan
    assert rewritten(PASS, lambda *xs: head(*xs)[:, -1], x, W, OUT).report.rewrites(PASS)


@pytest.mark.parametrize(
    ("finish", "dtype"),
    [
        (lambda x, w: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16), np.float32),
        (lambda x, w: lax.div(x @ w, np.int32(3)), np.int32),
    ],
)
def test_the_updates_of_one_row_are_added_before_they_are_rounded(finish, dtype):
    def function(updates, index, w):
        return finish(jax.ops.segment_sum(updates, index, 4096), w)

    updates, w = np.full((1024, D), 1.01).astype(dtype), np.eye(D, dtype=dtype)
    index = np.int32([7] * 1021 + [-1, 4096, 9])
    assert rewritten(PASS, function, updates, index, w).report.rewrites(PASS)


def test_a_matmul_that_no_turn_changes_is_not_done_row_by_row():
    def function(x, w):
        return lax.fori_loop(0, T, lambda i, total: total + (x @ w)[:, i], x[:, 0])

    [message] = messages(rewritten(PASS, function, X, W), PASS)
    assert message == "the whole matmul can be done once, before the loop"


def test_it_stops_at_a_wall_and_names_it():
    def function(x, w):
        with set_xla_metadata(stream="1"):
            y = x @ w
        return y[:, -1]

    [message] = messages(rewritten(PASS, function, X, W), PASS)
    assert "dot_general carries mhlo.frontend_attributes (stream)" in message


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize("name", ["last", "completion", "dynamic", "along an axis"])
def test_a_sharded_batch_needs_no_more_communication(name, is_explicit):
    def loss(x, w, out, index):
        return jnp.sin(TAKES[name][0](head(x, w, out), index)).sum()

    specs = ("data",), (), (None, "model"), ("data",) * (name == "along an axis")
    arguments = on_a_mesh((X, W, OUT, INDEX), specs, is_explicit)
    with jax.set_mesh(arguments[0].sharding.mesh):
        report = sharded_report(PASS, jax.grad(loss, (0, 1, 2)), *arguments)
    assert len(report.rewrites(PASS)) == 2


def test_sharded_rows_stay():
    arguments = on_a_mesh((X, W, OUT), ((None, "data"), (), ()))
    report = sharded_report(PASS, lambda *xs: head(*xs)[:, -1], *arguments)
    assert "the rows are sharded" in report.declines(PASS)[0].message


def test_sharded_indices_stay():
    def loss(x, w, index):
        return jnp.sin(jnp.tanh(x.reshape(-1, D) @ w)[index]).sum()

    arguments = on_a_mesh((X, W, INDEX.ravel()), ((), (), ("data",)))
    assert not sharded_report(PASS, jax.grad(loss, (0, 1)), *arguments).rewrites(PASS)


def test_a_second_axis_that_is_sharded_stays():
    arguments = on_a_mesh((X, W), (("data",), ()))
    report = sharded_report(PASS, lambda x, w: jnp.tanh(x @ w)[:2, -1:], *arguments)
    assert [x.message for x in report.rewrites(PASS)] == [f"1 matmul on 1 of {T} rows"]


def test_default_fuses_attention_before_it_skips_many_rows():
    def completion(q, k, v, out):
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return (y.reshape(8, 2048, 512) @ out)[:, 1024:]

    x = jax.ShapeDtypeStruct((8, 2048, 8, 64), jnp.bfloat16)
    text = lower(completion, x, x, x, jax.ShapeDtypeStruct((512, 32768), jnp.bfloat16))
    result = shp.rewrite(text, target="cuda:sm_90")
    assert result.report.rewrites("cudnn-attention")
    assert multiplications(result.text) == 8 * 1024 * 512 * 32768
