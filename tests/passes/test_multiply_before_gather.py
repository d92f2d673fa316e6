import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes.io import reading
from stablehlo_passes.ir.ops import Scatter
from tests.passes.less_work import messages, multiplications, on_a_mesh, rewritten, sharded_report
from tests.support import in_float64, lower, normal, relative_error, run

pytestmark = pytest.mark.each_jax

PASS = "multiply-before-gather"
N, E, D = 8, 48, 6
NODES, EDGES = normal((N, D), "float32"), normal((E, D), "float32", 1)
W = normal((3 * D, D), "float32", 2) / 4
SENDERS, RECEIVERS = np.random.default_rng(0).integers(0, N - 1, (2, E), np.int32)
WILD = np.random.default_rng(1).integers(-N - 2, N + 2, E, np.int32)


def edge_layer(nodes, edges, w, senders, receivers):
    return jnp.concatenate([edges, nodes[senders], nodes[receivers]], -1) @ w


def with_gradients(layer):
    def step(nodes, edges, w, *indices):
        result, pull = jax.vjp(lambda *xs: layer(*xs, *indices), nodes, edges, w)
        return result, pull(jnp.cos(result))

    return step


@pytest.mark.parametrize("senders", [SENDERS, WILD])
def test_an_edge_layer_multiplies_only_the_edges_own_features_for_each_edge(senders):
    result = rewritten(PASS, with_gradients(edge_layer), NODES, EDGES, W, senders, RECEIVERS)
    assert multiplications(result.text) <= 3 * (E + 2 * (N + 2)) * D * D
    sums = [op for op in reading.read(result.text).find(Scatter) if op.result.rank == 2]
    assert len(sums) == 2, "both gradients share each sum over the edges"


def filled(nodes, index, fill):
    return jnp.take(nodes, index, axis=0, mode="fill", fill_value=fill)


LAYERS = {
    "alone": lambda n, e, w, i: n[i] @ w[:D],
    "zeros out of range": lambda n, e, w, i: filled(n, i, 0) @ w[:D],
    "NaN out of range": lambda n, e, w, i: filled(n, i, np.nan) @ w[:D],
    "neighbours": lambda n, e, w, i: n[i.reshape(N, -1)].reshape(E, D) @ w[:D],
    "weights first": lambda n, e, w, i: w[:D] @ n.T[:, i],
    "a batch inside": lambda n, e, w, i: n.reshape(N, 2, 3)[i] @ w[:3],
    "a batch of graphs": lambda n, e, w, i: (
        jax.vmap(lambda n, i: n[i])(n.reshape(2, -1, D), i.reshape(2, -1)) @ w[:D]
    ),
    "heads": lambda n, e, w, i: jnp.einsum(
        "ehd,hdk->ehk", n.reshape(N, 2, 3)[i], w.reshape(2, 3, -1)
    ),
    "messages": lambda n, e, w, i: jax.ops.segment_sum(e @ w[:D], i, N),
    "messages with a bias": lambda n, e, w, i: n.at[i].add(e @ w[:D] + w[D]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_no_matmul_keeps_a_row_for_each_edge(name):
    step, arguments = with_gradients(LAYERS[name]), (NODES, EDGES, W, WILD)
    before = multiplications(shp.rewrite(lower(step, *arguments), "simplify").text)
    assert multiplications(rewritten(PASS, step, *arguments).text) <= before * (N + 4) / E


@pytest.mark.parametrize(
    "layer",
    [
        lambda n, e, w, i: filled(n, i, 2) @ w[:D],
        lambda n, e, w, i: jnp.where((i > 3)[:, None], n[i], 0) @ w[:D],
        lambda n, e, w, i: jnp.einsum("ed,ed->e", n[i], e),
        lambda n, e, w, i: n[i[:4]] @ w[:D],
        lambda n, e, w, i: n[i, :3].reshape(-1, D) @ w[:D],
        lambda n, e, w, i: jax.ops.segment_max(e @ w[:D], SENDERS, N - 1),
        lambda n, e, w, i: jax.ops.segment_sum(e @ w[:D] + e, i, N),
        lambda n, e, w, i: jax.ops.segment_sum(jnp.tanh(e @ w[:D]), i, N),
    ],
)
def test_other_layers_stay(layer):
    assert not rewritten(PASS, layer, NODES, EDGES, W, WILD).report.rewrites(PASS)


def test_a_nan_that_fills_is_converted_like_the_rows():
    def layer(nodes, w, index):
        return jnp.take(nodes, index, 0).astype(int).astype(w.dtype) @ w

    assert rewritten(PASS, layer, NODES * 9, W[:D], WILD).report.rewrites(PASS)


def test_a_nan_in_a_node_without_edges_reaches_nothing():
    nodes = NODES.copy()
    nodes[-1] = np.nan
    rewritten(PASS, with_gradients(edge_layer), nodes, EDGES, W, SENDERS, RECEIVERS)


def test_a_nan_in_the_weights_reaches_no_empty_segment():
    w = W.copy()
    w[0, 0] = w[D, 1] = np.nan
    rewritten(PASS, LAYERS["messages with a bias"], NODES, EDGES, w, SENDERS)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_parts_that_cancel_are_as_accurate_as_before(dtype):
    nodes, w = NODES + 100, np.concatenate([W[:D], W[D : 2 * D], -W[D : 2 * D]])
    arguments = *(x.astype(dtype) for x in (nodes, EDGES, w)), SENDERS, RECEIVERS
    exact = in_float64(edge_layer, *(np.float32(x) for x in arguments[:3]), *arguments[3:])
    text = shp.rewrite(lower(edge_layer, *arguments), f"simplify,{PASS}", target="cpu").text
    assert relative_error(run(text, arguments)[0], exact) <= jnp.finfo(dtype).eps / 2


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_the_edges_own_part_is_not_rounded_before_it_cancels(target):
    w = np.concatenate([W[:D], -W[:D], W[D : 2 * D] * 0])
    arguments = *(x.astype(jnp.bfloat16) for x in (NODES + 50, EDGES + 50, w)), SENDERS, RECEIVERS
    text = shp.rewrite(lower(edge_layer, *arguments), f"simplify,{PASS}", target=target).text
    assert relative_error(run(text, arguments)[0], in_float64(edge_layer, *arguments)) <= 2**-8


def test_a_deterministic_target_gets_no_new_scatter():
    def gradient(nodes, edges, index):
        return nodes[index].T @ edges

    result = rewritten(PASS, gradient, NODES, EDGES, WILD, target="cuda:sm_90,deterministic")
    assert "stablehlo.scatter" not in result.text
    assert "the same results in every run" in messages(result, PASS)[0]


def test_a_sharded_batch_of_graphs_needs_no_more_communication():
    def step(w, *graphs):
        def loss(w, nodes, edges, *indices):
            return jnp.sin(
                jax.vmap(edge_layer, (0, 0, None, 0, 0))(nodes, edges, w, *indices)
            ).sum()

        return jax.grad(loss, (0, 1))(w, *graphs)

    graphs = [np.stack([x] * 4) for x in (NODES, EDGES, SENDERS, RECEIVERS)]
    arguments = on_a_mesh((W, *graphs), ((), *[("data",)] * 4))
    assert len(sharded_report(f"simplify,{PASS}", step, *arguments).rewrites(PASS)) == 3


def test_sharded_edges_stay():
    specs = (), ("data",), (), ("data",), ("data",)
    arguments = on_a_mesh((NODES, EDGES, W, SENDERS, RECEIVERS), specs)
    report = sharded_report(f"simplify,{PASS}", with_gradients(edge_layer), *arguments)
    assert not report.rewrites(PASS)
    assert "its edges or its nodes are sharded" in report.declines(PASS)[0].message
