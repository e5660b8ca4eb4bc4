"""Philox4x32-10 and the dropout mask, which docs/dropout.md defines. The bits may never change."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...primitives.axes import Rows
from ...primitives.uint64 import Wide, high_product, strides_of

_DRAW_SIZE = 8  # Elements that one call of Philox serves.


def philox(counter: Sequence[Array], key: Sequence[Array]) -> list[Array]:
    (c0, c1, c2, c3), (k0, k1) = counter, key
    first, second = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
    for _ in range(10):
        high0, high2 = high_product(c0, first), high_product(c2, second)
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
