"""total = residual + gate * dropout(activation(x + x_bias)), and the norms of such a total."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import norm
from .activation import ACTIVATIONS, pull_back
from .philox import random_bits
from .rows import Rows, widen


class DropoutOptions(NamedTuple):
    fixed_rate: float  # Unless there is an operand `rate`.
    upscale: bool
    numbered: tuple[int, ...] = ()  # The axes along which the mask varies.
    activation: str | None = None


class AddNormOptions(NamedTuple):
    dropout: DropoutOptions
    norm: norm.NormOptions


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
        array *= 1 / jnp.where(rate < 1, 1 - rate, 1)
    return jnp.where(keep, array, 0), keep


def _biased(x: Array, x_bias: Array | None) -> Array:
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
    total, _ = _drop(rows, options, ACTIVATIONS[options.activation](_biased(x, x_bias)), key, rate)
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
        z = jnp.where(keep, _biased(x, x_bias), 0)  # A dropped x may be NaN.
        gradients["dgate"] = dx * ACTIVATIONS[options.activation](z)
        dx = pull_back(options.activation, z, dx)
    if gate is not None:
        dx *= widen(gate)
    return {**gradients, "dx": dx, "dx_bias": dx}


def _take(operands: dict[str, Array], *names: str) -> dict[str, Any]:
    return {name: operands.pop(name) for name in names if name in operands}


def _rounded(array: Array, dtype: np.dtype) -> Array:
    """XLA would drop a plain cast, together with the one that widens its result again."""
    stored = array.astype(dtype)
    if dtype == jnp.bfloat16:  # After the cast, or XLA keeps a float32 copy in memory.
        return lax.reduce_precision(stored, 8, 7)
    # That would flush float16's subnormals. A barrier does not, but it ends a fusion.
    return lax.optimization_barrier(stored) if dtype == jnp.float16 else stored


def add_norm_forward(rows: Rows, options: AddNormOptions, **operands: Array) -> dict[str, Array]:
    parameters = _take(operands, "scale", "bias", "given_scale")
    total = forward(rows, options.dropout, **operands)["total"]
    rounded = _rounded(total, operands["residual"].dtype)
    return {"total": rounded, **norm.forward(rows, options.norm, rounded, **parameters)}


def add_norm_backward(
    rows: Rows,
    options: AddNormOptions,
    total: Array,
    dtotal: Array | None = None,
    **operands: Array,
) -> dict[str, Array]:
    branch = _take(operands, "x", "x_bias", "gate", "key", "rate")
    gradients = norm.backward(rows, options.norm, total, **operands)
    dtotal = gradients["dx"] if dtotal is None else gradients["dx"] + widen(dtotal)
    return gradients | backward(rows, options.dropout, dtotal, **branch)
