"""Moments, how those of equal parts pool, and normalising with given statistics."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from . import norm
from .activation import ACTIVATIONS, pull_back
from .norm import NormOptions
from .rows import Rows, widen

STATISTICS = ("mean", "correction", "rstd", "var")


def moments(rows: Rows, options: NormOptions, x: Array) -> dict[str, Array]:
    return norm.standardize(rows, widen(x), options)[1]


def pool(
    parts: dict[str, Array], epsilon: float, total: Callable[[Array], Array], count: Array | int
) -> dict[str, Array]:
    """The statistics of `count` equal parts together. `total` sums over the parts."""
    mean, correction, rstd, var = (parts[name] for name in STATISTICS)
    shrink = 2.0**-600 if mean.dtype == jnp.float64 else 2.0**-80
    pivot = total(lax.stop_gradient(mean) / count)
    gap = (mean - pivot) + correction
    # The last term serves where the variance overflows.
    terms = gap, var + gap * gap, (shrink / rstd) ** 2 + (shrink * gap) ** 2
    offset, square, shrunk = total(jnp.stack(terms)) / count
    var = jnp.where(jnp.isinf(square), square, jnp.maximum(square - offset * offset, 0))
    overflows = jnp.isinf(var)
    rstd = lax.rsqrt(jnp.where(overflows, shrunk, var + epsilon))
    rstd = jnp.where(overflows, shrink * rstd, rstd)
    mean = pivot + offset
    return {"mean": mean, "correction": (pivot - mean) + offset, "rstd": rstd, "var": var}


def _normalised(x: Array, mean: Array, correction: Array | None, rstd: Array | None) -> Array:
    centred = widen(x) - mean if correction is None else widen(x) - mean - correction
    return centred if rstd is None else centred * rstd


def standardize(
    rows: Rows,
    options: NormOptions,
    x: Array,
    mean: Array,
    rstd: Array,
    correction: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    shortcut: Array | None = None,
) -> dict[str, Array]:
    z = norm.affine(_normalised(x, mean, correction, rstd), options, scale, bias, shortcut)
    return {"y": ACTIVATIONS[options.activation](z)}


def standardize_backward(
    rows: Rows,
    options: NormOptions,
    x: Array,
    mean: Array,
    correction: Array | None = None,
    rstd: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    shortcut: Array | None = None,
    dy: Array | None = None,
    dshift: Array | None = None,
    dstretch: Array | None = None,
) -> dict[str, Array]:
    """The statistics count as constants. What they pass on to x is `dshift` and `dstretch`."""
    normalised = _normalised(x, mean, correction, rstd)
    dz = jnp.zeros_like(normalised) if dy is None else widen(dy)
    if options.activation:
        dz = pull_back(
            options.activation, norm.affine(normalised, options, scale, bias, shortcut), dz
        )
    dx = norm.affine(
        dz, options, scale, dshift, None if dstretch is None else normalised * dstretch
    )
    return {
        "dx": dx if rstd is None else dx * rstd,
        "dscale": dz * normalised,
        "dbias": dz,
        "dshortcut": dz,
    }
