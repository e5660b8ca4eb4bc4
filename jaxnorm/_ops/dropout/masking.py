"""The arguments that say what is dropped, which dropout and the fused residual norms share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ...primitives.axes import arithmetic_type
from .. import arguments as check
from .reference import DropoutOptions


class Masking(NamedTuple):
    """The dropout arguments that are static under `jit`."""

    fixed_rate: float
    upscale: bool
    broadcast_dims: tuple[int, ...]

    def options(self, shape: tuple[int, ...], activation: str | None = None) -> DropoutOptions:
        shared = check.negative_axes("broadcast_dims", self.broadcast_dims, shape)
        numbered = tuple(axis for axis in range(-len(shape), 0) if axis not in shared)
        return DropoutOptions(self.fixed_rate, self.upscale, numbered, activation)


class Randomness(NamedTuple):
    """The dropout arguments that are traced. Without a key, nothing is dropped."""

    key: Any = None
    rate: Any = None

    def operands(self, x: Array, masking: Masking) -> dict[str, Array]:
        operands = {}
        if self.key is not None:
            operands["key"] = lax.expand_dims(_words_of(self.key), range(x.ndim))
        if self.rate is not None:
            rate = check.real_array("rate", self.rate).astype(arithmetic_type(x.dtype))
            if self.key is not None and not masking.upscale:  # It decides only the mask.
                rate = lax.stop_gradient(rate)
            # Not `clip`, which keeps NaN and halves the derivative at both ends.
            rate = jnp.where(rate >= 0, jnp.where(rate <= 1, rate, 1), 0)
            operands["rate"] = lax.expand_dims(rate, range(x.ndim))
        return operands


class Inputs(NamedTuple):
    """The arrays of `residual + gate * dropout(x + x_bias)`."""

    x: Any
    residual: Any = None
    x_bias: Any = None
    gate: Any = None
    randomness: Randomness = Randomness()


def _words_of(key: Any) -> Array:
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if typed else key
    if words.dtype != jnp.uint32:
        raise TypeError(f"key must be a JAX key, typed or raw, not an array of {key.dtype}")
    if words.ndim != 1 or not 1 <= words.size <= 4:
        raise ValueError(
            f"key must be one key of up to 4 words, not of shape {key.shape}: use vmap for many"
        )
    if typed and jax.debug_key_reuse.value:  # An empty draw marks the key as spent.
        words = jnp.concatenate([words, jax.random.bits(key, (0,), jnp.uint32)])
    return jnp.pad(words, (0, 1)) if words.size % 2 else words


def split_masking(
    rate: ArrayLike, key: Any, *, broadcast_dims: check.Axis, deterministic: bool, upscale: bool
) -> tuple[Masking, Randomness]:
    deterministic = check.flag("deterministic", deterministic)
    upscale = check.flag("upscale", upscale)
    dims = check.integers("broadcast_dims", broadcast_dims)
    (known, operand), key = check.scalar("rate", rate, 0, 1), check.unwrap(key)
    if known == 0 or (deterministic and upscale):
        return Masking(0.0, True, dims), Randomness()
    if not deterministic and key is None:
        raise ValueError(
            f"key is missing: {'a traced rate' if known is None else f'rate={known}'} needs "
            "a JAX key to draw a mask"
        )
    if not deterministic and not isinstance(key, (jax.Array, np.ndarray)):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), not {key!r}")
    fixed = known if known is not None and operand is None else 0.0
    return Masking(fixed, upscale, dims), Randomness(None if deterministic else key, operand)
