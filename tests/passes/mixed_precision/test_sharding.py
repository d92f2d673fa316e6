"""Devices add up f32, and exchange no more than they did."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import offline_gpu
from tests.passes.mixed_precision.support import Mixed, batch, errors, matrix
from tests.support import normal

pytestmark = [
    pytest.mark.each_jax,
    pytest.mark.slow,
    pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices"),
]

SUM = re.compile(r"= (.*?) (?:all-reduce|reduce-scatter)(?:-start)?\(")
LAYOUTS = {
    "data": (P(), P(), P("devices")),
    "FSDP": (P("devices"), P("devices"), P("devices")),
    "Megatron": (P(None, "devices"), P("devices"), P()),
}


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((8,), ("devices",), axis_types=(kind,))


def placed(specs, *arrays, kind=AxisType.Auto):
    return jax.device_put(list(arrays), [NamedSharding(mesh(kind), spec) for spec in specs])


def arguments(layout, kind=AxisType.Auto):
    return placed(LAYOUTS[layout], matrix(1), matrix(2), batch(rows=512), kind=kind)


def loss(up, down, x):
    return jnp.sum(jnp.tanh(jnp.tanh(x @ up) @ down) ** 2)


STEP = jax.value_and_grad(loss, (0, 1))


def assert_agrees(mixed, function, *arguments):
    assert {each.split(">")[0] for each in mixed.products} == {"bf16"}
    assert max(errors(mixed.run(), jax.jit(function)(*arguments))) < 2e-2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_automatic_axes(layout):
    mixed = Mixed(STEP, *arguments(layout))
    assert_agrees(mixed, STEP, *arguments(layout))
    # In Megatron's layout, one of the three products that give an activation is summed.
    assert mixed.products.count("bf16>bf16") == (2 if layout == "Megatron" else 3)


def test_explicit_axes():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        given = arguments("data", AxisType.Explicit)
        mixed = Mixed(STEP, *given)
        assert_agrees(mixed, STEP, *given)
        assert mixed.products.count("bf16>bf16") == 3


@pytest.mark.parametrize(("options", "summed"), [("", "f32"), ("narrow-collectives", "bf16")])
def test_shard_map(options, summed):
    @jax.shard_map(mesh=mesh(), in_specs=LAYOUTS["Megatron"], out_specs=P())
    def model(up, down, x):
        return jax.lax.psum(jnp.tanh(x @ up) @ down, "devices") @ jnp.ones((128, 128))

    mixed = Mixed(model, *arguments("Megatron"), options=options)
    assert mixed.products[1] == f"bf16>{summed}"
    assert [str(op.result.type) for op in mixed.ops("all_reduce")] == [f"512x128x{summed}"]
    assert_agrees(mixed, model, *arguments("Megatron"))


def filter_gradient():
    def loss(w, x):
        return jnp.sum(jnp.tanh(jax.lax.conv(x, w, (1, 1), "SAME")))

    w, x = normal((16, 16, 3, 3), "float32") / 12, normal((16, 16, 8, 8), "float32", 1)
    return jax.grad(loss), *placed((P(), P("devices")), w, x)


def test_a_filter_gradient_is_summed_in_f32():
    mixed = Mixed(*filter_gradient())
    assert mixed.products == ["bf16>bf16", "bf16>f32"]
    assert_agrees(mixed, *filter_gradient())


@pytest.mark.xla_gpu
@pytest.mark.parametrize("layout", [*LAYOUTS, "convolution"])
@pytest.mark.parametrize(("options", "summed"), [("", "f32"), ("narrow-collectives", "bf16")])
def test_on_an_h100(layout, options, summed):
    function, *given = (STEP, *arguments(layout)) if layout in LAYOUTS else filter_gradient()
    programs = jax.jit(function), Mixed(function, *given, options=options).fast
    before, after = (offline_gpu.compile_for_h100(f.lower(*given).as_text()) for f in programs)
    assert set(after.collectives) <= set(before.collectives)
    assert set(re.findall(r"(\w+)\[\d", " ".join(SUM.findall(after.hlo)))) == {summed}
