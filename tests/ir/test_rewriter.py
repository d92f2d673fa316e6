"""The rewriter turns each misuse that would crash the bindings into an exception."""

import numpy as np
import pytest

from stablehlo_passes.errors import Declined
from stablehlo_passes.io import reading, writing
from stablehlo_passes.ir import Rewriter, TensorType, types
from tests.support import run

pytestmark = pytest.mark.each_jax

TEXT = """
func.func @main(%x: tensor<2x3xf32>, %any: tensor<?xf32>) -> tensor<2x3xf32> {
  %0 = stablehlo.negate %x : tensor<2x3xf32>
  %1 = stablehlo.custom_call @theirs(%x) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %2 = stablehlo.abs %0 : tensor<2x3xf32>
  %3 = stablehlo.add %2, %1 : tensor<2x3xf32>
  return %3 : tensor<2x3xf32>
}"""


@pytest.fixture
def rewriter():
    return Rewriter(reading.read(TEXT))


def body(rewriter):
    return rewriter.module.symbols["main"].body


def test_each_op_and_value_has_one_wrapper(rewriter):
    negate, _, absolute, add, _ = body(rewriter).ops
    assert absolute.operand is negate.result and negate.result.sole_user is absolute
    rewriter.set_operand(add, 1, absolute.result)
    assert absolute.result.users == [add] and absolute.result.sole_user is None


def test_replacing_erases_the_pure_ops_that_fed_it(rewriter):
    negate, _, _, add, _ = body(rewriter).ops
    value = negate.result
    rewriter.replace(add, body(rewriter).arguments[0])
    assert [op.short_name for op in body(rewriter).ops] == ["custom_call", "func.return"]
    for use in (lambda: negate.operands, lambda: value.users):
        with pytest.raises(RuntimeError, match="after it was erased"):
            use()


def test_a_used_op_or_another_type_is_refused(rewriter):
    negate = body(rewriter).ops[0]
    with pytest.raises(RuntimeError, match="still used"):
        rewriter.erase(negate)
    with pytest.raises(TypeError, match="can't be replaced"):
        rewriter.replace(negate, body(rewriter).arguments[1])


def test_a_dynamic_shape_declines(rewriter):
    with pytest.raises(Declined, match="static shape"):
        _ = body(rewriter).arguments[1].shape


@pytest.mark.parametrize("ending", [Rewriter.roll_back, Rewriter.commit])
def test_an_abandoned_rewrite_leaves_nothing(rewriter, ending):
    before = writing.to_text(rewriter.module)
    add = body(rewriter).ops[3]
    rewriter.insert_before(add)
    assert rewriter.reduce("add", add.operand, [1]).producer.source == add.source
    ending(rewriter)
    assert writing.to_text(rewriter.module) == before


X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda b, x: b.elementwise("subtract", x, 1), X - 1),
        (lambda b, x: b.select(b.compare("LT", x, 2), x, -1), np.where(X < 2, X, -1)),
        (lambda b, x: b.reshape(b.transpose(x, [1, 0]), [2, 3]), X.T.reshape(2, 3)),
        (lambda b, x: b.broadcast(b.reduce("maximum", x, [1]), [2, 3], [0]), [[2] * 3, [5] * 3]),
        (lambda b, x: b.pad_to(b.slice_to(x, [1, 2]), [2, 3], 9), [[0, 1, 9], [9] * 3]),
        (lambda b, x: b.iota(TensorType((2, 3), types.F32), 1), [[0, 1, 2]] * 2),
    ],
)
def test_what_the_builder_computes(build, expected):
    module = reading.read(
        "func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> { return %x : tensor<2x3xf32> }"
    )
    rewriter, block = Rewriter(module), module.symbols["main"].body
    rewriter.insert_before(block.terminator)
    rewriter.set_operand(block.terminator, 0, build(rewriter, block.arguments[0]))
    np.testing.assert_array_equal(run(writing.to_text(module), X)[0], expected)
