"""The arguments that say what is dropped, which dropout and the fused residual norms share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import _arguments as check
from .reference.dropout import DropoutOptions
from .reference.rows import arithmetic_type


class Masking(NamedTuple):
    """The part that is static under `jit`."""

    fixed_rate: float
    upscale: bool
    broadcast_dims: tuple[int, ...]

    def options(self, shape: tuple[int, ...], activation: str | None = None) -> DropoutOptions:
        shared = check.negative_axes("broadcast_dims", self.broadcast_dims, shape)
        numbered = tuple(axis for axis in range(-len(shape), 0) if axis not in shared)
        return DropoutOptions(self.fixed_rate, self.upscale, numbered, activation)


class Randomness(NamedTuple):
    """The part that is traced. Without a key, nothing is dropped."""

    key: Any = None
    rate: Any = None

    def operands(self, x: Array) -> dict[str, Array]:
        operands = {}
        if self.key is not None:
            operands["key"] = lax.expand_dims(_words_of(self.key), range(x.ndim))
        if self.rate is not None:
            rate = lax.stop_gradient(check.real_array("rate", self.rate)).astype(
                arithmetic_type(x.dtype)
            )
            operands["rate"] = lax.expand_dims(
                jnp.where(rate > 0, jnp.minimum(rate, 1), 0), range(x.ndim)
            )
        return operands


def _words_of(key: Any) -> Array:
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if typed else key
    if words.dtype != jnp.uint32:
        raise TypeError(f"key must be a JAX key, typed or raw, not an array of {key.dtype}")
    if words.ndim != 1 or not 1 <= words.size <= 4:
        raise ValueError(
            f"key must be one key of up to 4 words, not of shape {key.shape}: use vmap for many"
        )
    return jnp.pad(words, (0, 1)) if words.size % 2 else words


def split_masking(
    rate: ArrayLike, key: Any, broadcast_dims: check.Axis, deterministic: bool, upscale: bool
) -> tuple[Masking, Randomness]:
    deterministic, upscale = (
        check.flag("deterministic", deterministic),
        check.flag("upscale", upscale),
    )
    dims = check.integers("broadcast_dims", broadcast_dims)
    traced = isinstance(rate, jax.core.Tracer)
    if traced and np.shape(rate):
        raise ValueError(f"rate must be a scalar, not of shape {np.shape(rate)}")
    fixed = 0.0 if traced else check.number("rate", rate, 0, 1)
    if (not traced and fixed == 0) or (deterministic and upscale):
        return Masking(0.0, True, dims), Randomness()
    if not deterministic and key is None:
        raise ValueError(
            f"key is missing: {'a traced rate' if traced else f'rate={fixed}'} needs a JAX key "
            "to draw a mask"
        )
    if not deterministic and not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), not {key!r}")
    return Masking(fixed, upscale, dims), Randomness(
        None if deterministic else key, rate if traced else None
    )
