"""What the tests of mixed precision share."""

import jax
import numpy as np

import stablehlo_passes as shp
from stablehlo_passes.io import reading
from stablehlo_passes.ir.ops import Convolution, Dot
from stablehlo_passes.ir.types import type_name
from tests.support import in_float64, normal, relative_error

PASS = "mixed-precision"
ROWS, WIDTH = 64, 128
BF16_BOUND = 1e-2
"""A few roundings of 2⁻⁹ each."""


def matrix(seed, rows=WIDTH, columns=WIDTH):
    return normal((rows, columns), "float32", seed) * np.float32(rows**-0.5)


def batch(seed=0, rows=ROWS):
    return normal((rows, WIDTH), "float32", seed)


def errors(actual, expected):
    return jax.tree.leaves(jax.tree.map(relative_error, actual, expected))


class Mixed:
    """A function under the pass, and what became of its module."""

    def __init__(self, function, *arguments, options="", pipeline=PASS, target="cuda"):
        self._function, self._arguments = function, arguments
        self.fast = shp.optimize(
            function, pipeline=f"{pipeline}{{{options}}}", target=target, fallback=False
        )
        self.report = self.fast.report(*arguments)
        self.module = reading.read(self.fast.lower(*arguments).as_text())

    def ops(self, name):
        return [op for op in self.module.body.walk() if op.short_name == name]

    @property
    def products(self):
        """The types of each, as in `bf16>f32`."""
        ops = (op for op in self.module.body.walk() if isinstance(op, Dot | Convolution))
        return [f"{type_name(op.lhs.dtype)}>{type_name(op.result.dtype)}" for op in ops]

    @property
    def reasons(self):
        return [entry.message for entry in self.report.declines(PASS)]

    def stored(self, what):
        return sum(x.count for x in self.report.rewrites(PASS) if f"stored {what}" in x.message)

    def run(self):
        return self.fast(*self._arguments)

    def assert_close(self, bound=BF16_BOUND):
        actual = self.run()
        signature = jax.eval_shape(self._function, *self._arguments)
        assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, actual, signature))
        assert max(errors(actual, in_float64(self._function, *self._arguments))) < bound


def types_of(values, least_size=ROWS * WIDTH):
    """Those of the large floats."""
    return [
        type_name(x.dtype) for x in values if x.type.size >= least_size and x.dtype.kind in "fV"
    ]
