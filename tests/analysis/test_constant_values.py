import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.io import reading
from stablehlo_passes.ir import Rewriter
from stablehlo_passes.ir.constants import compact
from tests.support import lower


def simplified(function, *arguments):
    module = reading.read(lower(function, *arguments))
    simplify(Rewriter(module))
    return module


def returned(function, *arguments, **options):
    value = simplified(function, *arguments).symbols["main"].body.returned[0]
    return ConstantValues(**options).array(value)


def added_to_the_argument(function, x):
    """What is known of the second operand of the module's only floating-point add."""
    ops = simplified(function, x).body.walk()
    [add] = [op for op in ops if op.short_name == "add" and op.result.dtype == np.float32]
    return ConstantValues().array(add.operands[1])


def counted(length):
    return jnp.cumsum(jnp.ones((16, length), jnp.int32), axis=1)


CAUSAL_MASKS = {
    "tril": lambda n: jnp.tril(jnp.ones((16, 1, n, n), bool)),
    "iota": lambda n: (jnp.arange(n)[:, None] >= jnp.arange(n)).astype(jnp.bfloat16) > 0,
    "cumsum": lambda n: (counted(n)[:, :, None] >= counted(n)[:, None, :])[:, None],
}


@pytest.mark.parametrize("spelling", CAUSAL_MASKS)
def test_a_broadcast_mask_costs_one_matrix(spelling):
    n = 1024

    def bias():
        mask = jnp.broadcast_to(CAUSAL_MASKS[spelling](n), (16, 12, n, n))
        return jnp.where(mask, 0.0, -1e9).reshape(16, 4, 3, n, n).transpose(1, 2, 0, 3, 4)

    array = returned(bias, max_elements=n * n)
    assert array.shape == (4, 3, 16, n, n)
    assert compact(array).shape == (1, 1, 1, n, n)
    assert not array.flags.writeable
    np.testing.assert_array_equal(array[0, 0, 0] == 0, np.tri(n, dtype=bool))


def test_what_is_too_large_is_unknown():
    assert returned(lambda: jnp.tri(64), max_elements=64 * 64 - 1) is None


def test_no_arithmetic_is_done_for_a_value_that_depends_on_an_argument(monkeypatch):
    monkeypatch.setattr("stablehlo_passes.analysis.constant_values.Evaluator.evaluate", None)
    assert returned(lambda x: jnp.tri(8) + x, np.float32(1)) is None


def test_a_long_chain_needs_no_recursion():
    adds = "\n".join(f"%{n + 1} = stablehlo.add %{n}, %0 : tensor<i32>" for n in range(3000))
    module = reading.read(f"""func.func @main() -> tensor<i32> {{
        %0 = stablehlo.constant dense<1> : tensor<i32>
        {adds}
        return %3000 : tensor<i32> }}""")
    assert ConstantValues().array(module.symbols["main"].body.returned[0]) == 3001


def test_a_value_is_known_through_a_barrier_that_also_holds_an_argument():
    def function(x):
        return jnp.add(*lax.optimization_barrier((x, jnp.arange(4.0))))

    assert added_to_the_argument(function, np.ones(4, np.float32)).tolist() == [0, 1, 2, 3]


def test_a_carry_is_known_only_if_the_loop_leaves_it_alone():
    def looping(step):
        def body(_, carry):
            return carry[0] + carry[1], step(carry[1])

        return lambda x: lax.fori_loop(0, 3, body, (x, jnp.arange(4.0)))[0]

    x = np.ones(4, np.float32)
    assert added_to_the_argument(looping(lambda c: c), x).tolist() == [0, 1, 2, 3]
    assert added_to_the_argument(looping(lax.optimization_barrier), x).tolist() == [0, 1, 2, 3]
    assert added_to_the_argument(looping(jnp.negative), x) is None


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: jnp.broadcast_to(jnp.arange(2.0), (4, 2)), [[0, 1], [0, 1]]),
        (lambda: jnp.tile(jnp.arange(4.0).reshape(2, 2), (2, 1)), [[0, 1], [2, 3]]),
        (lambda: jnp.arange(8.0).reshape(4, 2), None),
    ],
)
def test_a_shard_is_known_only_if_all_shards_are_the_same(make, expected):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("data",))
    add = jax.shard_map(jnp.add, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    array = added_to_the_argument(lambda x: add(x, make()), np.ones((4, 2), np.float32))
    assert (array if array is None else array.tolist()) == expected


def test_a_value_stays_known_when_its_sources_are_erased():
    module = simplified(lambda: jnp.arange(3.0) * 2 + 1)
    total = module.symbols["main"].body.returned[0]
    product = total.producer.operand
    values = ConstantValues()
    assert values.is_from_constants(total)
    rewriter = Rewriter(module)
    rewriter.insert_before(product.producer)
    rewriter.replace(product.producer, rewriter.constant(values.array(product)))
    assert values.array(total).tolist() == [1, 3, 5]


@pytest.mark.parametrize(
    "function",
    [
        lambda: jnp.sqrt(jnp.float32(64)).astype(jnp.bfloat16) ** -1.0,
        lambda: jnp.pad(jnp.ones((3, 4)), ((1, 0), (0, 2))),
        lambda: jnp.concatenate([jnp.zeros((2, 3)), jnp.tri(2)], axis=1).sum(axis=1),
        lambda: jnp.tri(5)[jnp.arange(3)[::-1] * 2],
        lambda: lax.dynamic_slice(jnp.tri(5), (jnp.int32(9), jnp.int32(1)), (2, 3)),
        lambda: jnp.argmax(jnp.tri(7)[:, ::-1], axis=1),
    ],
)
def test_what_masks_and_scales_are_made_of(function):
    np.testing.assert_array_equal(returned(function), function())


def test_an_evaluation_that_is_given_up_holds_no_memory():
    module = simplified(lambda: jax.random.bernoulli(jax.random.key(0), shape=(1024, 1024)))
    values = ConstantValues(max_elements=1 << 20)
    tracemalloc.start()
    assert values.array(module.symbols["main"].body.returned[0]) is None
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 20e6 and peak < 150e6


def positions():
    return jnp.arange(64.0)


@pytest.mark.parametrize(
    ("function", "is_known"),
    [
        (lambda: positions() / 10 <= 0.7, False),
        (lambda: jnp.floor(lax.optimization_barrier(positions() / 41)), False),
        (lambda: (positions() * 0.1).astype(int), False),
        (lambda: (positions() + 1000).astype(jnp.bfloat16) > 1010, False),
        (lambda: jnp.argmax(jnp.sin(positions())), False),
        (lambda: jnp.cumsum(jnp.full(64, 0.1)) > 3, False),
        (lambda: jnp.ones(512, jnp.bfloat16).cumsum() > 300, False),
        (lambda: lax.fori_loop(0, 3, lambda _, x: jnp.floor(x / 3), positions()), False),
        (lambda: jnp.array([1e-40, 1.0]) > 0, False),
        (lambda: jnp.floor(positions() / 8), True),
        (lambda: (1 - jnp.tri(8)) * -1e9 < 0, True),
        (lambda: jnp.cumsum(jnp.ones(64)) > 3, True),
        (lambda: jnp.eye(8) @ jnp.tri(8) > 0, True),
        (lambda: jax.random.bernoulli(jax.random.key(0), 0.9, (64,)), True),
    ],
)
def test_a_mask_or_an_index_is_known_only_if_no_rounding_can_change_it(function, is_known):
    array = returned(function)
    assert (array is not None) == is_known
    if is_known:
        np.testing.assert_array_equal(array, jax.jit(function)())
