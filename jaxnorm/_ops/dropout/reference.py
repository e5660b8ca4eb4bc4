"""total = residual + gate * dropout(activation(x + x_bias)), in plain JAX."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...primitives.axes import Rows, widen
from ..activation import ACTIVATIONS, pull_back
from .philox import random_bits


class DropoutOptions(NamedTuple):
    fixed_rate: float  # Unless there is an operand `rate`.
    upscale: bool
    numbered: tuple[int, ...] = ()  # The axes along which the mask varies.
    activation: str | None = None


def upscaling(rate: Array) -> Array:
    """The factor for kept values. Its derivative is its square, wherever a value is kept."""
    return 1 / jnp.where(rate < 1, 1 - rate, 1)


def _drop(
    rows: Rows, options: DropoutOptions, array: Array, key: Array | None, rate: Array | None
) -> tuple[Array, Array | bool]:
    """The array after dropout, and the mask."""
    if rate is None:
        rate = jnp.full((1,) * array.ndim, options.fixed_rate, array.dtype)
    if key is None:
        return (array if options.upscale else array * (1 - rate)), True
    threshold = jnp.round(rate.astype(jnp.float32) * 65536).astype(jnp.uint32)
    keep = random_bits(rows, array, key, options.numbered) >= threshold
    if options.upscale:
        array *= upscaling(rate)
    return jnp.where(keep, array, 0), keep


def biased(x: Array, x_bias: Array | None) -> Array:
    return widen(x) if x_bias is None else widen(x) + widen(x_bias)


def forward(
    rows: Rows,
    options: DropoutOptions,
    x: Array,
    residual: Array | None = None,
    x_bias: Array | None = None,
    gate: Array | None = None,
    key: Array | None = None,
    rate: Array | None = None,
) -> dict[str, Array]:
    total, _ = _drop(rows, options, ACTIVATIONS[options.activation](biased(x, x_bias)), key, rate)
    if gate is not None:
        total *= widen(gate)
    return {"total": total if residual is None else total + widen(residual)}


def backward(
    rows: Rows,
    options: DropoutOptions,
    dtotal: Array,
    x: Array | None = None,
    x_bias: Array | None = None,
    gate: Array | None = None,
    key: Array | None = None,
    rate: Array | None = None,
) -> dict[str, Array]:
    dx, keep = _drop(rows, options, widen(dtotal), key, rate)
    gradients = {"dresidual": widen(dtotal)}
    if x is not None:
        z = jnp.where(keep, biased(x, x_bias), 0)  # A dropped x may be NaN.
        gradients["dgate"] = dx * ACTIVATIONS[options.activation](z)
        if rate is not None:  # With the mask held fixed.
            drate = (
                -widen(dtotal) * ACTIVATIONS[options.activation](z)
                if key is None
                else gradients["dgate"] * (upscaling(rate) if options.upscale else 0)
            )
            gradients["drate"] = drate if gate is None else drate * widen(gate)
        dx = pull_back(options.activation, z, dx)
    if gate is not None:
        dx *= widen(gate)
    return {**gradients, "dx": dx, "dx_bias": dx}
