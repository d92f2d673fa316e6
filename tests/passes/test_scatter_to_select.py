import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import stablehlo_passes as shp
from tests.support import lower, normal, run

pytestmark = pytest.mark.each_jax

PASS = "scatter-to-select"


def rewritten_bit_for_bit(function, *arguments):
    before = lower(function, *arguments)
    after = shp.rewrite(before, f"simplify,{PASS}").text
    assert [x.tobytes() for x in run(after, arguments)] == [
        x.tobytes() for x in run(before, arguments)
    ]
    return "stablehlo.scatter" not in after


@pytest.mark.parametrize("shape", [(3, 3, 3), (2, 5, 7), (1, 4, 6), (6,)])
@pytest.mark.parametrize("axis", [0, -1])
def test_the_gradient_of_take_along_axis(shape, axis):
    def gradient(x, index, weights):
        return jax.vjp(lambda x: jnp.take_along_axis(x, index, axis), x)[1](weights)

    rows = np.zeros(shape).sum(axis, keepdims=True).shape
    index = np.random.default_rng(0).integers(-9, 9, rows, np.int32)
    weights = normal(rows, "float32")
    weights.flat[:2] = [np.nan, np.inf][: weights.size]
    is_gone = rewritten_bit_for_bit(gradient, normal(shape, "float32"), index, weights)
    assert is_gone or shape[axis] == 1


def test_cross_entropy():
    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum()

    logits, labels = normal((4, 3, 10), "float32"), np.arange(12, dtype=np.int32).reshape(4, 3) % 10
    fast = shp.optimize(jax.grad(loss), pipeline=f"simplify,{PASS}", require=[PASS])
    assert fast.check(logits, labels).agrees


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32])
def test_batch_dimensions_in_another_order_and_a_narrow_index(dtype):
    def scatter(index, updates):
        dims = lax.ScatterDimensionNumbers((), (1,), (1,), (0, 2), (1, 0))
        return lax.scatter_add(jnp.full((2, 300, 2), 0.5), index, updates, dims)

    index = np.array([[[3], [-7]], [[100], [44]]]).astype(dtype)
    assert rewritten_bit_for_bit(scatter, index, normal((2, 2), "float32"))


def test_a_wide_index_does_not_wrap_into_range():
    def scatter(index, updates):
        dims = lax.ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))
        return lax.scatter_add(jnp.zeros((2, 6), updates.dtype), index, updates, dims)

    with jax.enable_x64():
        index, updates = np.array([[2**32 + 1], [3]]), normal((2,), "float32")
        text = shp.rewrite(lower(scatter, index, updates), PASS).text
    assert "stablehlo.scatter" not in text
    assert np.flatnonzero(run(text, index, updates)[0]).tolist() == [9]


def test_a_scatter_that_reaches_only_some_rows_stays():
    def scatter(index, updates):
        dims = lax.ScatterDimensionNumbers((), (1, 2), (1,), (0,), (0,))
        return lax.scatter_add(jnp.zeros((2, 6, 3)), index, updates, dims)

    assert not rewritten_bit_for_bit(scatter, np.int32([[1], [3]]), normal((2,), "float32"))


def test_other_scatters_stay():
    x, index = normal((4, 6), "float32"), np.array([[1, 1]] * 4, np.int32)
    twice = jax.grad(lambda x, index: jnp.take_along_axis(x, index, 1).sum())
    in_place = jax.vmap(lambda x, index: x.at[index[0]].add(1))
    greatest = jax.vmap(lambda x, index: jnp.zeros(6).at[index[0]].max(x[0]))
    for function in (twice, in_place, greatest):
        assert not rewritten_bit_for_bit(function, x, index)


@pytest.mark.parametrize(
    ("pick", "is_rewritten"),
    [
        (lambda x, n, i: x[0][n, i[0]], True),
        (lambda x, n, i: x[0][i[0], n], True),
        (lambda x, n, i: x[n[:, None], n, i], True),
        (lambda x, n, i: x[n, i, n[:, None]], True),
        (lambda x, n, i: jax.vmap(lambda x, i: x[n, i])(x, i), True),
        (lambda x, n, i: x[0][n[::-1], i[0]], False),
        (lambda x, n, i: x[0][n[:3], i[0, :3]], False),
        (lambda x, n, i: x[0][n, i], False),
        (lambda x, n, i: x[n, n, i[0]], False),
        (lambda x, n, i: x[0][i[0], i[1]], False),
        (lambda x, n, i: x[n, i[0]], False),
    ],
)
def test_rows_that_are_numbered_by_an_index(pick, is_rewritten):
    def gradient(x, index):
        return jax.grad(lambda x: (pick(x, jnp.arange(4), index) ** 2).sum())(x)

    index = np.random.default_rng(0).integers(-6, 6, (4, 4), np.int32)
    assert rewritten_bit_for_bit(gradient, normal((4, 4, 4), "float32"), index) == is_rewritten
