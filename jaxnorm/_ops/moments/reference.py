"""Moments in plain JAX, and how to pool those of equal parts."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ...primitives.axes import Rows, widen
from ..magnitudes import grown, grown_twice, huge_and_shrink, shrunk
from ..norm import reference as norm
from ..norm.reference import NormOptions

STATISTICS = ("mean", "correction", "rstd", "var")


def moments(rows: Rows, options: NormOptions, x: Array) -> dict[str, Array]:
    return norm.standardize(rows, widen(x), options)[1]


def pool(
    parts: dict[str, Array], epsilon: float, total: Callable[[Array], Array], count: Array | int
) -> dict[str, Array]:
    """The statistics of `count` equal parts together. `total` sums over the parts."""
    mean, correction, rstd, var = (parts[name] for name in STATISTICS)
    _, shrink = huge_and_shrink(mean)
    # In quarters, so that no sum or difference of means can overflow.
    pivot = total(lax.stop_gradient(mean) / (4 * count))
    gap = (mean / 4 - pivot) + correction / 4
    # `small` is the variance times shrink², which stands in where the variance overflows.
    overflowed = jnp.isinf(var)
    small = (
        jnp.where(overflowed, 1 / grown(rstd), 0) ** 2
        + jnp.where(overflowed, 0, var * shrink) * shrink
    )
    terms = gap, var + (4 * gap) ** 2, small + (4 * shrink * gap) ** 2
    offset, square, small_square = total(jnp.stack(terms) / count)
    is_huge = jnp.isinf(square)
    unit = jnp.where(is_huge, shrink, jnp.ones_like(square))
    excess = (offset * (4 * unit)) ** 2
    var = jnp.where(is_huge, small_square, square) - excess
    # If all values are equal, what is left here is rounding error, and the result must be 0.
    is_constant = var < excess * 2.0**-16
    quarter = pivot + offset
    var = jnp.where(is_constant, 0, var)
    is_huge &= ~is_constant
    rstd = lax.rsqrt(jnp.where(is_huge, var, var + epsilon))
    return {
        "mean": 4 * jnp.where(jnp.isinf(pivot), pivot, quarter),
        "correction": 4 * jnp.where(is_constant, 0, (pivot - quarter) + offset),
        "rstd": jnp.where(is_huge, shrunk(rstd), rstd),
        "var": jnp.where(is_huge, grown_twice(var, unit), var),
    }


def deviation(var: Array, rstd: Array) -> Array:
    """The square root of `var`, also where that overflowed."""
    _, shrink = huge_and_shrink(var)
    huge = jnp.minimum(1 / shrink / grown(rstd), jnp.finfo(var.dtype).max)
    return jnp.where(jnp.isinf(var), huge, jnp.sqrt(var))
