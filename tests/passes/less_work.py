"""What the tests of the passes that remove work share."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stablehlo_passes as shp
from stablehlo_passes.io import reading
from stablehlo_passes.ir.ops import Dot
from tests.support import in_float64, lower, relative_error, run

BOUNDS = {"float32": 2e-6, "bfloat16": 1.5e-2}
_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def rewritten(pipeline, function, *arguments, target="cuda:sm_90"):
    """The rewrite, once its results are shown to be those of the function in float64."""
    result = shp.rewrite(
        lower(function, *arguments), f"simplify,{pipeline},simplify", target=target
    )
    expected = jax.tree.leaves(in_float64(function, *arguments))
    for actual, wanted in zip(run(result.text, arguments), expected, strict=True):
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(wanted))
        error = relative_error(*(np.nan_to_num(np.float64(x)) for x in (actual, wanted)))
        assert error <= BOUNDS.get(actual.dtype.name, 0)
    return result


def multiplications(text):
    return sum(op.multiplications for op in reading.read(text).find(Dot))


def messages(result, name):
    return [entry.message for entry in result.report.declines(name)]


def on_a_mesh(arguments, specs, is_explicit=False):
    """The mesh has the axes `data`, of four devices, and `model`, of two."""
    kind = AxisType.Explicit if is_explicit else AxisType.Auto
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))
    pairs = zip(arguments, specs, strict=True)
    return [jax.device_put(x, NamedSharding(mesh, P(*spec))) for x, spec in pairs]


def communicated_bytes(jitted, *arguments):
    text = jitted.lower(*arguments).compile().as_text()
    shapes = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", " ".join(_COLLECTIVE.findall(text)))
    return sum(
        int(bits) // 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in shapes
    )


def sharded_report(name, function, *arguments, added_bytes=0, expected=None):
    """The report, once the pass is shown to keep the results and to add no communication."""
    stock, fast = jax.jit(function), shp.optimize(function, pipeline=name, fallback=False)
    results = fast(*arguments), stock(*arguments) if expected is None else expected
    pairs = zip(*map(jax.tree.leaves, results), strict=True)
    assert all(relative_error(*pair) <= BOUNDS["float32"] for pair in pairs)
    before, after = (communicated_bytes(f, *arguments) for f in (stock, fast))
    assert after <= before + added_bytes
    return fast.report(*arguments)
