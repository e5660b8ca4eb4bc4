"""Layer norm and RMS norm. Group norm is a layer norm with a shortcut."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...primitives.axes import Rows, widen
from ..activation import ACTIVATIONS, pull_back
from ..magnitudes import grown, grown_twice, huge_and_shrink, shrunk
from .quantization import QuantizeOptions, quantize

SAVED = ("mean", "correction", "rstd")  # The statistics that a backward pass needs.


class NormOptions(NamedTuple):
    centered: bool  # False for RMS norm.
    epsilon: float
    scale_offset: float
    activation: str | None
    quantize: QuantizeOptions | None = None
    joins_neighbors: bool = False  # Whether XLA should take all but the statistics, on a GPU.


def _center(rows: Rows, x: Array, epsilon: float) -> tuple[Array, dict[str, Array]]:
    constant, (huge, shrink) = lax.stop_gradient(x), huge_and_shrink(x)
    low, high = -rows.max(-constant), rows.max(constant)
    # Values are centred on a pivot first. It need only be near the mean, but the clip makes it
    # exact for a constant row, whose variance is then 0.
    pivot = jnp.clip(rows.mean(constant * 2.0**-32) * 2.0**32, low, high)
    is_huge = high - low > huge
    unit = jnp.where(is_huge, shrink, jnp.ones_like(high))
    centered = x * unit - pivot * unit
    offset = rows.mean(centered)
    centered -= offset
    var = rows.mean(centered * centered)
    mean = jnp.where(jnp.isinf(pivot), pivot, pivot + offset / unit)
    rstd = lax.rsqrt(var + epsilon * unit * unit)
    return centered * rstd, {
        "mean": mean,
        "correction": (pivot - mean) + offset / unit,
        "var": jnp.where(is_huge, grown_twice(var, unit), var),
        "rstd": jnp.where(is_huge, shrunk(rstd), rstd),
    }


def _rescale(rows: Rows, x: Array, epsilon: float) -> tuple[Array, dict[str, Array]]:
    if rows.stay_on_chip:  # XLA's GPU code fuses reductions in a chain, but not side by side.
        unit = jnp.clip(2.0**56 / rows.max(jnp.abs(x)), 2.0**-72, 1)
        scaled = x * unit
        var = rows.mean(scaled * scaled)
        # Epsilon needs no scaling: it is negligible in any row that was scaled down.
        rstd = lax.rsqrt(var + epsilon)
        return scaled * rstd, {"var": grown_twice(var, unit), "rstd": rstd * unit}
    # Sums the squares of x and of a scaled-down x in one pass, and takes the second if x is huge.
    huge, shrink = huge_and_shrink(x)
    small = x * shrink
    var, small_var = rows.mean(x * x), rows.mean(small * small)
    is_huge = var > huge * huge
    unit = jnp.where(is_huge, shrink, jnp.ones_like(var))
    var = jnp.where(is_huge, small_var, var)
    rstd = lax.rsqrt(var + epsilon * unit * unit)
    return x * unit * rstd, {
        "var": jnp.where(is_huge, grown_twice(var, unit), var),
        "rstd": jnp.where(is_huge, shrunk(rstd), rstd),
    }


class Centered(NamedTuple):
    """`(x - mean) * unit`, where `unit` is a power of two that prevents overflow and underflow."""

    values: Array
    rstd: Array  # Of `values`.
    unit: Array

    @classmethod
    def of(cls, x: Array, rstd: Array, mean: Array | None, correction: Array | None) -> "Centered":
        huge, shrink = huge_and_shrink(rstd)
        is_huge = rstd < 1 / huge
        unit = jnp.where(is_huge, shrink, jnp.full_like(rstd, 0.5))
        values = widen(x) * unit
        for part in (mean, correction):
            values = values if part is None else values - part * unit
        return cls(values, jnp.where(is_huge, grown(rstd), 2 * rstd), unit)

    def normalized(self) -> Array:
        return self.values * self.rstd

    def times_rstd(self, array: Array) -> Array:
        return array * self.rstd * self.unit


def standardize(rows: Rows, x: Array, options: NormOptions) -> tuple[Array, dict[str, Array]]:
    return (_center if options.centered else _rescale)(rows, x, options.epsilon)


def _scaled(array: Array, options: NormOptions, scale: Array | None) -> Array:
    return array if scale is None else array * (options.scale_offset + widen(scale))


def affine(
    array: Array, options: NormOptions, scale: Array | None, *addends: Array | None
) -> Array:
    return sum((widen(a) for a in addends if a is not None), _scaled(array, options, scale))


def rms_result(options: NormOptions, x: Array, rstd: Array, scale: Array | None) -> Array:
    """An RMS norm's y, from what its backward pass keeps."""
    return _scaled(Centered.of(x, rstd, None, None).normalized(), options, scale)


def forward(
    rows: Rows,
    options: NormOptions,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    given_scale: Array | None = None,
    shortcut: Array | None = None,
) -> dict[str, Array]:
    normalized, stats = standardize(rows, widen(x), options)
    y = ACTIVATIONS[options.activation](affine(normalized, options, scale, bias, shortcut))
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
    centered = Centered.of(x, rstd, mean, correction)
    normalized = centered.normalized()
    dz = jnp.zeros_like(normalized) if dy is None else widen(dy)
    if options.activation:
        dz = pull_back(options.activation, affine(normalized, options, scale, bias, shortcut), dz)
    g = _scaled(dz, options, scale)
    dx = g - normalized * rows.mean(g * normalized)
    dx = centered.times_rstd(dx - rows.mean(g) if options.centered else dx)
    dx = plus_statistics(rows, dx, x, rstd, mean, correction, dmean=dmean, dvar=dvar)
    return {"dx": dx, "dscale": dz * normalized, "dbias": dz, "dshortcut": dz}


def plus_statistics(
    rows: Rows,
    dx: Array,
    x: Array,
    rstd: Array,
    mean: Array | None,
    correction: Array | None,
    dmean: Array | None = None,
    dvar: Array | None = None,
    **_: Array,
) -> Array:
    """Adds the gradient through the returned statistics. Divided by rstd, it could overflow."""
    if dmean is not None:
        dx = widen(dx) + dmean / rows.size(rstd.dtype)
    if dvar is not None:
        centered = Centered.of(x, rstd, mean, correction)
        dx = widen(dx) + centered.values * (2 * dvar / rows.size(rstd.dtype)) / centered.unit
    return dx
