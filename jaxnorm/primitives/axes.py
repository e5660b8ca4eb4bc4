"""Reductions over a call's normalised axes, and the type in which they are computed."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim


def arithmetic_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widen(array: Array) -> Array:
    return array.astype(arithmetic_type(array.dtype))


class Rows:
    """The rows of whole arrays. Reductions keep their axes, with size 1.

    On one device's shard, a subclass adds the collectives. Rows that `stay_on_chip` have at most
    2¹⁵ values, and XLA reduces them twice in one kernel.
    """

    def __init__(
        self, shape: tuple[int, ...], axes: tuple[int, ...], stay_on_chip: bool = False
    ) -> None:
        self.shape, self.axes, self.stay_on_chip = shape, axes, stay_on_chip

    def size(self, dtype: np.dtype) -> Array:
        """How many values a row has."""
        # A fixed size goes as a float, because int32 may not hold it.
        shape = (self.shape[axis] for axis in self.axes)
        sizes = (size if is_symbolic_dim(size) else float(size) for size in shape)
        return math.prod((jnp.asarray(s).astype(dtype) for s in sizes), start=jnp.ones((), dtype))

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
        """Sums one axis at a time, the longest first, for accuracy.

        Given several axes at once, XLA's CPU code adds up to 32 values of each in one serial chain.
        The `where` changes no number: it stops XLA from merging the steps again.
        """
        axes = [axis for axis in self.axes if array.shape[axis] != 1]
        symbolic = any(is_symbolic_dim(array.shape[axis]) for axis in axes)
        if len(axes) < 2 or symbolic or array.dtype != jnp.float32:
            return array.sum(self.axes, keepdims=True)
        for axis in sorted(axes, key=array.shape.__getitem__, reverse=True):
            array = array.sum(axis, keepdims=True)
            array = jnp.where(jnp.isnan(array), -array, array)
        return array

    def max(self, array: Array) -> Array:
        return array.max(self.axes, keepdims=True, initial=-jnp.inf)

    def mean(self, array: Array) -> Array:
        return self.sum(array) / self.size(array.dtype)
