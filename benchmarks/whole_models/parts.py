"""What several of the models share."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array


def attention(q: Array, k: Array, v: Array, is_causal: bool) -> Array:
    has_flash = jax.default_backend() == "gpu" and q.dtype.itemsize == 2
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=is_causal, implementation="cudnn" if has_flash else None
    )


def self_attention(x: Array, heads: int, is_causal: bool) -> Array:
    joint = nn.Dense(3 * x.shape[-1], dtype=x.dtype)(x)
    q, k, v = (part.reshape(*x.shape[:2], heads, -1) for part in jnp.split(joint, 3, -1))
    return nn.Dense(x.shape[-1], dtype=x.dtype)(attention(q, k, v, is_causal).reshape(x.shape))


def mlp(x: Array) -> Array:
    hidden = nn.gelu(nn.Dense(4 * x.shape[-1], dtype=x.dtype)(x))
    return nn.Dense(x.shape[-1], dtype=x.dtype)(hidden)


def optax_loss(logits: Array, labels: Array) -> Array:
    wide = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(wide, labels).mean()


def mean_square(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32)).mean()
