import numpy as np
import pytest
from jax import lax

import stablehlo_passes as shp
from stablehlo_passes.extend import Bf16Support, FoldBf16Conversions
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.framework.report import Report
from stablehlo_passes.framework.target import Target
from stablehlo_passes.io import reading, writing
from stablehlo_passes.ir.types import BF16
from tests.support import lower, normal, relative_error, run

A, B = normal((8, 8), seed=1), normal((8, 8), seed=2)


def widened(function, narrow=True):
    def wrapper(a, b):
        result = function(a.astype(np.float32), b.astype(np.float32))
        return result.astype(BF16) if narrow else result

    return lower(wrapper, A, B)


def folded(text, target="cpu"):
    return shp.rewrite(text, "fold-bf16-conversions", target=target).text


@pytest.mark.parametrize(
    "function",
    [
        *(lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min),
        lambda a, b: lax.select(a < b, a, b),
        lambda a, b: lax.concatenate([a.T, b[1:]], 0),
        lambda a, b: a + b[:1],
        lambda a, b: lax.clamp(b.T, a, b),
    ],
)
def test_one_op_between_converts_gives_the_same_bits(function):
    before = widened(function)
    after = folded(before)
    assert "f32" not in after
    np.testing.assert_array_equal(*(run(text, A, B)[0].astype(float) for text in (after, before)))


@pytest.mark.parametrize(
    ("target", "platform"),
    [("cpu", "cpu"), ("cuda", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a.T @ b,
        lambda a, b: lax.conv(a.reshape(1, 4, 4, 4), b.reshape(4, 4, 2, 2), (1, 1), "SAME"),
    ],
)
def test_a_product_keeps_its_f32_sum(product, target, platform):
    before = widened(product, narrow=False)
    after = folded(before, target)
    assert "stablehlo.convert" not in after
    assert relative_error(run(after, A, B, platform=platform)[0], run(before, A, B)[0]) < 1e-6


def test_a_gpu_without_bf16_arithmetic_keeps_its_converts():
    assert folded(widened(lax.add), "cuda:sm_70").count("stablehlo.convert") == 3


def test_a_loop_keeps_its_types():
    before = widened(lambda a, b: lax.fori_loop(0, 3, lambda _, x: x + b, a))
    assert folded(before).count("stablehlo.convert") == 3


@pytest.mark.parametrize(
    ("results", "mixed", "narrow", "converts"),
    [
        (True, True, True, 0),
        (True, False, True, 0),
        (False, True, True, 1),
        (False, False, True, 3),
        (True, True, False, 0),
        (True, False, False, 2),
    ],
)
def test_a_back_end_can_replace_the_description(results, mixed, narrow, converts):
    class ForAnotherBackEnd(FoldBf16Conversions):
        def support(self, target):
            return Bf16Support(*(frozenset(["dot_general"] * has) for has in (1, results, mixed)))

    module = reading.read(widened(lax.dot, narrow))
    step = ForAnotherBackEnd()
    step.run(PassContext(module, Target("cpu"), Report("", "cpu"), step))
    assert writing.to_text(module).count("stablehlo.convert") == converts


def test_the_terms_of_a_distance_see_the_same_numbers():
    """XLA leaves the sum unrounded for the squares, so the product must not round it either."""

    def distances(x, bias):
        points = (x + bias).astype(np.result_type(x.dtype, np.float32))
        squares = (points * points).sum(-1)
        return squares[:, None] + squares - 2 * lax.dot(points, points.T, precision="highest")

    x, bias = normal((16, 32)), (10 * normal((32,), seed=1)).astype(BF16)
    [actual] = run(folded(lower(distances, x, bias)), x, bias)
    assert np.abs(np.diag(actual)).max() < 0.01
