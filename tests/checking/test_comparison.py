"""The comparison accepts other rounding, and nothing else."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from stablehlo_passes import extend
from stablehlo_passes.checking import comparison, distances
from stablehlo_passes.io import reading
from stablehlo_passes.ir import types
from stablehlo_passes.ir.widening import widen
from stablehlo_passes.pipelines import PASSES
from stablehlo_passes.runtime.checking import Baseline
from stablehlo_passes.runtime.execution import execute
from tests.support import lower, normal, relative_error

pytestmark = pytest.mark.slow


def judge(original, rewritten, *arguments):
    baseline = Baseline(reading.read(lower(original, *arguments)), arguments, "cpu")
    program = baseline.compile(reading.read(lower(rewritten, *arguments)))
    return baseline.compare(program, shp.Report("", "cpu"))


def attention(q, k, v, key_bias, *, inner=jnp.bfloat16, scale=0.25, shift=0, leak_row=None):
    mask = jnp.tri(len(q), k=shift, dtype=bool)
    if leak_row is not None:
        mask = mask.at[leak_row, leak_row + 1].set(True)
    scores = jnp.dot(q, (k + key_bias).T, preferred_element_type=inner) * scale
    return jax.nn.softmax(jnp.where(mask, scores, -1e9)).astype(v.dtype) @ v


def training(**variant):
    def loss(*inputs):
        output = attention(*inputs, **variant)
        return jnp.mean(jnp.square(output.astype(jnp.float32))), output

    return jax.value_and_grad(loss, (0, 1, 2, 3), has_aux=True)


def attention_inputs(seed=0):
    return [normal(shape, seed=seed + i) for i, shape in enumerate([(64, 16)] * 3 + [(16,)])]


@pytest.mark.parametrize("seed", [0, 10, 20])
def test_other_rounding_agrees_even_where_a_gradient_is_only_noise(seed):
    result = judge(training(), training(inner=jnp.float32), *attention_inputs(seed))
    assert result.agrees, result
    assert [verdict.is_mostly_noise for verdict in result.verdicts] == [False] * 5 + [True]
    assert "1 of 6 can't tell" in str(result)


@pytest.mark.parametrize("variant", [{"scale": 0.265}, {"shift": 1}, {"leak_row": 20}])
def test_another_scale_or_mask_differs(variant):
    result = judge(training(), training(inner=jnp.float32, **variant), *attention_inputs())
    assert not result.agrees


def test_another_order_of_an_f32_sum_agrees_even_if_the_original_was_lucky():
    """Neighbouring terms cancel, so the original's partial sums stay small and lose little."""
    x = normal((64, 128), "float32").repeat(2, 1) * np.float32([1, -0.999] * 128)
    w = normal((128, 64), "float32", 1).repeat(2, 0)

    def by_halves(x, w):
        return x[:, ::2] @ w[::2] + x[:, 1::2] @ w[1::2]

    assert judge(jnp.matmul, by_halves, x, w).agrees
    assert not judge(jnp.matmul, lambda x, w: by_halves(x, w * 1.01), x, w).agrees


def test_a_matmul_that_counts_in_f32_hides_no_fault_behind_it():
    def dispatched(x, router, scale=1.0):
        chosen = jax.nn.one_hot((x @ router).argmax(-1), 4)
        place = jnp.einsum("te,te->t", jnp.cumsum(chosen, 0) - chosen, chosen).astype(int)
        slots = chosen[:, :, None] * jax.nn.one_hot(place, 32)[:, None]
        return jnp.einsum("tec,td->ecd", slots, x) * scale

    x, router = normal((64, 32), "float32"), normal((32, 4), "float32", 1)
    assert not judge(dispatched, lambda *args: dispatched(*args, 1.001), x, router).agrees


def test_a_narrower_accumulator_differs():
    def running_sum(x):
        return jax.lax.scan(lambda total, row: (total + row, None), x[0] * 0, x)[0]

    x = normal((2048, 32)) + types.BF16.type(1)
    assert not judge(lambda x: x.sum(0), running_sum, x).agrees


def test_an_f32_result_is_held_to_f32_beside_a_bf16_one():
    def function(factor):
        return lambda half, single: (half * 3, single * factor)

    result = judge(function(3), function(3.0003), normal(8), normal(8, "float32"))
    assert [verdict.agrees for verdict in result.verdicts] == [True, False]


def test_a_huge_fill_hides_no_error():
    def masked(factor):
        return lambda x: jnp.where(jnp.tri(8, dtype=bool), x * factor, -1e30)

    assert not judge(masked(2), masked(2.2), normal((8, 8))).agrees


def test_cancellation_in_the_original_is_allowed_for():
    x = normal((256, 4), "float32") + np.float32(100)
    assert judge(lambda x: (x * x).mean(0) - x.mean(0) ** 2, lambda x: x.var(0), x).agrees
    assert not judge(lambda x: x.var(0), lambda x: (x * x).mean(0) - x.mean(0) ** 2, x).agrees


def directly(new, old):
    return comparison.compare([new], [old], lambda wide: lambda seed: [old])


@pytest.fixture(params=["on the host", "on the device"])
def either_side(request, monkeypatch):
    if request.param == "on the device":
        monkeypatch.setattr(distances, "_LARGEST_ON_HOST", 0)
        monkeypatch.setattr(distances, "_SAMPLE_SIZE", 2)


@pytest.mark.usefixtures("either_side")
@pytest.mark.parametrize(
    ("new", "old", "agrees"),
    [
        ([1, np.nan, np.inf], [1 + 1e-7, np.nan, np.inf], True),
        ([1, 2, 3], [1, 2, np.nan], False),
        ([1, np.nan], [1, 2], False),
        ([1, -np.inf], [1, np.inf], False),
        ([1e-30, 2e-30], [1e-30, 3e-30], False),
        ([1e-9, 0], [0, 0], False),
        ([3e38, -3e38], [3e38, 3e38], False),
        ([3e38, 2e38], [3e38, 3e38], False),
        ([], [], True),
    ],
)
def test_floats(new, old, agrees):
    assert directly(np.float32(new), np.float32(old)).agrees == agrees


@pytest.mark.usefixtures("either_side")
def test_other_types():
    assert not directly(np.int64([2**60]), np.int64([2**60 + 1])).agrees
    assert not directly(np.complex64([1j]), np.complex64([1.001j])).agrees
    assert not directly(np.float64([1]), np.float64([1 + 1e-10])).agrees
    assert not directly(np.float32([1]), np.float64([1])).agrees
    f8 = types.ELEMENT_TYPES["f8E4M3FN"]
    assert not directly(np.array([1, 2], f8), np.array([1, 3], f8)).agrees


def test_a_widened_module_keeps_random_bits_and_loses_rounding():
    def function(x):
        noise = jax.random.uniform(jax.random.key(0), x.shape, x.dtype)
        return jax.lax.fori_loop(0, 600, lambda _, total: total + x, x * 0), noise

    x = np.ones(4, types.BF16)
    module = reading.read(lower(function, x))
    total, noise = execute(module, [x])
    widen(module, types.F32)
    assert reading.verification_failure(module) is None
    wide_total, wide_noise = execute(module, [x])
    assert (total == 256).all() and (wide_total == 600).all()
    assert relative_error(wide_noise, noise) == 0


def test_fused_attention_excuses_half_precision_only_in_what_it_computes(fake_passes):
    def function(half, single):
        x = half.astype(jnp.float32)
        return jax.nn.softmax(x @ x.T / 16) @ x, jnp.sin(single * 1e-4 + np.pi / 4)

    arguments = normal((64, 16)), normal(8, "float32")
    assert shp.optimize(function, target="cuda", require="cudnn-attention").check(*arguments).agrees
    with pytest.raises(shp.Error, match=r"1 of 2 results differ\n  result\[1\]"):
        shp.optimize(function, pipeline="default,sine-to-cosine", target="cuda").check(*arguments)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_fused_gradient_of_attention_in_f32_agrees(dtype):
    def loss(*inputs):
        q, k, v = (x.astype(jnp.float32) for x in inputs)
        weights = jax.nn.softmax(jnp.where(jnp.tri(256), q @ k.mT / 4, -1e9))
        return (weights @ v * normal(v.shape, "float32", 9)).sum()

    fast = shp.optimize(jax.grad(loss, (0, 1, 2)), target="cuda", require="cudnn-attention")
    assert fast.check(*(normal((4, 256, 16), dtype, seed) for seed in range(3))).agrees


def test_half_precision_arguments_excuse_no_rounding_of_an_f32_result():
    def product(x):
        return x.T.astype(jnp.float32) @ x.astype(jnp.float32)

    def rounded(x):
        return jax.lax.reduce_precision(product(x), exponent_bits=8, mantissa_bits=7)

    def mixed(x):
        return jnp.dot(x.T, x, preferred_element_type=jnp.float32)

    assert judge(product, mixed, normal((64, 64))).agrees
    assert not judge(product, rounded, normal((64, 64))).agrees


@pytest.mark.usefixtures("either_side")
def test_a_result_that_is_all_nan_is_pointed_out():
    blank, partly = np.float32([np.nan, np.nan]), np.float32([np.nan, 1])
    assert "1 of 1 are all NaN" in str(directly(blank, blank))
    assert str(directly(partly, partly)) == "the results are identical"


def test_a_factor_far_below_the_noise_of_single_values_differs():
    def product(factor):
        def function(x, y):
            return (x @ y).astype(jnp.float32) * factor

        return function

    result = judge(product(1), product(1.001), normal((256, 64)), normal((64, 256), seed=1))
    assert "which is too large throughout" in str(result)


@pytest.mark.parametrize(("rate", "agrees"), [(1e-4, True), (-1e-4, False), (1.1e-4, False)])
def test_a_weight_is_judged_by_its_update(rate, agrees):
    def original(weights, x):
        return weights - 1e-4 * (x.T @ x).astype(jnp.float32)

    def rewritten(weights, x):
        return weights - rate * jnp.dot(x.T, x, preferred_element_type=jnp.float32)

    result = judge(original, rewritten, normal((32, 32), "float32"), normal((16, 32), seed=1))
    assert result.agrees == agrees
    assert agrees or "in its update" in str(result)


@dataclass(frozen=True)
class MultiplyInBf16(extend.Pass):
    """Round the operands of each product."""

    name, exact = "multiply-in-bf16", False
    declares: int = extend.option(0, "how many of the products declare their rounding")

    def run(self, context):
        b = context.rewriter
        for index, dot in enumerate(context.module.find(extend.ops.Dot)):
            rounding = extend.Rounding.to(types.BF16, operands_of=[dot])
            b.insert_before(dot)
            for position, x in enumerate(dot.operands):
                b.set_operand(dot, position, b.convert(b.convert(x, types.BF16), x.dtype))
            context.rewritten("rounded", rounding=rounding if index < self.declares else None)


def two_products(x, y):
    first = x @ x.T
    return first, y @ y.T


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("declares", "differ"), [(0, 2), (1, 1), (2, 0)])
def test_a_rewrite_gets_the_rounding_that_it_declares(declares, differ, sharded, monkeypatch):
    monkeypatch.setitem(PASSES, MultiplyInBf16.name, MultiplyInBf16)
    function = two_products
    if sharded:
        mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
        function = jax.shard_map(
            function, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")
        )
    fast = shp.optimize(function, pipeline=f"multiply-in-bf16{{declares={declares}}}")
    arguments = normal((32, 16), "float32"), normal((32, 16), "float32", seed=1)
    if differ:
        with pytest.raises(shp.Error, match=f"{differ} of 2 results differ"):
            fast.check(*arguments)
    else:
        assert str(fast.check(*arguments)).startswith("the results agree within rounding; the far")
