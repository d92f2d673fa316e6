"""GPT-2 small, BERT-base and ViT-B/16, by default in bf16 and without dropout."""

from collections.abc import Callable
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Block(nn.Module):
    heads: int
    norm_first: bool
    attention_fn: Callable[..., jax.Array]
    dtype: DTypeLike
    attention_dropout: float
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        def attention(x: jax.Array) -> jax.Array:
            layer = nn.MultiHeadDotProductAttention(
                self.heads,
                self.dtype,
                dropout_rate=self.attention_dropout,
                deterministic=False,
                attention_fn=self.attention_fn,
            )
            return layer(x, mask=mask)

        def mlp(x: jax.Array) -> jax.Array:
            hidden = nn.gelu(nn.Dense(4 * x.shape[-1], dtype=self.dtype)(x))
            return nn.Dense(x.shape[-1], dtype=self.dtype)(hidden)

        for sublayer in (attention, mlp):
            norm = nn.LayerNorm(dtype=self.dtype)
            drop = nn.Dropout(self.dropout, deterministic=False)
            x = x + drop(sublayer(norm(x))) if self.norm_first else norm(x + drop(sublayer(x)))
        return x


class Transformer(nn.Module):
    """What the three share. `tiny()` gives a small one of the same build."""

    layers: int = 12
    width: int = 768
    heads: int = 12
    attention_fn: Callable[..., jax.Array] = nn.dot_product_attention
    dtype: DTypeLike = jnp.bfloat16
    attention_dropout: float = 0.0
    dropout: float = 0.0
    """On the embeddings, and on what each sublayer adds to them."""

    @classmethod
    def tiny(cls, **fields: object) -> Self:
        return cls(layers=2, width=64, heads=2, **fields)

    def encode(
        self, x: jax.Array, mask: jax.Array | None = None, norm_first: bool = True
    ) -> jax.Array:
        positions = self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        x = x + positions.astype(self.dtype)
        if not norm_first:
            x = nn.LayerNorm(dtype=self.dtype)(x)
        x = nn.Dropout(self.dropout, deterministic=False)(x)
        rates = self.attention_dropout, self.dropout
        for _ in range(self.layers):
            x = Block(self.heads, norm_first, self.attention_fn, self.dtype, *rates)(x, mask)
        return nn.LayerNorm(dtype=self.dtype)(x) if norm_first else x


class GPT2(Transformer):
    """From tokens, and perhaps which of them are no padding, to the logits of the next ones."""

    vocabulary: int = 50257

    @nn.compact
    def __call__(self, tokens: jax.Array, is_real: jax.Array | None = None) -> jax.Array:
        embedding = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)
        x, mask = embedding(tokens), nn.make_causal_mask(tokens)
        if is_real is not None:
            mask = nn.combine_masks(mask, is_real[:, None, None, :])
        return embedding.attend(self.encode(x, mask))


class BERT(Transformer):
    """From tokens, and perhaps which of them are no padding, to logits for each sequence."""

    vocabulary: int = 30522
    classes: int = 8

    @nn.compact
    def __call__(self, tokens: jax.Array, is_real: jax.Array | None = None) -> jax.Array:
        mask = None if is_real is None else nn.make_attention_mask(is_real, is_real)
        x = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)(tokens)
        x = self.encode(x, mask, norm_first=False)
        pooled = jnp.tanh(nn.Dense(self.width, dtype=self.dtype)(x[:, 0]))
        return nn.Dense(self.classes, dtype=self.dtype)(pooled)


class ViT(Transformer):
    """From NHWC images to logits."""

    classes: int = 1000

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(self.width, (16, 16), 16, "VALID", dtype=self.dtype)(images)
        x = x.reshape(len(x), -1, self.width)
        token = self.param("token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([token.astype(x.dtype).repeat(len(x), 0), x], 1)
        return nn.Dense(self.classes, dtype=self.dtype)(self.encode(x)[:, 0])
