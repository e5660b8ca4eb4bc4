"""How a definition reduces over the normalised axes."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def arithmetic_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widen(array: Array) -> Array:
    return array.astype(arithmetic_type(array.dtype))


class Rows:
    """The rows of whole arrays. Reductions keep their axes, with size 1.

    On one device's shard, a subclass adds the collectives.
    """

    def __init__(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> None:
        self.shape, self.axes = shape, axes

    def size(self, dtype: np.dtype) -> Array:
        """How many values a row has."""
        sizes = (jnp.asarray(self.shape[axis]).astype(dtype) for axis in self.axes)
        return math.prod(sizes, start=jnp.ones((), dtype))

    def shards(self, axis: int) -> int:
        return 1

    def start(self, axis: int) -> Array | int:
        """Where this device's part of an axis begins."""
        return 0

    def positions(self, like: Array, axis: int) -> Array:
        """The indices along one axis of the whole array, with size 1 on the others."""
        shape = [size if i - like.ndim == axis else 1 for i, size in enumerate(like.shape)]
        return lax.broadcasted_iota(jnp.uint32, shape, axis % like.ndim) + jnp.asarray(
            self.start(axis)
        ).astype(jnp.uint32)

    def sum(self, array: Array) -> Array:
        return array.sum(self.axes, keepdims=True)

    def max(self, array: Array) -> Array:
        return array.max(self.axes, keepdims=True, initial=-jnp.inf)

    def mean(self, array: Array) -> Array:
        return self.sum(array) / self.size(array.dtype)
