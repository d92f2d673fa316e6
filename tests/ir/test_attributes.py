import numpy as np
import pytest

from stablehlo_passes.io import reading
from stablehlo_passes.ir import Source, attributes
from stablehlo_passes.ir.attributes import Assembly

pytestmark = pytest.mark.each_jax


@pytest.mark.parametrize("value", [True, -3, 0.1, "é", (1, 2), {"a": {"b": (3,)}}])
def test_round_trip(value):
    decoded = attributes.decode(attributes.encode(value, reading.new_context()))
    assert (decoded, type(decoded)) == (value, type(value))


def test_other_attributes():
    def through(value):
        return attributes.decode(attributes.encode(value, reading.new_context()))

    assert through([Assembly("#stablehlo<precision HIGH>"), attributes.symbol("f")]) == (
        "HIGH",
        "f",
    )
    assert through(Assembly("f32")) == Assembly("f32")
    assert through(np.int64([[1, 2]])).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ('callsite("/x/site-packages/flax/a.py":1:1 at "model.py":7:2)', Source("model.py", 7, 2)),
        ('"name"(callsite("layer.py":3:4 at "model.py":7:2))', Source("layer.py", 3, 4)),
        ('"/x/site-packages/flax/a.py":1:1', Source("/x/site-packages/flax/a.py", 1, 1)),
        (r'"caf\C3\A9 \FF.py":1:2', Source("café \ufffd.py", 1, 2)),
        ("unknown", None),
    ],
)
def test_an_op_s_source_is_the_innermost_line_of_the_user(location, expected):
    assert reading.read(f"func.func private @f() loc({location})").body.ops[0].source == expected
