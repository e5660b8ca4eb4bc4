"""Transformers for images and proteins."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from .parts import mean_square, mlp, optax_loss, self_attention


class DiT(nn.Module):
    """Adaptive layer norm with gated residuals, around a stock LayerNorm without parameters."""

    layers: int
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, condition: Array) -> Array:
        def norm(x: Array, scale: Array, shift: Array) -> Array:
            y = nn.LayerNorm(use_scale=False, use_bias=False, dtype=self.dtype)(x)
            return y * (1 + scale) + shift

        dense, width = partial(nn.Dense, dtype=self.dtype), x.shape[-1]
        x = x + dense(width)(x)
        for _ in range(self.layers):
            modulation = dense(6 * width)(nn.silu(condition))[:, None]
            shift1, scale1, gate1, shift2, scale2, gate2 = jnp.split(modulation, 6, -1)
            x = x + gate1 * self_attention(norm(x, scale1, shift1), self.heads, False)
            x = x + gate2 * mlp(norm(x, scale2, shift2))
        return mean_square(x)


class ViT(nn.Module):
    """Stock LayerNorm, and Flax's own attention, which writes its weights to memory."""

    layers: int
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, labels: Array) -> Array:
        dense, norm = partial(nn.Dense, dtype=self.dtype), partial(nn.LayerNorm, dtype=self.dtype)
        x = x + dense(x.shape[-1])(x)
        for _ in range(self.layers):
            x = x + nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype)(norm()(x))
            x = x + mlp(norm()(x))
        return optax_loss(dense(1000)(norm()(x)[:, 0]), labels)


class _TwoPassNorm(nn.Module):
    axis: int = -1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        axis, wide = self.axis, x.astype(jnp.float32)
        shape = [-1 if a == axis % x.ndim else 1 for a in range(x.ndim)]
        scale = self.param("scale", nn.initializers.ones, (x.shape[axis],)).reshape(shape)
        bias = self.param("bias", nn.initializers.zeros, (x.shape[axis],)).reshape(shape)
        factor = scale * jax.lax.rsqrt(jnp.var(wide, axis, keepdims=True) + 1e-5)
        return (factor * (wide - jnp.mean(wide, axis, keepdims=True)) + bias).astype(x.dtype)


class Pairformer(nn.Module):
    """AlphaFold's triangle multiplication and transition, with hand-written layer norms."""

    layers: int
    dtype: Any

    @nn.compact
    def __call__(self, pair: Array) -> Array:
        dense, width = partial(nn.Dense, use_bias=False, dtype=self.dtype), pair.shape[-1]
        for layer in range(self.layers):
            h = _TwoPassNorm()(pair)
            sides = dense(2 * width)(h) * nn.sigmoid(dense(2 * width)(h))
            a, b = jnp.split(jnp.transpose(sides, (2, 0, 1)), 2)
            mixed = jnp.einsum(("cik,cjk->cij", "ckj,cki->cij")[layer % 2], a, b)
            mixed = jnp.transpose(_TwoPassNorm(0)(mixed), (1, 2, 0))
            pair += dense(width)(mixed) * nn.sigmoid(dense(width)(h))
            gate, up = jnp.split(dense(8 * width)(_TwoPassNorm()(pair)), 2, -1)
            pair += dense(width)(nn.swish(gate) * up)
        return mean_square(pair)
