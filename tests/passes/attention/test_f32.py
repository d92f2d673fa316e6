"""f32 attention runs on the f16 kernel as accurately as in TF32, unless more was asked for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import DotAlgorithmPreset

import stablehlo_passes as shp
from stablehlo_passes.cli.main import main
from tests.passes.attention.support import (
    BOUNDS,
    LENGTH,
    LOWEST,
    Fused,
    accurate,
    attend,
    qkv,
    reason_declined,
    with_gradients,
)
from tests.support import lower, normal, relative_error

pytestmark = pytest.mark.slow

REAL = np.arange(LENGTH) < np.array([LENGTH, 15])[:, None]


def causal(q, k, v):
    return attend(q, k, v, lambda s: jnp.where(jnp.tri(*s.shape[2:], dtype=bool), s, LOWEST))


def padded(q, k, v, real):
    return attend(q, k, v, lambda s: jnp.where(real[:, None, None], s, LOWEST))


@pytest.mark.parametrize(
    ("q_size", "k_size", "v_size", "cotangent_size"),
    [
        (1, 1, 1, 1e-7),
        (1, 1, 1e7, 1e9),
        (1e6, 1e-6, 1e-9, 1),
        (1e-7, 1e-7, 1, 1e-20),
        (0, 1, 1, 1),
        (1, 0, 1, 1),
        (1, 1, 0, 1e-7),
        (1, 1, 1, 0),
    ],
)
def test_any_range(q_size, k_size, v_size, cotangent_size):
    q, k, v = qkv(dtype="float32")
    cotangent = normal(q.shape, "float32", 9) * cotangent_size
    fused = accurate(causal, q * q_size, k * k_size, v * v_size, cotangent=cotangent)
    assert "xf16>" in fused.calls[0]


@pytest.mark.parametrize("mean", [5, 50])
def test_keys_and_values_with_a_large_mean(mean):
    q, k, v = qkv(256, 256, depth=64, dtype="float32")
    accurate(causal, q, k + mean, v + mean)


def test_each_head_has_its_own_range():
    q, k, v = qkv(dtype="float32")
    v[:, :, 0] *= 1e-9
    fused = Fused(causal, q, k, v)
    actual, expected = (f(q, k, v)[:, :, 0] for f in (fused.fast, causal))
    assert relative_error(actual, expected) < BOUNDS["float32"]


def test_hidden_keys_set_neither_range_nor_centre():
    q, k, v = qkv(dtype="float32")
    k, v = (np.where(REAL[..., None, None], x + 5, x * 1e20) for x in (k, v))
    accurate(padded, q, k, v, REAL)


def test_nor_do_keys_beyond_the_last_query():
    q, k, v = qkv(queries=16, dtype="float32")
    k[:, 16:], v[:, 16:] = 1e20, -1e20
    accurate(causal, q, k, v)


@pytest.mark.parametrize("size", [1e4, 1e15])
def test_huge_queries_in_the_padding_spoil_no_other_row(size):
    q, k, v = qkv(dtype="float32")
    is_real = REAL[..., None, None]

    def model(*arguments):
        return jnp.where(is_real, padded(*arguments), 0)

    accurate(model, np.where(is_real, q, q * size), k, v, REAL)


@pytest.mark.parametrize("positions", [4096, 8192, 32768])
def test_queries_that_grow_as_the_keys_shrink(positions):
    """As with xPos. The visible scores stay moderate."""

    def model(q, k, v):
        growth = (
            np.linspace(0.3, 0.9, 16) ** (np.linspace(-0.5, 0.5, LENGTH)[:, None] * positions / 512)
        )[:, None]
        return causal(q * growth.astype(q.dtype), k / growth.astype(q.dtype), v)

    accurate(model, *qkv(dtype="float32"))


def test_outliers_beside_dropout_a_bias_and_empty_rows():
    def model(q, k, v, bias, keep):
        def softmax(s):
            visible = jnp.tri(LENGTH, dtype=bool) & REAL[:, None, None, ::-1]
            return jax.nn.softmax(jnp.where(visible, s + bias, LOWEST)) * keep

        return attend(q, k, v, softmax=softmax)

    q, k, v = qkv(dtype="float32")
    q[:, ::3, :, 0], k[..., 0] = 1e9, 0
    accurate(
        model,
        q,
        k,
        v,
        normal((LENGTH, LENGTH), "float32"),
        normal((LENGTH, LENGTH)) > -1,
        argnums=(0, 2, 3),
    )


def test_a_nan_stays_in_its_row():
    q, k, v = qkv(dtype="float32")
    q[0, 3, 1, 2] = np.nan
    assert np.isnan(Fused(causal, q, k, v).fast(q, k, v)).sum() == q.shape[-1]


def test_a_long_sum_of_equal_cotangents_does_not_overflow():
    q, k, v = (normal((1, n, 1, 16), "float32", seed) for seed, n in enumerate([32768, 16, 16]))
    q[..., 0], k[:, 0, :, 0] = 4, 3  # Much of every row's weight goes to the first key.
    accurate(attend, q, k, v, cotangent=np.ones_like(q))


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("float16", "bfloat16")])
def test_operands_of_different_types_count_as_f32(dtypes):
    def model(*operands):
        return attend(*(x.astype(jnp.promote_types(x.dtype, "float32")) for x in operands))

    (q, k, _), v = qkv(dtype=dtypes[0]), qkv(dtype=dtypes[1])[2]
    assert "f32" in accurate(model, q, k, v, argnums=(0, 1)).description


def test_a_factor_may_take_f16_operands_out_of_their_range():
    def model(q, k, v, scale):
        return attend(q, k, v, lambda s: s * scale)

    q, k, v = qkv(dtype="float16")
    assert (
        "f32"
        in accurate(model, q * 1000, k * 1000, v, np.float32(1e-6), argnums=(0, 2)).description
    )


def with_precision(first=None, second=None):
    def model(*operands):
        q, k, v = (x.astype(jnp.float32) for x in operands)
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k, precision=first) / 4)
        return jnp.einsum("bhts,bshd->bthd", weights, v, precision=second)

    return model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
class TestMoreWasAskedFor:
    @pytest.mark.parametrize("product", ["first", "second"])
    def test_by_a_precision(self, dtype, product):
        model = with_precision(**{product: "highest"})
        assert '"highest"' in reason_declined(model, *qkv(dtype=dtype))

    @pytest.mark.parametrize("name", ["F32_F32_F32", "BF16_BF16_F32_X3", "TF32_TF32_F32_X3"])
    def test_by_an_algorithm(self, dtype, name):
        model = jax.jit(with_precision(second=DotAlgorithmPreset[name]))
        lowered = model.trace(*qkv(dtype=dtype)).lower(lowering_platforms=("cuda",))
        [entry] = shp.rewrite(lowered, target="cuda").report.declines("raise-attention")
        assert "names its algorithm" in entry.message

    def test_by_the_default_precision(self, dtype):
        with jax.default_matmul_precision("float32"):
            reason = reason_declined(with_gradients(with_precision()), *qkv(dtype=dtype))
        assert "jax_default_matmul_precision" in reason

    def test_by_the_environment(self, dtype, monkeypatch):
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert "NVIDIA_TF32_OVERRIDE=0" in reason_declined(with_precision(), *qkv(dtype=dtype))


def test_the_environment_also_holds_for_a_composite_that_was_saved(monkeypatch):
    raised = shp.rewrite(lower(attend, *qkv(dtype="float32")), "raise-attention").text
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    [entry] = shp.rewrite(raised, "cudnn-attention", target="cuda").report.entries
    assert "NVIDIA_TF32_OVERRIDE=0" in entry.message


def test_high_precision_is_tf32():
    assert Fused(with_precision("high", "high"), *qkv(dtype="float32")).calls


def test_precision_does_not_matter_to_products_in_half_precision():
    def model(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / 4)
        return jnp.einsum("bhts,bshd->bthd", weights, v)

    with jax.default_matmul_precision("highest"):
        assert Fused(with_gradients(model), *qkv()).calls


def test_the_check_command_allows_for_tf32_and_no_more(tmp_path, fake_passes):
    def model(q, k, v, key_bias):  # The bias's gradient is nothing but rounding noise.
        return causal(q, k + key_bias, v + jnp.sin(v * 1e-2 + np.pi / 4))

    arguments = [*qkv(dtype="float32"), normal(16, "float32")]
    (path := tmp_path / "model.mlir").write_text(lower(with_gradients(model, (0, 3)), *arguments))
    assert main(["check", str(path), "--target", "cuda"]) == 0
    assert main(["check", str(path), "--target", "cuda", "-p", "default,sine-to-cosine"]) == 1
