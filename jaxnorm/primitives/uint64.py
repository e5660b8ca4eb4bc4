"""64-bit indices as pairs of 32-bit words, which work without `jax_enable_x64`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Wide(NamedTuple):
    """An unsigned 64-bit integer, or an array of them."""

    low: Any
    high: Any

    @classmethod
    def of(cls, number: int) -> "Wide":
        return cls(np.uint32(number & 0xFFFFFFFF), np.uint32(number >> 32))

    def plus(self, other: "Wide") -> "Wide":
        low = jnp.add(self.low, other.low)
        return Wide(low, jnp.add(self.high, other.high) + (low < other.low).astype(jnp.uint32))

    def times(self, word: Any) -> "Wide":
        word = jnp.asarray(word).astype(jnp.uint32)
        return Wide(word * self.low, word * self.high + high_product(word, self.low))


def high_product(a: Array, b: Any) -> Array:
    """By halves, because XLA cannot partition a program that has `lax.mulhi`."""
    (a1, a0), (b1, b0) = ((word >> np.uint32(16), word & np.uint32(0xFFFF)) for word in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def strides_of(sizes: Sequence[Any]) -> list[Wide]:
    """Those of a dense array. The sizes may be symbolic."""
    if not any(map(jax.export.is_symbolic_dim, sizes)):
        return [Wide.of(math.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
    strides = [Wide.of(1)]
    for size in reversed(sizes[1:]):
        strides.insert(0, strides[0].times(size))
    return strides
