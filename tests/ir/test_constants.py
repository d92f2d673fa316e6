import numpy as np
import pytest

from stablehlo_passes.io import reading
from stablehlo_passes.ir import constants, types
from stablehlo_passes.ir.ops import Constant

pytestmark = pytest.mark.each_jax


def random_bits(dtype, shape):
    rng = np.random.default_rng(0)
    high = 1 << min(types.bit_width(dtype), 8)
    bits = rng.integers(high, size=int(np.prod(shape)) * dtype.itemsize, dtype=np.uint8)
    return bits.view(dtype).reshape(shape)


def parsed(literal):
    [op] = reading.read(f"%0 = stablehlo.constant {literal}").find(Constant)
    return op.array


def round_trip(array):
    context = reading.new_context()
    return parsed(constants.write(array, context))


@pytest.mark.parametrize("shape", [(), (1,), (0, 2), (3,), (2, 9), (40, 50)])
@pytest.mark.parametrize("name", types.ELEMENT_TYPES)
def test_every_bit_survives_writing_printing_and_reading(name, shape):
    array = random_bits(types.ELEMENT_TYPES[name], shape)
    result = round_trip(array)
    assert (result.shape, result.dtype) == (array.shape, array.dtype)
    assert result.tobytes() == array.tobytes()


@pytest.mark.parametrize("name", types.ELEMENT_TYPES)
def test_a_huge_splat_is_never_expanded(name):
    one = np.ones((), types.ELEMENT_TYPES[name])
    result = round_trip(np.broadcast_to(one, (10**6, 10**6)))
    assert result.shape == (10**6, 10**6)
    assert constants.compact(result).tobytes() == one.tobytes()


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ("dense<[-8, -1, 7]> : tensor<3xi4>", [-8, -1, 7]),
        ("dense<[1.5, -2.0]> : tensor<2xbf16>", [1.5, -2.0]),
        ("dense<[0.5, -6.0]> : tensor<2xf4E2M1FN>", [0.5, -6.0]),
        ("dense<[(1.0, -2.0)]> : tensor<1xcomplex<f32>>", [1 - 2j]),
        ("dense<[true, false, true]> : tensor<3xi1>", [True, False, True]),
    ],
)
def test_literals_have_their_values(literal, expected):
    assert parsed(literal).tolist() == expected


def test_a_transposed_array_is_written_in_its_logical_order():
    array = np.arange(6, dtype=np.int32).reshape(2, 3).T
    assert round_trip(array).tolist() == array.tolist()


@pytest.mark.parametrize("name", ["f32", "bf16"])
def test_an_elided_constant_has_no_array(name):
    assert parsed(f"dense_resource<__elided__> : tensor<4x{name}>") is None
