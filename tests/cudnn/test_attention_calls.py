"""Each kind of attention call against its expansion, and the expansion against JAX's formula."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablehlo_passes as shp
from benchmarks.offline_gpu import compile_for_h100
from stablehlo_passes.ir import Builder, TensorType, attention, reading, writing
from stablehlo_passes.ir.attention import Inputs, Options, Residuals
from tests.support import normal, relative_error, run

TOLERANCE = {"bfloat16": 0.008, "float16": 0.001}


@dataclasses.dataclass(frozen=True)
class Case:
    queries: int = 160
    keys: int = 160
    key_heads: int = 4
    depth: int = 64
    dtype: str = "bfloat16"
    scale: float = 0.125
    causal: bool = False
    window: int = 0
    bias: tuple[int, int] | None = None
    training: bool = True
    offset: int = 0
    """Added to every score."""

    def __str__(self):
        return ",".join(f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k))

    def arguments(self):
        """The cotangent, q, k, v and perhaps a bias that hides some keys."""
        per_query = (2, self.queries, 4, self.depth)
        per_key = (2, self.keys, self.key_heads, self.depth)
        shapes = [per_query, per_query, per_key, per_key]
        arrays = [normal(shape, self.dtype, seed) for seed, shape in enumerate(shapes)]
        if self.offset:
            arrays[1][..., 0], arrays[2][..., 0] = self.offset / self.scale / 2, 2
        if self.bias:
            bias = normal((*self.bias, self.queries, self.keys), "float32", 4)
            hidden = (bias < -1) & ~np.eye(self.queries, self.keys, dtype=bool)
            arrays.append(np.where(hidden, -np.inf, bias).astype(np.float32))
        return arrays

    def lowered(self):
        module = reading.read("module {}")
        b, options = Builder(module), Options(self.scale, self.causal, self.window)

        def main(d_out, *operands):
            results = attention.forward(b, Inputs(*operands), options, self.training)
            if not self.training:
                return results
            residuals = Residuals(*results, d_out)
            gradients = attention.backward(
                b, Inputs(*operands), residuals, options, bool(self.bias)
            )
            return [*results, *gradients]

        types = [TensorType(x.shape, x.dtype) for x in self.arguments()]
        b.function("main", types, main)
        text = writing.to_text(module).replace("private @main", "@main")
        result = shp.rewrite(text, "cudnn-attention", target="cuda:sm_90")
        assert not result.report.declines()
        return result.text

    def expected(self):
        def formula(q, k, v, bias=0):
            k, v = (jnp.repeat(x, 4 // self.key_heads, axis=2) for x in (k, v))
            scores = jnp.einsum("bthd,bshd->bhts", q, k) * self.scale + bias
            distance = np.arange(self.queries)[:, None] - np.arange(self.keys)
            hidden = (self.causal & (distance < 0)) | (distance >= (self.window or np.inf))
            scores = jnp.where(hidden, -np.inf, scores)
            out = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)
            return out, jax.nn.logsumexp(scores, -1)

        def main(d_out, *operands):
            out, backward, lse = jax.vjp(formula, *operands, has_aux=True)
            return [out, lse, *backward(d_out)] if self.training else [out]

        wide = [x.astype(np.float32) for x in self.arguments()]
        return jax.jit(main)(*jax.device_put(wide, jax.devices("cpu")[0]))


HALF_TILE_CASES = [
    Case(queries=64, keys=64, offset=-120),
    Case(queries=80, keys=64, causal=True, offset=-120),
    Case(queries=64, keys=64, causal=True, offset=-120),
    Case(queries=32, keys=191, bias=(2, 1), offset=-120),
]
PORTABLE_CASES = [
    Case(),
    Case(training=False),
    Case(dtype="float16", causal=True, key_heads=2),
    Case(causal=True, window=33, key_heads=1),
    Case(window=33),
    Case(scale=-0.125),
    Case(bias=(1, 4), queries=7, keys=13, depth=20),
    Case(bias=(2, 1), causal=True, window=33),
    *HALF_TILE_CASES,
]
CASES = [
    *PORTABLE_CASES,
    Case(causal=True),
    Case(causal=True, training=False),
    Case(causal=True, window=33, training=False),
    *(Case(causal=True, queries=t, keys=s) for t, s in [(64, 160), (160, 64), (197, 197)]),
    *(Case(causal=True, window=33, queries=t, keys=s) for t, s in [(64, 160), (180, 160)]),
    *(Case(queries=t, keys=s) for t, s in [(197, 197), (2, 2), (3, 5), (7, 300)]),
    *(Case(depth=depth, causal=True) for depth in (8, 72, 128, 136, 192, 256)),
    *(Case(bias=bias) for bias in [(1, 1), (1, 4), (2, 1), (2, 4)]),
    *(Case(bias=(2, 1), depth=depth) for depth in (128, 256)),
    Case(bias=(2, 4), key_heads=2, causal=True),
    Case(bias=(2, 1), dtype="float16"),
    Case(bias=(2, 1), queries=197, keys=197),
    Case(bias=(2, 1), training=False),
    Case(queries=1, training=False),
    Case(queries=1, training=False, bias=(2, 1), key_heads=2),
]


def assert_close(actual, expected, case):
    errors = [relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(error < TOLERANCE[case.dtype] for error in errors), errors


@pytest.mark.parametrize("case", PORTABLE_CASES, ids=str)
def test_the_expansion_of_a_lowered_composite_is_attention(case):
    expanded = shp.rewrite(case.lowered(), "expand-cudnn-calls").text
    assert_close(run(expanded, case.arguments()), case.expected(), case)


@pytest.mark.parametrize(
    ("case", "mask", "keys"),
    list(
        zip(
            HALF_TILE_CASES,
            ["PADDING", "PADDING_CAUSAL", "CAUSAL", "NO_MASK"],
            [64, 64, 64, 200],
            strict=True,
        )
    ),
    ids=str,
)
def test_the_backward_kernel_never_sees_half_a_tile_of_keys_unmasked(case, mask, keys):
    [call] = [line for line in case.lowered().splitlines() if "SoftmaxBackward" in line]
    assert f"\\22{mask}\\22" in call
    assert f"tensor<2x{keys}x4x64xbf16>" in call
    assert call.count("tensor<2xi32>") == 2 * ("PADDING" in mask)


@pytest.mark.xla_gpu
@pytest.mark.parametrize("case", HALF_TILE_CASES, ids=str)
def test_the_calls_compile(case):
    assert compile_for_h100(case.lowered()).calls.total() == 2


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_agrees_with_its_expansion(case):
    calls, arguments = case.lowered(), case.arguments()
    expanded = shp.rewrite(calls, "expand-cudnn-calls").text
    assert_close(run(calls, arguments, platform="cuda"), run(expanded, arguments), case)


@pytest.mark.gpu
def test_the_expansion_of_jaxs_own_calls_with_lengths():
    def main(d_out, q, k, v, lengths):
        def fused(*qkv):
            return jax.nn.dot_product_attention(
                *qkv,
                query_seq_lengths=lengths,
                key_value_seq_lengths=lengths,
                is_causal=True,
                implementation="cudnn",
            )

        out, backward = jax.vjp(fused, q, k, v)
        return out, backward(d_out)

    arguments = [*Case().arguments(), np.array([160, 70], np.int32)]
    expanded = shp.optimize(main, pipeline="expand-cudnn-calls", require="expand-cudnn-calls")
    assert_close(*(jax.tree.leaves(f(*arguments)) for f in (expanded, jax.jit(main))), Case())
