"""Language models."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from .parts import attention, mlp, optax_loss, self_attention


class Gpt2(nn.Module):
    """Stock LayerNorm and Dropout, and Optax's loss."""

    layers: int
    width: int
    heads: int
    vocabulary: int
    dtype: Any

    @nn.compact
    def __call__(self, tokens: Array, labels: Array) -> Array:
        def add_norm(branch: Array, x: Array) -> tuple[Array, Array]:
            x = x + nn.Dropout(0.1, deterministic=False)(branch)
            return nn.LayerNorm(dtype=self.dtype)(x), x

        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)
        x, length = embed(tokens), tokens.shape[1]
        positions = nn.Embed(length, self.width, dtype=self.dtype)(jnp.arange(length))
        h, x = add_norm(x, jnp.zeros_like(x) + positions)
        for _ in range(self.layers):
            h, x = add_norm(self_attention(h, self.heads, True), x)
            h, x = add_norm(mlp(h), x)
        return optax_loss(embed.attend(h), labels)


def _rope(x: Array) -> Array:
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1])[:, None, None] / 1e6 ** (jnp.arange(half) / half)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class _RmsNorm(nn.Module):
    """Hand-written. Gemma multiplies by 1 + weight, in float32."""

    is_gemma: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        init = nn.initializers.normal(0.1) if self.is_gemma else nn.initializers.ones
        weight, wide = self.param("weight", init, x.shape[-1:]), x.astype(jnp.float32)
        y = wide * jax.lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + 1e-6)
        if self.is_gemma:
            return (y * (1 + weight)).astype(x.dtype)
        return y.astype(x.dtype) * weight.astype(x.dtype)


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int


class _DecoderLayer(nn.Module):
    heads: Heads
    hidden: int
    is_gemma: bool

    @nn.compact
    def __call__(self, x: Array, _: None) -> tuple[Array, None]:
        def norm(x: Array) -> Array:
            return _RmsNorm(self.is_gemma)(x)

        dense, (queries, keys, width) = partial(nn.Dense, use_bias=False, dtype=x.dtype), self.heads
        h = norm(x)
        q, k, v = (dense(n * width)(h).reshape(*x.shape[:2], n, -1) for n in (queries, keys, keys))
        h = attention(_rope(norm(q)), _rope(norm(k)), v, True)
        h = dense(x.shape[-1])(h.reshape(*x.shape[:2], -1))
        x = x + (norm(h) if self.is_gemma else h)
        h = norm(x)
        gate, up = dense(self.hidden)(h), dense(self.hidden)(h)
        h = dense(x.shape[-1])((nn.gelu(gate) if self.is_gemma else nn.silu(gate)) * up)
        return x + (norm(h) if self.is_gemma else h), None


class Decoder(nn.Module):
    """Qwen 3 (layers unrolled) or Gemma 3 (scanned and rematerialised), with the one-hot loss."""

    layers: int
    width: int
    hidden: int
    vocabulary: int
    heads: Heads
    is_gemma: bool
    dtype: Any

    @nn.compact
    def __call__(self, tokens: Array, labels: Array) -> Array:
        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)
        x = embed(tokens)
        if self.is_gemma:
            policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
            stack = nn.scan(
                nn.remat(_DecoderLayer, policy=policy, prevent_cse=False),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=self.layers,
            )
            x, _ = stack(self.heads, self.hidden, True)(x, None)
        else:
            for _ in range(self.layers):
                x, _ = _DecoderLayer(self.heads, self.hidden, False)(x, None)
        logits = embed.attend(_RmsNorm(self.is_gemma)(x)).astype(jnp.float32)
        hot = jax.nn.one_hot(labels, self.vocabulary)
        return -(hot * jax.nn.log_softmax(logits)).sum(-1).mean()
