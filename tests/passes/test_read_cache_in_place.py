"""Decoding with grouped queries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from benchmarks import offline_gpu
from tests.support import in_float64, lower, normal, relative_error, run

PASS = "read-cache-in-place"
LENGTH = 40


def by_hand(q, k, v):
    scores = jnp.einsum("...thd,...shd->...hts", q, k)
    return jnp.einsum("...hts,...shd->...thd", jax.nn.softmax(scores / 4), v)


def grouped(q, k, v):
    q = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = jnp.einsum("bshd,bthgd->bhstg", k, q)
    return jnp.einsum("bshd,bhstg->bthgd", v, jax.nn.softmax(scores / 4, 2))


def repeated(q, k, v):
    return by_hand(q, *(jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v)))


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-6), ("bfloat16", 1e-2)])
@pytest.mark.parametrize(
    ("function", "query", "cache"),
    [
        (grouped, (2, 1, 6, 8), (2, LENGTH, 2, 8)),
        (grouped, (2, 3, 6, 8), (2, LENGTH, 3, 8)),
        (repeated, (2, 1, 6, 8), (2, LENGTH, 2, 8)),
        (repeated, (2, 2, 6, 8), (2, LENGTH, 3, 8)),
        (by_hand, (2, 3, 4, 8), (LENGTH, 4, 8)),
        (by_hand, (2, 3, 2, 4, 8), (2, 3, LENGTH, 4, 8)),
    ],
)
def test_results(function, query, cache, dtype, bound):
    given = normal(query, dtype), normal(cache, dtype, 1), normal(cache, dtype, 2)
    once = shp.rewrite(lower(function, *given), f"simplify,{PASS}")
    assert len(once.report.rewrites(PASS)) == 2
    assert relative_error(run(once.text, *given)[0], in_float64(function, *given)) < bound
    assert not shp.rewrite(once.text, PASS).report.entries


@pytest.mark.parametrize("queries", [1, LENGTH], ids=["one row", "a whole sequence"])
def test_what_is_left_to_xla(queries):
    cache = normal((2, LENGTH, 4, 8))
    assert not shp.rewrite(lower(by_hand, cache[:, :queries], cache, cache), PASS).report.entries


@pytest.mark.xla_gpu
@pytest.mark.parametrize(
    ("function", "queries"), [(jax.nn.dot_product_attention, 1), (repeated, 1), (repeated, 3)]
)
def test_xla_copies_no_cache(function, queries):
    q, cache = (
        jax.ShapeDtypeStruct((16, n, h, 128), jnp.bfloat16) for n, h in [(queries, 32), (4096, 8)]
    )
    text = lower(function, q, cache, cache)
    before, after = map(offline_gpu.compile_for_h100, (text, shp.rewrite(text, target="cuda").text))
    assert after.temporary_bytes < 2 * np.prod(cache.shape) / 2 < before.temporary_bytes


def test_a_batch_of_vectors_is_no_cache():
    x = normal((4, 8))
    assert not shp.rewrite(lower(jax.vmap(jnp.dot), x, x), PASS).report.entries


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("position", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("function", [grouped, repeated])
def test_what_is_not_finite_stays_in_its_head(function, position, value):
    shapes = (2, 1, 6, 8), (2, LENGTH, 3, 8), (2, LENGTH, 3, 8)
    given = [normal(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    given[position][1, 0, 2, 3] = value
    [actual] = run(shp.rewrite(lower(function, *given), f"simplify,{PASS}").text, *given)
    np.testing.assert_allclose(actual, in_float64(function, *given), atol=1e-5)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_each_shard_of_the_batch_has_its_own_guard():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    shapes = (2, 1, 6, 8), (2, LENGTH, 3, 8), (2, LENGTH, 3, 8)
    given = [normal(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    given[1][1, 0, 2, 3] = np.nan
    placed = jax.device_put(given, jax.NamedSharding(mesh, jax.P("data")))
    fast = shp.optimize(grouped, pipeline=f"simplify,{PASS}", require=PASS)
    assert not offline_gpu.count_collectives(fast.lower(*placed).compile().as_text())
    np.testing.assert_allclose(fast(*placed), in_float64(grouped, *given), atol=1e-5)
