"""Small programs that stand for a form of attention call in a trial.

A sample keeps what cuDNN chooses a kernel by: the type, the head size, the band, the cap, the axes
along which the bias varies, and how the lengths relate to each other and to a tile. It drops the
rest, so that a model's layers, batch sizes and most lengths share one trial.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.backends.cudnn.attention import support
from stablehlo_passes.backends.cudnn.attention.kernel import KEY_TILE, Kernel
from stablehlo_passes.composites.attention.description import Attention, Form, Options, Residuals
from stablehlo_passes.composites.attention.roles import Roles, Sizes, labelled
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.types import BF16, F16, F32, Array, DType, type_name

_FEW = 2
"""The most sequences, key heads, heads on a key head, and whole tiles."""
_SPECIAL_REMAINDERS = (0, KEY_TILE // 2 - 1, KEY_TILE // 2, KEY_TILE - 1)
"""A whole or half tile, and the odd lengths that are padded to those."""
_ORDINARY_REMAINDER = 40
_WINDOW, _CAP = 17, 2.0
_HIDDEN_KEYS = slice(3, None, 7)
"""So few that every query sees a key, within any band."""


@dataclass(frozen=True)
class AttentionSample:
    """A forward call and, in training, its backward call."""

    sizes: Sizes
    dtype: DType = BF16
    causal: bool = False
    window: int = 0
    cap: float = 0.0
    bias: tuple[int, ...] | None = None
    """Its shape."""
    has_lse: bool = True
    is_training: bool = True
    has_bias_gradient: bool = False

    @staticmethod
    def like(form: Form, bias_shape: Sequence[int] | None) -> "AttentionSample":
        """For the calls that the form is lowered to, whose bias has that shape."""
        real, options = form.sizes, form.options
        key_heads = min(real.key_heads, _FEW)
        queries, keys = _short_lengths(real.queries, real.keys)
        batch, heads = min(real.batch, _FEW), key_heads * min(real.heads // real.key_heads, _FEW)
        pairs = zip(bias_shape or (), (batch, heads, queries, keys), strict=False)
        return AttentionSample(
            Sizes(batch, heads, key_heads, queries, keys, real.depth, real.value_depth),
            F16 if form.dtype == F32 else form.dtype,
            options.causal,
            _WINDOW + max(queries - keys, 0) if options.window else 0,
            _CAP if options.cap else 0.0,
            tuple(1 if size == 1 else short for size, short in pairs) or None,
            form.is_training or form.has_sink or bool(form.dropout_size),
            form.is_training,
            form.has_bias_gradient,
        )

    def __str__(self) -> str:
        features = {
            "causal": self.causal,
            "a window": self.window,
            "a soft cap": self.cap,
            f"a bias of {'x'.join(map(str, self.bias or ()))}": self.bias,
            "the bias's gradient": self.has_bias_gradient,
        }
        present = [type_name(self.dtype), *(name for name, has in features.items() if has)]
        phase = "training" if self.is_training else "inference"
        return f"attention {phase} ({', '.join(present)}): {self.sizes}"

    @property
    def form(self) -> Form:
        options = Options(self.sizes.depth**-0.5, self.causal, self.window, self.cap)
        biases = bool(self.bias), self.has_bias_gradient
        return Form(self.sizes, self.dtype, options, self.is_training, *biases)

    def obstacles(self, target: Target) -> list[str]:
        return list(support.obstacles(self.form, target))

    def arguments(self) -> list[Array]:
        """q, k, v, the cotangent, and any bias."""
        s, random = self.sizes, np.random.default_rng(0)
        shapes = [
            (s.batch, s.queries, s.heads, s.depth),
            (s.batch, s.keys, s.key_heads, s.depth),
            (s.batch, s.keys, s.key_heads, s.value_depth),
            (s.batch, s.queries, s.heads, s.value_depth),
        ]
        arrays = [random.standard_normal(shape) for shape in shapes]
        if self.bias:
            arrays.append(random.standard_normal(self.bias))
            arrays[-1][..., _HIDDEN_KEYS] = -np.inf
        return [array.astype(self.dtype) for array in arrays]

    def emit(self, builder: Builder, target: Target, *arguments: Value) -> Sequence[Value]:
        b, roles, form = LabelledBuilder(builder), Roles.of(self.sizes), self.form
        layouts = roles.q, roles.k, roles.v, roles.out, roles.scores
        q, k, v, d_out, *bias = map(labelled, arguments, layouts)
        kernel = Kernel(b, Attention(roles, form.options, q, k, v, *bias), form, target)
        results = kernel.forward(self.has_lse)
        if self.is_training:
            residuals = Residuals(results[0], results[1], d_out)
            results += kernel.backward(residuals, self.has_bias_gradient, count(1))
        return [x.value for x in results]


def _short_lengths(queries: int, keys: int) -> tuple[int, int]:
    """Whichever was the longer one stays so."""
    short_queries, short_keys = _short(queries), _short(keys)
    while queries > keys and short_queries <= short_keys:
        short_queries += KEY_TILE
    while keys > queries and short_keys <= short_queries:
        short_keys += KEY_TILE
    return short_queries, short_keys


def _short(length: int) -> int:
    if length <= _FEW:
        return length
    tiles, remainder = divmod(length, KEY_TILE)
    if remainder not in _SPECIAL_REMAINDERS:
        remainder = _ORDINARY_REMAINDER + remainder % 2
    return min(tiles, _FEW) * KEY_TILE + remainder


def every_kind() -> Iterator[AttentionSample]:
    """Between them they have each feature that the lowering emits, with a gradient and without."""

    def sizes(queries: int = 256, keys: int = 256, depth: int = 64, key_heads: int = 4) -> Sizes:
        return Sizes(2, 4, key_heads, queries, keys, depth, depth)

    def inference(sample: AttentionSample, has_lse: bool = False) -> AttentionSample:
        return dataclasses.replace(sample, is_training=False, has_lse=has_lse)

    sample, padding = AttentionSample, (2, 1, 1, 256)
    yield inference(sample(sizes(197, 197)))
    yield inference(sample(sizes(key_heads=2), F16, causal=True, window=_WINDOW, bias=padding))
    yield inference(sample(sizes(1, depth=128, key_heads=1), bias=padding))
    yield inference(sample(sizes(depth=192), causal=True, bias=(1, 1, 256, 256)), has_lse=True)
    yield inference(
        sample(sizes(41, 41), causal=True, window=_WINDOW, cap=_CAP, bias=(2, 1, 1, 41))
    )
    yield sample(sizes(197, 197, depth=8))
    yield sample(sizes(depth=128, key_heads=2), F16, causal=True, window=_WINDOW)
    # 192 keys end in half a tile, so this call is given the sequences' lengths.
    yield sample(sizes(64, 192))
    yield sample(sizes(296, 192, depth=72), causal=True)
    yield sample(sizes(), causal=True, window=_WINDOW, bias=padding)
    yield sample(sizes(41, 191, key_heads=1), F16, bias=(2, 4, 41, 191))
    yield sample(sizes(), causal=True, bias=(1, 4, 256, 256), has_bias_gradient=True)
    yield sample(sizes(key_heads=2), F16, bias=(2, 1, 256, 256), has_bias_gradient=True)
    yield sample(sizes(depth=192, key_heads=2), causal=True, bias=padding)
    yield sample(sizes(168, 168), causal=True, window=_WINDOW, cap=_CAP, bias=(2, 1, 1, 168))
