"""RMS norm and a rotation, in plain JAX. common/rms_fusions.h explains the tables."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...primitives.axes import Rows, widen
from ..norm import reference as norm


class Pairing(NamedTuple):
    pairs: int
    interleaved: bool

    def joined(self, firsts: Array, seconds: Array) -> Array:
        """From the pairs' first and second members to their columns."""
        both = jnp.stack([firsts, seconds], -1 if self.interleaved else -2)
        return both.reshape(*firsts.shape[:-1], 2 * self.pairs)

    def partners(self, z: Array) -> Array:
        """Each pair swapped, and zeros beyond the pairs."""
        end = 2 * self.pairs
        if self.interleaved:
            firsts, seconds = z[..., 0:end:2], z[..., 1:end:2]
        else:
            firsts, seconds = z[..., : self.pairs], z[..., self.pairs : end]
        return padded(self.joined(seconds, firsts), z.shape[-1], 0)

    def rotated(self, z: Array, cos: Array, sin: Array) -> Array:
        return z * widen(cos) + self.partners(z) * widen(sin)


def padded(array: Array, width: int, filler: float) -> Array:
    edges = [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])]
    return jnp.pad(array, edges, constant_values=filler)


class RopeOptions(NamedTuple):
    norm: norm.NormOptions
    pairing: Pairing


def forward(
    rows: Rows, options: RopeOptions, x: Array, cos: Array, sin: Array, scale: Array | None = None
) -> dict[str, Array]:
    results = norm.forward(rows, options.norm, x, scale)
    return results | {"y": options.pairing.rotated(results["y"], cos, sin)}


def backward(
    rows: Rows,
    options: RopeOptions,
    x: Array,
    cos: Array,
    sin: Array,
    rstd: Array,
    dy: Array,
    scale: Array | None = None,
) -> dict[str, Array]:
    dy, partners = widen(dy), options.pairing.partners
    z = norm.rms_result(options.norm, x, rstd, scale)
    dz = dy * widen(cos) + partners(dy * widen(sin))
    found = norm.backward(rows, options.norm, x, rstd, scale=scale, dy=dz)
    return found | {"dcos": dy * z, "dsin": dy * partners(z)}
