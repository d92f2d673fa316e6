"""Compares the evaluator with XLA's compiled code, on seeded random ops and values.

Operands are passed as arguments, since XLA's own constant folder is no reference.
"""

import itertools
import os
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from stablehlo_passes.analysis.evaluation import Budget, Evaluator
from stablehlo_passes.analysis.evaluation.numbers import convert, kind, precise
from stablehlo_passes.errors import Declined
from stablehlo_passes.io import reading
from stablehlo_passes.ir.types import ELEMENT_TYPES, bit_width
from tests.support import lower, lowered_for_cuda, run

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("EVALUATION_SEEDS", 1)))
CONTEXT = reading.new_context()
TYPES = [
    *("i1", "i4", "ui4", "i8", "ui8", "i16", "i32", "ui32", "i64", "ui64"),
    *("f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "bf16", "f16", "f32", "f64", "complex<f32>"),
]


def evaluate(text, *arguments):
    body = reading.read(text).symbols["main"].body
    with np.errstate(all="ignore"):
        return Evaluator(Budget(1 << 24, 1 << 32)).run(body, arguments)


def assert_same(actual, expected, ulps=0, context=""):
    """With no tolerance, also the signs of zeros agree."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), context
    x, y = precise(actual), precise(expected)
    if kind(actual.dtype) in "biu":
        np.testing.assert_array_equal(x, y, err_msg=context)
        return
    info = ml_dtypes.finfo(actual.dtype)
    # XLA's CPU back end flushes subnormal results.
    x = np.where((np.abs(x) < float(info.tiny)) & (y == 0) & (x != 0), y, x)
    np.testing.assert_allclose(x, y, rtol=ulps * float(info.eps), err_msg=context)
    if not ulps and x.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(x)[y == 0], np.signbit(y)[y == 0], context)


def values(dtype, rng):
    """The type's special values, and some random ones."""
    if kind(dtype) == "b":
        return np.array([False, True])
    if kind(dtype) == "c":
        return (rng.standard_normal(12) + 1j * rng.standard_normal(12)).astype(dtype)
    if kind(dtype) == "f":
        largest = float(ml_dtypes.finfo(dtype).max)
        special = np.array([0, 0.5, 1, 1.5, 2, 2.5, 300.7, largest, np.inf])
        with np.errstate(all="ignore"):
            return np.array([*special, *-special, np.nan, *rng.uniform(-9, 9, 8)]).astype(dtype)
    low, high, width = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max, bit_width(dtype)
    wide = f"{kind(dtype)}8"
    special = [low, low + 1, high - 1, high, 0, 1, 2, 3, width - 1, width, max(low, -1)]
    random = rng.integers(low, high, 8, wide, endpoint=True)
    return np.concatenate([np.array(special, wide), random]).astype(dtype)


def qualified(name):
    return name if "." in name else f"stablehlo.{name}"


def exists(name):
    """Some ops are newer than the oldest jaxlib that is supported."""
    return CONTEXT.is_registered_operation(qualified(name))


def module_of(arguments, ops):
    """Each op is its text, given the arguments %a0, %a1, ..., and its result's type."""
    parameters = ", ".join(f"%a{n}: {tensor}" for n, tensor in enumerate(arguments))
    body = "\n".join(f"%r{n} = {text} -> {tensor}" for n, (text, tensor) in enumerate(ops))
    names, results = ", ".join(f"%r{n}" for n in range(len(ops))), ", ".join(t for _, t in ops)
    return f"func.func @main({parameters}) -> ({results}) {{\n{body}\nreturn {names} : {results} }}"


def compare_ops(arguments, tensors, ops):
    text = module_of(tensors, ops)
    results = zip(ops, evaluate(text, *arguments), run(text, *arguments), strict=True)
    for (op, _), actual, expected in results:
        assert_same(actual, expected, context=op)


# For each op: its number of operands, and the kinds of type that it takes.
EXACT = {
    **dict.fromkeys(["add", "multiply", "maximum", "minimum"], (2, "biuf")),
    **dict.fromkeys(["subtract", "divide", "remainder"], (2, "iuf")),
    **dict.fromkeys(["and", "or", "xor"], (2, "biu")),
    **dict.fromkeys(["shift_left", "shift_right_logical", "shift_right_arithmetic"], (2, "iu")),
    **dict.fromkeys(["abs", "sign"], (1, "if")),
    **dict.fromkeys(["ceil", "floor", "round_nearest_afz", "round_nearest_even", "sqrt"], (1, "f")),
    "count_leading_zeros": (1, "iu"),
    "not": (1, "biu"),
    "negate": (1, "iufc"),
    "clamp": (3, "iuf"),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", TYPES)
def test_exact_ops_compares_and_converts(name, seed):
    dtype, rng = ELEMENT_TYPES[name], np.random.default_rng(seed)
    x, y = (grid.ravel() for grid in np.meshgrid(*[values(dtype, rng)] * 2))
    tensor = f"tensor<{x.size}x{name}>"

    def op(op_name, count, result=name, attributes=""):
        operands, types = ", ".join(f"%a{n}" for n in range(count)), ", ".join([tensor] * count)
        text = f'"stablehlo.{op_name}"({operands}) {{{attributes}}} : ({types})'
        return text, f"tensor<{x.size}x{result}>"

    ops = [op(n, count) for n, (count, kinds) in EXACT.items() if kind(dtype) in kinds]
    ops += [op("fma", 3)] * (exists("fma") and name in ("f32", "f64"))
    # XLA counts the bits of a sign-extended i4.
    ops += [op("popcnt", 1)] * (kind(dtype) in "iu" and name != "i4")
    ops += [op("convert", 1, other) for other in TYPES]
    for direction in ["EQ", "NE"] + ["LT", "LE", "GT", "GE"] * (kind(dtype) != "c"):
        attribute = f"comparison_direction = #stablehlo<comparison_direction {direction}>"
        ops.append(op("compare", 2, "i1", attribute))
        if kind(dtype) == "f":
            total = "compare_type = #stablehlo<comparison_type TOTALORDER>"
            ops.append(op("compare", 2, "i1", f"{attribute}, {total}"))
    if kind(dtype) == "f" and bit_width(dtype) >= 16:
        formats = [(5, 10), (8, 7), (4, 3), (2, 1), (11, 52)]
        bits = "exponent_bits = {} : i32, mantissa_bits = {} : i32"
        ops += [op("reduce_precision", 1, name, bits.format(*f)) for f in formats]
    compare_ops([x, y, rng.permutation(x)], [tensor] * 3, ops)


ELEMENTARY = """exponential exponential_minus_one log log_plus_one logistic rsqrt sine cosine tan
    tanh sqrt sign power atan2 multiply divide chlo.sinh chlo.cosh chlo.asin chlo.acos chlo.atan
    chlo.asinh chlo.acosh chlo.atanh chlo.square"""
REAL_ONLY = """cbrt exp2 log2 chlo.erf chlo.erfc chlo.erf_inv chlo.lgamma chlo.digamma
    chlo.bessel_i1e chlo.next_after"""
BINARY = ("power", "atan2", "multiply", "divide", "chlo.next_after")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "ulps"), [("bf16", 2), ("f16", 2), ("f32", 64), ("f64", 512), ("complex<f32>", 64)]
)
def test_elementary_and_special_functions(name, ulps, seed):
    dtype = ELEMENT_TYPES[name]
    x = values(dtype, np.random.default_rng(seed))
    x, y = (grid.ravel() for grid in np.meshgrid(*[x[np.isinf(x) | ~(np.abs(x) > 100)]] * 2))
    nonzero = np.where(x == 0, np.ones_like(x), x)
    tensor = f"tensor<{x.size}x{name}>"

    def op(short):
        operands = ["%a0", "%a1"] if short in BINARY else ["%a2" if "digamma" in short else "%a0"]
        types = ", ".join([tensor] * len(operands))
        return f'"{qualified(short)}"({", ".join(operands)}) : ({types})', tensor

    names = f"{ELEMENTARY} {REAL_ONLY if kind(dtype) == 'f' else ''}".split()
    names = [short for short in names if exists(short)]
    text = module_of([tensor] * 3, [op(short) for short in names])
    results = zip(names, evaluate(text, x, y, nonzero), run(text, x, y, nonzero), strict=True)
    for short, actual, expected in results:
        if "gamma" in short:
            # Near their zeros, XLA's error is absolute.
            actual, expected = (np.where(np.abs(v) < 3, v + 6, v) for v in (actual, expected))
        assert_same(actual, expected, ulps, short)


def integers(rng, shape, dtype=np.float32):
    """Sums of these are exact. Some axes are broadcast, as the evaluator's own arrays are."""
    stored = [size if rng.random() < 0.75 else min(size, 1) for size in shape]
    return np.broadcast_to(rng.integers(-4, 5, stored).astype(dtype), shape)


def random_shape(rng, rank, low=1, high=6):
    return tuple(rng.integers(low, high, rank).tolist())


def shape_ops(rng):
    x = integers(rng, random_shape(rng, 3, low=0))
    order, axis = tuple(rng.permutation(3).tolist()), int(rng.integers(3))
    edges = [(*random_shape(rng, 2, -(n // 2), 3), int(rng.integers(3))) for n in x.shape]
    sizes = [int(rng.integers(n + 1)) for n in x.shape]

    def function(x, y, update, starts):
        return (
            lax.pad(x, np.float32(1), edges),
            x.reshape([x.shape[d] for d in order]),
            x.transpose(order).reshape(x.shape[order[0]] * x.shape[order[1]], 1, x.shape[order[2]]),
            lax.broadcast_in_dim(lax.rev(x, [axis]), (x.shape[0], 2, *x.shape[1:]), (0, 2, 3)),
            lax.concatenate([x, y, x], axis),
            lax.dynamic_slice(x, starts, sizes),
            lax.dynamic_update_slice(x, update, starts),
            lax.bitcast_convert_type(x, np.uint8),
            lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int16) + 1, np.uint32),
        )

    return function, x, integers(rng, x.shape), integers(rng, sizes), integers(rng, [3], np.int32)


def reductions(rng):
    x = integers(rng, (*random_shape(rng, 2), int(rng.choice([3, 70, 131]))))
    axes = tuple(np.flatnonzero(rng.random(3) < 0.6).tolist())

    def function(x):
        last_nonzero = lax.reduce(x, np.float32(0), lambda a, b: jnp.where(b != 0, b, a), [2])
        return x.sum(axes), x.max(axes), x.argmin(2), (x > -4).all(axes), last_nonzero

    return function, x


def windows(rng):
    x = integers(rng, (*random_shape(rng, 2), int(rng.choice([5, 90]))))
    window = (*random_shape(rng, 2, high=3), int(rng.integers(1, x.shape[2] // 2)))
    strides, base, dilation = (random_shape(rng, 3, high=3) for _ in range(3))
    padding = [random_shape(rng, 2, 0, 3) for _ in range(3)]

    def function(x):
        pool = partial(lax.reduce_window, window_dimensions=window, window_strides=strides)
        dilated = partial(pool, padding=padding, base_dilation=base, window_dilation=dilation)
        gradient = jax.grad(lambda x: (pool(x, -np.inf, lax.max, padding="SAME") ** 2).sum())
        return dilated(x, 0.0, lax.add), dilated(x, -np.inf, lax.max), gradient(x)

    return function, x


def indexing(rng):
    x = integers(rng, random_shape(rng, 3, low=2))
    i = rng.integers(-7, 8, (x.shape[0], 4), np.int32)

    def function(x, i, update):

        return (
            x.at[:, i].get(mode="clip"),
            x.at[i[0], :, i[1]].get(mode="fill", fill_value=9),
            jax.vmap(lambda row, at: lax.dynamic_slice(row, at[:2], (2, 2)))(x, i),
            x.at[:, i[0]].add(update, mode="drop"),
            x.at[:, i[0]].set(update, mode="drop"),
            x.at[i[0], 1].max(update[0], mode="drop"),
            jax.vmap(lambda row, at, u: row.at[at].multiply(u, mode="drop"))(x, i, update),
        )

    return function, x, i, integers(rng, (x.shape[0], 4, x.shape[2]))


def sorts(rng):
    shape = (*random_shape(rng, 1), int(rng.integers(2, 40)))
    x = rng.choice(np.array([0.0, -0.0, 1, -2, 3, np.inf, -np.inf, np.nan], np.float32), shape)

    def function(x, y):
        return (
            jnp.argsort(x),
            jnp.argsort(y, axis=0, descending=True),
            *lax.sort((y, x), num_keys=2),
            *lax.top_k(y, 2),
        )

    return function, x, integers(rng, shape, np.int32)


def products(rng):
    b, m, n, k = *random_shape(rng, 3), int(rng.choice([0, 3, 40]))

    def function(x, y):
        narrow = partial(jnp.einsum, preferred_element_type=np.int32)
        return (
            jnp.einsum("kbmc,ncbk->bmn", x, y),
            narrow("kbmc,ncbk->kbmn", x.astype(np.int8) * 20, y.astype(np.int8)),
        )

    return function, integers(rng, (k, b, m, 2)), integers(rng, (n, 2, b, k))


def convolutions(rng):
    rank = int(rng.integers(1, 3))
    feature_groups, batch_groups = rng.permutation([1, int(rng.integers(1, 4))]).tolist()
    inputs, outputs = int(rng.choice([1, 2, 24])), 2 * feature_groups * batch_groups
    lhs, rhs, out = (tuple(rng.permutation(rank + 2).tolist()) for _ in range(3))
    x = integers(rng, (2 * batch_groups, inputs * feature_groups, *random_shape(rng, rank, 5, 8)))
    w = integers(rng, (outputs, inputs, *random_shape(rng, rank, high=4)))
    function = partial(
        lax.conv_general_dilated,
        window_strides=random_shape(rng, rank, high=3),
        padding=[random_shape(rng, 2, 0, 3) for _ in range(rank)],
        lhs_dilation=random_shape(rng, rank, high=3),
        rhs_dilation=random_shape(rng, rank, high=3),
        dimension_numbers=lax.ConvDimensionNumbers(lhs, rhs, out),
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )
    return function, x.transpose(np.argsort(lhs)), w.transpose(np.argsort(rhs))


def control_flow(rng):
    def function(x, n):
        looped = lax.fori_loop(0, n, lambda i, y: lax.switch(i, [jnp.abs, x.__add__], y), x)
        return looped, jax.random.bits(jax.random.key(n), (5,))

    return function, integers(rng, (2, 3)), integers(rng, (), np.int32)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "case", [shape_ops, reductions, windows, indexing, sorts, products, convolutions, control_flow]
)
def test_structured_ops(case, seed):
    rng = np.random.default_rng(seed)
    for _ in range(4):
        function, *arguments = case(rng)
        text = lower(function, *arguments)
        results = zip(evaluate(text, *arguments), run(text, *arguments), strict=True)
        for index, (actual, expected) in enumerate(results):
            assert_same(actual, expected, ulps=1, context=f"result {index}")


def assert_close(text, *arguments):
    for actual, expected in zip(evaluate(text, *arguments), run(text, *arguments), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_fourier_transforms():
    def function(x):
        half = jnp.fft.rfft2(x)
        return half, jnp.fft.irfft2(half * 1j, x.shape[1:]), jnp.fft.fft(x), jnp.fft.ifftn(half)

    x = np.random.default_rng(0).standard_normal((2, 4, 7), np.float32)
    assert_close(lower(function, x), x)


def test_triangular_solves_and_cholesky():
    rng, tensor = np.random.default_rng(0), "tensor<2x3x3xcomplex<f32>>"
    a, b = (rng.standard_normal((2, 3, 6), np.float32).view(np.complex64) for _ in range(2))
    flags = itertools.product(*[["true", "false"]] * 3, ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
    solve = """"stablehlo.triangular_solve"(%a0, %a1) {{left_side = {}, lower = {},
        unit_diagonal = {}, transpose_a = #stablehlo<transpose {}>}} : ({T}, {T})"""
    ops = [(solve.format(*chosen, T=tensor), tensor) for chosen in flags]
    for lower_half in ("true", "false"):
        ops.append((f'"stablehlo.cholesky"(%a2) {{lower = {lower_half}}} : ({tensor})', tensor))
    shift = 3 * np.eye(3, dtype=np.complex64)
    assert_close(module_of([tensor] * 3, ops), a + shift, b, a @ a.conj().mT + shift)


def test_batch_norm():
    text = """func.func @main(%x: T, %dy: T, %g: V, %b: V) -> (T, V, V, T, T, V, V) {
      %0:3 = "stablehlo.batch_norm_training"(%x, %g, %b) A : (T, V, V) -> (T, V, V)
      %1 = "stablehlo.batch_norm_inference"(%dy, %g, %b, %0#1, %0#2) A : (T, V, V, V, V) -> T
      %2:3 = "stablehlo.batch_norm_grad"(%x, %g, %0#1, %0#2, %dy) A : (T, V, V, V, T) -> (T, V, V)
      return %0#0, %0#1, %0#2, %1, %2#0, %2#1, %2#2 : T, V, V, T, T, V, V }"""
    text = text.replace("T", "tensor<4x3x2xf32>").replace("V", "tensor<3xf32>")
    text = text.replace("A", "{epsilon = 0.25 : f32, feature_index = 1 : i64}")
    rng = np.random.default_rng(0)
    shapes = [(4, 3, 2), (4, 3, 2), 3, 3]
    assert_close(text, *(rng.standard_normal(shape, np.float32) for shape in shapes))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("function", [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin])
def test_cumulative_functions_as_spelled_for_a_gpu(function, dtype):
    x = np.random.default_rng(0).integers(-100, 100, (3, 4, 2)).astype(dtype)
    [actual] = evaluate(lowered_for_cuda(jax.jit(partial(function, axis=1)), x), x)
    assert_same(actual, np.asarray(function(x, axis=1)), ulps=2)


def test_a_long_running_sum_in_bf16_does_not_stall():
    x = np.ones(1024, ELEMENT_TYPES["bf16"])
    assert evaluate(lowered_for_cuda(jax.jit(lax.cumsum), x), x)[0][-1] == 1024


@pytest.mark.skipif(not exists("chlo.scan"), reason="needs a newer jaxlib")
@pytest.mark.parametrize(
    ("combiner", "outputs", "carry"), [("add", [16, 15, 13], 16), ("subtract", [-8, 9, -7], -8)]
)
def test_a_reversed_scan_with_its_carry(combiner, outputs, carry):
    text = f"""func.func @main(%x: tensor<3xi32>, %c: tensor<i32>)
        -> (tensor<3xi32>, tensor<i32>) {{
      %0:2 = chlo.scan(%x) inits (%c) dimension=0
          attributes {{is_associative = true, is_reverse = true}} {{
      ^bb0(%a: tensor<i32>, %b: tensor<i32>):
        %1 = stablehlo.{combiner} %a, %b : tensor<i32>
        stablehlo.return %1, %1 : tensor<i32>, tensor<i32>
      }} : (tensor<3xi32>, tensor<i32>) -> (tensor<3xi32>, tensor<i32>)
      return %0#0, %0#1 : tensor<3xi32>, tensor<i32> }}"""
    results = evaluate(text, np.int32([1, 2, 3]), np.array(10, np.int32))
    assert [result.tolist() for result in results] == [outputs, carry]


def sort_by(comparison):
    return f"""func.func @main(%x: tensor<3x21xi32>) -> tensor<3x21xi32> {{
      %0 = "stablehlo.sort"(%x) ({{ ^bb0(%a: tensor<i32>, %b: tensor<i32>):
        %1 = stablehlo.abs %a : tensor<i32>
        %2 = stablehlo.abs %b : tensor<i32>
        %3 = stablehlo.compare {comparison}, %1, %2 : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %3 : tensor<i1>
      }}) {{dimension = 1 : i64, is_stable = true}} : (tensor<3x21xi32>) -> tensor<3x21xi32>
      return %0 : tensor<3x21xi32> }}"""


def test_a_sort_with_an_unusual_comparator():
    x = np.random.default_rng(0).integers(-5, 6, (3, 21), np.int32)
    assert_close(sort_by("GT"), x)
    with pytest.raises(Declined, match="not a strict order"):
        evaluate(sort_by("GE"), x)


@pytest.mark.parametrize(
    ("number", "expected"),
    [(1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-7), (2**62 + 2**54 + 1, 2**62 + 2**55)],
)
def test_a_convert_rounds_once(number, expected):
    assert float(convert(np.array([number]), ELEMENT_TYPES["bf16"])[0]) == expected


def conversion(x, source, target):
    tensors = [f"tensor<{len(x)}x{name}>" for name in (source, target)]
    return module_of(tensors[:1], [(f"stablehlo.convert %a0 : ({tensors[0]})", tensors[1])])


@pytest.mark.parametrize("source", ["complex<f32>", "complex<f64>"])
def test_a_complex_number_is_true_if_its_real_part_is(source):
    x = np.array([3j, 0, 2, 2 + 1j, complex(0, np.nan), np.nan], ELEMENT_TYPES[source])
    text = conversion(x, source, "i1")
    expected = [False, False, True, True, False, True]
    assert evaluate(text, x)[0].tolist() == run(text, x)[0].tolist() == expected


@pytest.mark.parametrize(
    ("number", "target"), [(0, "f8E8M0FNU"), (-2, "f8E8M0FNU"), (np.inf, "f4E2M1FN")]
)
def test_a_convert_of_a_number_that_the_type_lacks_is_declined(number, target):
    x = np.array([2, number], np.float32)
    assert evaluate(conversion(x[:1], "f32", target), x[:1])[0] == 2
    with pytest.raises(Declined, match="back ends disagree"):
        evaluate(conversion(x, "f32", target), x)


@pytest.mark.parametrize(("divisor", "is_known"), [(8, True), (41, False)])
def test_applying_ops_one_by_one_takes_no_decision_from_rounded_numbers(divisor, is_known):
    x, y = np.arange(64, dtype=np.float32), np.full(64, divisor, np.float32)
    text = lower(lambda x, y: lax.floor(lax.div(x, y)), x, y)
    divide, floor, _ = reading.read(text).symbols["main"].body.ops
    evaluator = Evaluator(Budget(64, 1 << 20))
    quotient = evaluator.apply(divide, [x, y])
    if is_known:
        np.testing.assert_array_equal(evaluator.apply(floor, [quotient]), x // divisor)
    else:
        with pytest.raises(Declined, match="round otherwise"):
            evaluator.apply(floor, [quotient])
