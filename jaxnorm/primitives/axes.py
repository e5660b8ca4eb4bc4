"""Reductions over a call's normalised axes, and the type in which they are computed."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

NamedAxes = tuple[tuple[Hashable, int], ...]  # Each with its size.

# While it is set, the operations take their rows to continue along these axes of a `shard_map`.
rows_across = jax.make_user_context(())


def arithmetic_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widen(array: Array) -> Array:
    return array.astype(arithmetic_type(array.dtype))


class Rows:
    """The rows of whole arrays. Reductions keep their axes, with size 1.

    Rows are *split* if they continue on other devices, along the named axes `across`. Rows that
    `stay_on_chip` have at most 2¹⁵ values, and XLA reduces them twice in one kernel.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        axes: tuple[int, ...],
        across: NamedAxes = (),
        stay_on_chip: bool = False,
    ) -> None:
        self.shape, self.axes, self.across, self.stay_on_chip = shape, axes, across, stay_on_chip

    @property
    def are_split(self) -> bool:
        return bool(self.across)

    def shards_in_row(self) -> int:
        return math.prod(size for _, size in self.across)

    def _factors(self) -> list[Any]:
        return [*(self.shape[axis] for axis in self.axes), self.shards_in_row()]

    def width(self) -> Any:
        """How many values a row has, on all devices together."""
        return math.prod(self._factors())

    def size(self, dtype: np.dtype) -> Array:
        """The same as an array."""
        # A fixed size goes as a float, because int32 may not hold it.
        sizes = (size if is_symbolic_dim(size) else float(size) for size in self._factors())
        return math.prod((jnp.asarray(s).astype(dtype) for s in sizes), start=jnp.ones((), dtype))

    def sum_over_shards(self, array: Array) -> Array:
        return self._over_shards(lax.psum, array)

    def max_over_shards(self, array: Array) -> Array:
        return self._over_shards(lax.pmax, array)

    def _over_shards(self, collective: Callable[..., Array], array: Array) -> Array:
        if not self.across:
            return array
        names, varying = dict(self.across), jax.typeof(array).manual_axis_type.varying
        joined = collective(array, (*names,))
        return lax.pcast(joined, tuple(name for name in names if name in varying), to="varying")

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
        return self.sum_over_shards(self._own_sum(array))

    def _own_sum(self, array: Array) -> Array:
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
        return self.max_over_shards(array.max(self.axes, keepdims=True, initial=-jnp.inf))

    def mean(self, array: Array) -> Array:
        return self.sum(array) / self.size(array.dtype)
