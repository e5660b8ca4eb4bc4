"""Philox4x32-10 and the dropout mask, which docs/dropout.md defines. The bits may never change."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .rows import Rows

_DRAW_SIZE = 8  # Elements that one call of Philox serves.


class Wide(NamedTuple):
    """Unsigned 64-bit integers as two words, since JAX may have no 64-bit types."""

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
        return Wide(word * self.low, word * self.high + _high_product(word, self.low))


def _high_product(a: Array, b: Any) -> Array:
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


def philox(counter: Sequence[Array], key: Sequence[Array]) -> list[Array]:
    (c0, c1, c2, c3), (k0, k1) = counter, key
    first, second = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
    for _ in range(10):
        high0, high2 = _high_product(c0, first), _high_product(c2, second)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, c2 * second, high0 ^ c3 ^ k1, c0 * first
        k0, k1 = k0 + np.uint32(0x9E3779B9), k1 + np.uint32(0xBB67AE85)
    return [c0, c1, c2, c3]


def random_bits(rows: Rows, like: Array, key: Array, numbered: tuple[int, ...]) -> Array:
    """16 bits for each element of `like`, with size 1 on the axes that are not `numbered`.

    `key` has the rank of `like`, and one more axis for its words.
    """
    width = rows.shape[-1]
    # If a draw never straddles two rows, it is made once and not for each of its elements.
    whole_draws = -1 in numbered and rows.shards(-1) == 1 and width % _DRAW_SIZE == 0
    index = Wide(*[jnp.zeros((1,) * like.ndim, jnp.uint32)] * 2)
    for axis, stride in zip(numbered, strides_of([rows.shape[a] for a in numbered]), strict=True):
        positions = rows.positions(like, axis)
        if whole_draws and axis == -1:
            positions = lax.slice_in_dim(positions, 0, width, _DRAW_SIZE, axis=-1)
        index = index.plus(stride.times(positions))

    words = [key[..., i] if i < key.shape[-1] else jnp.uint32(0) for i in range(4)]
    counter = [index.low >> 3 | index.high << 29, index.high >> 3, *words[2:]]
    draw = philox(counter, words[:2])
    if whole_draws:
        halves = jnp.stack([word >> shift for word in draw for shift in (0, 16)], -1)
        return halves.reshape(*halves.shape[:-2], width) & 0xFFFF
    place = index.low % _DRAW_SIZE
    low, high = jnp.where(place < 2, draw[0], draw[1]), jnp.where(place < 6, draw[2], draw[3])
    word = jnp.where(place < 4, low, high)
    return word >> place % 2 * 16 & 0xFFFF
