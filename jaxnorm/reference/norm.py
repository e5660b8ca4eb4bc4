"""Layer norm and RMS norm. Group norm is a layer norm with a shortcut."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .activation import ACTIVATIONS, pull_back
from .quantize import QuantizeOptions, quantize
from .rows import Rows, widen


class NormOptions(NamedTuple):
    centered: bool  # False for RMS norm.
    epsilon: float
    scale_offset: float
    activation: str | None
    quantize: QuantizeOptions | None = None


def _shrink_for(spread: Array) -> Array:
    """An exact factor that keeps the squares of values this far apart from overflowing."""
    limit, shrink = (2.0**400, 2.0**-500) if spread.dtype == jnp.float64 else (2.0**40, 2.0**-75)
    return jnp.where(spread > limit, shrink, jnp.ones_like(spread))


def standardize(rows: Rows, x: Array, options: NormOptions) -> tuple[Array, dict[str, Array]]:
    constant, stats = lax.stop_gradient(x), {}
    if options.centered:
        low, high = -rows.max(-constant), rows.max(constant)
        # Any value near the mean will do, but that of a constant row must be exact.
        pivot = jnp.clip(rows.mean(constant * 2.0**-32) * 2.0**32, low, high)
        shrink = _shrink_for(high - low)
        shrunk = x * shrink - pivot * shrink
        offset = rows.mean(shrunk)
        shrunk -= offset
        mean = pivot + offset / shrink
        stats = {"mean": mean, "correction": (pivot - mean) + offset / shrink}
    else:
        shrink = _shrink_for(rows.max(jnp.abs(constant)))
        shrunk = x * shrink
    var = rows.mean(shrunk * shrunk)
    rstd = lax.rsqrt(var + options.epsilon * shrink * shrink)
    # XLA would turn two divisions into one by shrink², which underflows.
    var = jnp.where(shrink == 1, var, var * (1 / shrink) / shrink)
    return shrunk * rstd, {**stats, "var": var, "rstd": rstd * shrink}


def _scaled(array: Array, options: NormOptions, scale: Array | None) -> Array:
    return array if scale is None else array * (options.scale_offset + widen(scale))


def affine(
    array: Array, options: NormOptions, scale: Array | None, *addends: Array | None
) -> Array:
    return sum((widen(a) for a in addends if a is not None), _scaled(array, options, scale))


def forward(
    rows: Rows,
    options: NormOptions,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    given_scale: Array | None = None,
    shortcut: Array | None = None,
) -> dict[str, Array]:
    normalised, stats = standardize(rows, widen(x), options)
    y = ACTIVATIONS[options.activation](affine(normalised, options, scale, bias, shortcut))
    return stats | (
        quantize(rows, options.quantize, y, given_scale) if options.quantize else {"y": y}
    )


def backward(
    rows: Rows,
    options: NormOptions,
    x: Array,
    rstd: Array,
    mean: Array | None = None,
    correction: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    shortcut: Array | None = None,
    dy: Array | None = None,
    dmean: Array | None = None,
    dvar: Array | None = None,
) -> dict[str, Array]:
    centred = widen(x) if mean is None or correction is None else widen(x) - mean - correction
    normalised = centred * rstd
    dz = jnp.zeros_like(normalised) if dy is None else widen(dy)
    if options.activation:
        dz = pull_back(options.activation, affine(normalised, options, scale, bias, shortcut), dz)
    g = _scaled(dz, options, scale)
    dx = g - normalised * rows.mean(g * normalised)
    dx = rstd * (dx - rows.mean(g) if options.centered else dx)
    if dmean is not None:
        dx += dmean / rows.size(dx.dtype)
    if dvar is not None:
        dx += centred * (2 * dvar / rows.size(dx.dtype))
    return {"dx": dx, "dscale": dz * normalised, "dbias": dz, "dshortcut": dz}
