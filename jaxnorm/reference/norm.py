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


def _ranges(x: Array) -> tuple[float, float]:
    """Beyond the first number, the second is an exact factor that keeps squares finite."""
    return (2.0**400, 2.0**-500) if x.dtype == jnp.float64 else (2.0**40, 2.0**-75)


def _centre(rows: Rows, x: Array, epsilon: float) -> tuple[Array, dict[str, Array]]:
    constant, (limit, small) = lax.stop_gradient(x), _ranges(x)
    low, high = -rows.max(-constant), rows.max(constant)
    # Any value near the mean will do, but that of a constant row must be exact.
    pivot = jnp.clip(rows.mean(constant * 2.0**-32) * 2.0**32, low, high)
    shrink = jnp.where(high - low > limit, small, jnp.ones_like(high))
    shrunk = x * shrink - pivot * shrink
    offset = rows.mean(shrunk)
    shrunk -= offset
    mean, var = pivot + offset / shrink, rows.mean(shrunk * shrunk)
    rstd = lax.rsqrt(var + epsilon * shrink * shrink)
    return shrunk * rstd, {
        "mean": mean,
        "correction": (pivot - mean) + offset / shrink,
        "var": jnp.where(shrink == 1, var, _grown(var, shrink)),
        "rstd": rstd * shrink,
    }


def _rescale(rows: Rows, x: Array, epsilon: float) -> tuple[Array, dict[str, Array]]:
    if rows.stay_on_chip:  # XLA's GPU code fuses reductions in a chain, but not side by side.
        shrink = jnp.minimum(1, 2.0**56 / rows.max(jnp.abs(x)))
        shrunk = x * shrink
        var = rows.mean(shrunk * shrunk)
        rstd = lax.rsqrt(var + epsilon)  # A row that shrank is still too large to feel epsilon.
        return shrunk * rstd, {"var": _grown(var, shrink), "rstd": rstd * shrink}
    # With and without shrinking, side by side, so that both sums share one pass.
    limit, small = _ranges(x)
    shrunk = x * small
    var, shrunk_var = rows.mean(x * x), rows.mean(shrunk * shrunk)
    is_large = var > limit * limit
    rstd = lax.rsqrt(var + epsilon)
    shrunk_rstd = lax.rsqrt(jnp.where(is_large, shrunk_var, 1) + epsilon * small * small)
    return jnp.where(is_large, shrunk * shrunk_rstd, x * rstd), {
        "var": jnp.where(
            is_large, _grown(shrunk_var, jnp.where(is_large, small, jnp.ones_like(var))), var
        ),
        "rstd": jnp.where(is_large, shrunk_rstd * small, rstd),
    }


def _grown(var: Array, shrink: Array) -> Array:
    """XLA would turn two divisions into one by shrink², which underflows."""
    return var * (1 / shrink) / shrink


def standardize(rows: Rows, x: Array, options: NormOptions) -> tuple[Array, dict[str, Array]]:
    return (_centre if options.centered else _rescale)(rows, x, options.epsilon)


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
