"""Normalising with given statistics, in plain JAX. With x's own, it is norm/reference.py."""

import jax.numpy as jnp
from jax import Array

from ...primitives.axes import Rows, widen
from ..activation import ACTIVATIONS, pull_back
from ..norm import reference as norm
from ..norm.reference import Centered, NormOptions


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
    # With so few numbers for each channel, XLA also joins this into its neighbours' reductions.
    centered = Centered.of(x, rstd, mean, None)
    slope = norm.affine(centered.rstd, options, scale)
    shift = bias
    if correction is not None:
        shift = norm.affine(-correction * centered.unit * slope, options, None, bias)
    z = norm.affine(centered.values * slope, options, None, shift, shortcut)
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
    """Treats the statistics as constants.

    `dshift` and `dstretch` are the cotangents of two sums over x, through which the caller adds the
    statistics' own contribution: dx gains `rstd * (dshift + normalized * dstretch)`.
    """
    centered = Centered.of(x, jnp.ones_like(mean) if rstd is None else rstd, mean, correction)
    normalized = centered.normalized()
    dz = jnp.zeros_like(normalized) if dy is None else widen(dy)
    if options.activation:
        dz = pull_back(
            options.activation, norm.affine(normalized, options, scale, bias, shortcut), dz
        )
    stretch = None if dstretch is None else centered.values * (centered.rstd * dstretch)
    dx = norm.affine(dz, options, scale, dshift, stretch)
    return {
        "dx": dx if rstd is None else centered.times_rstd(dx),
        "dscale": dz * normalized,
        "dbias": dz,
        "dshortcut": dz,
    }
