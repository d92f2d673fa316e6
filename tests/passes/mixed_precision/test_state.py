"""Weights, moments and sums stay in f32, so that no small update is lost."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.passes.mixed_precision.support import Mixed, batch, errors, matrix
from tests.support import in_float64, relative_error

pytestmark = pytest.mark.slow


def loss(weights, x):
    first, second = weights
    return jnp.mean((jnp.tanh(x @ first) @ second - x) ** 2)


def weights():
    return matrix(1), matrix(2)


def in_a_scan(step, state, batches):
    return jax.lax.scan(lambda state, x: (step(state, x), None), state, batches)[0]


def unrolled(step, state, batches):
    for x in batches:
        state = step(state, x)
    return state


def batches(count=4):
    return np.stack([batch(seed) for seed in range(count)])


def changes(after, before):
    return jax.tree.map(lambda a, b: np.asarray(a, np.float64) - b, after, before)


def test_an_update_of_a_ten_millionth_is_kept():
    def step(w, x):
        gradient = jax.grad(lambda w: jnp.sum((x @ w) ** 2))(w)
        return w - 1.2e-7 * jnp.sign(gradient)

    w = np.full((128, 128), 1.2345678, np.float32)
    mixed = Mixed(step, w, abs(batch()))
    assert set(mixed.products) == {"bf16>bf16", "bf16>f32"}
    assert np.array_equal(mixed.run(), np.nextafter(w, 0))


@pytest.mark.parametrize("loop", [in_a_scan, unrolled])
@pytest.mark.parametrize(
    "optimizer",
    [optax.sgd(1e-2), optax.sgd(1.0), optax.sgd(1e-2, 0.9), optax.adam(1e-5, eps=1e-3)],
    ids=["SGD", "SGD without a factor", "momentum", "Adam"],
)
def test_several_steps_in_one_program(optimizer, loop):
    def step(state, x):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), moments

    def train(weights, batches):
        return loop(step, (weights, optimizer.init(weights)), batches)[0]

    mixed = Mixed(train, weights(), batches())
    assert not mixed.reasons
    expected = in_float64(train, weights(), batches())
    assert max(errors(changes(mixed.run(), weights()), changes(expected, weights()))) < 2e-2


@pytest.mark.parametrize("loop", [in_a_scan, unrolled])
def test_weights_that_start_at_zero_inside_the_program(loop):
    def train(batches):
        def step(w, x):
            return w - 1e-3 * jax.grad(lambda w: jnp.mean((x @ w - x) ** 2))(w)

        return batches[0] @ loop(step, jnp.zeros((128, 128), batches.dtype), batches)

    mixed = Mixed(train, batches())
    assert not mixed.stored("the residual stream")
    mixed.assert_close()


@pytest.mark.parametrize("loop", [in_a_scan, unrolled])
def test_accumulated_gradients(loop):
    """In bf16, the first batch's gradient would swallow the others."""

    def accumulate(weights, batches, scales):
        def step(total, item):
            x, scale = item
            gradient = jax.grad(lambda weights: scale * loss(weights, x))(weights)
            return jax.tree.map(jnp.add, total, gradient)

        items = (batches, scales) if loop is in_a_scan else zip(batches, scales, strict=True)
        return loop(step, jax.tree.map(jnp.zeros_like, weights), items)

    scales = np.float32([1, 1e-3, 1e-3, 1e-3])
    first = np.float32([1, 0, 0, 0])
    fast = Mixed(accumulate, weights(), batches(), scales).fast
    added = changes(fast(weights(), batches(), scales), fast(weights(), batches(), first))
    assert max(errors(added, in_float64(accumulate, weights(), batches(), scales - first))) < 1e-2


STEPS = {
    "a number": lambda x, w: x + 1e-4 * jnp.tanh(x @ w),
    "a rate for each channel": lambda x, w: x + abs(w[0]) / 1000 * jnp.tanh(x @ w),
    "clipped": lambda x, w: x + jnp.clip(1e-4 * jnp.tanh(x @ w), -1, 1),
    "in a branch": lambda x, w: (
        x + jax.lax.cond(w[0, 0] < 9, lambda: 1e-4 * (x @ w), lambda: 0 * x)
    ),
}


@pytest.mark.parametrize("loop", [in_a_scan, unrolled])
@pytest.mark.parametrize("step", STEPS)
def test_what_a_solver_integrates(step, loop):
    def integrate(x, w):
        start = x @ w
        return loop(lambda x, _: STEPS[step](x, w), start, np.arange(8)) - start

    Mixed(integrate, batch(), matrix(1)).assert_close()


def test_a_long_sum_that_starts_from_an_activation():
    def pool(batches, w):
        total = in_a_scan(lambda total, x: total + abs(x @ w), abs(batches[0] @ w), batches)
        return total @ w

    Mixed(pool, batches(400), matrix(1)).assert_close()


def test_weights_that_are_picked_from_a_population():
    def train(population, rates, batches):
        def member(w, rate):
            def step(w, x):
                return w - rate * jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)

            return in_a_scan(step, w, batches) - w

        return jax.vmap(member)(population[np.array([1, 0])], rates)

    Mixed(train, np.stack(weights()), np.float32([0.1, 0.2]), batches()).assert_close()


def test_the_products_of_an_optimizer():
    def step(w, momentum, x):
        momentum = 0.9 * momentum + jax.grad(lambda w: jnp.sum(jnp.tanh(x @ w)))(w)
        direction = momentum / jnp.linalg.norm(momentum)
        for _ in range(2):
            direction = 1.5 * direction - 0.5 * direction @ direction.T @ direction
        return w - 0.01 * direction, momentum

    mixed = Mixed(step, matrix(1), matrix(2), batch())
    assert mixed.products == ["bf16>bf16", "bf16>f32"] + ["f32>f32"] * 4
    assert set(mixed.reasons) == {"it works on updated state alone, as an optimizer does"}


def test_a_stream_that_starts_with_a_learned_token():
    def model(token, x, w):
        x = jnp.concatenate([jnp.broadcast_to(token, (8, 128)), x @ w])
        return (x + jnp.tanh(x @ w) @ w) @ w

    assert not Mixed(model, matrix(2)[0], batch(), matrix(1)).stored("the residual stream")


def test_a_cache_keeps_its_digits():
    def decode(cache, x, w):
        cache = jax.lax.dynamic_update_slice(cache, x @ w, (0, 0))
        return cache, x @ cache.T

    cache = batch(3, rows=256)
    updated, _ = Mixed(decode, cache, batch(), matrix(1)).run()
    assert np.array_equal(updated[64:], cache[64:])
    assert relative_error(updated[:64], batch() @ matrix(1)) < 1e-2


def test_a_recurrent_network_is_no_optimizer():
    def loss(weights, batches):
        first, second = weights
        return in_a_scan(lambda h, x: jnp.tanh(h @ first + x @ second), batches[0], batches).sum()

    mixed = Mixed(jax.grad(loss), weights(), batches())
    assert not mixed.reasons
    mixed.assert_close(2e-2)
