"""Exact factors that bring values near a type's largest into range, and take them back.

The reciprocal of such a value is subnormal. XLA's CPU code flushes subnormals to 0 in arithmetic,
so they are built and read through their bits.
"""

import math

import jax.numpy as jnp
from jax import Array, lax


def huge_and_shrink(like: Array) -> tuple[float, float]:
    """Values beyond the first number are multiplied by the second before they are squared."""
    return (2.0**400, 2.0**-600) if like.dtype == jnp.float64 else (2.0**40, 2.0**-82)


def _bits_type(like: Array) -> type:
    return jnp.uint64 if like.dtype == jnp.float64 else jnp.uint32


def _steps_per_unit(like: Array) -> float:
    """`shrink / smallest_subnormal`, from exponents.

    XLA traces a shard's program on a thread that flushes subnormals to 0, in Python's floats too.
    """
    limits = jnp.finfo(like.dtype)
    return math.ldexp(huge_and_shrink(like)[1], limits.nmant - limits.minexp)


def shrunk(array: Array) -> Array:
    """`array * shrink`, for numbers that are not negative."""
    (_, shrink), limits = huge_and_shrink(array), jnp.finfo(array.dtype)
    steps = jnp.round(lax.stop_gradient(array) * _steps_per_unit(array))
    subnormal = lax.bitcast_convert_type(steps.astype(_bits_type(array)), array.dtype)
    return jnp.where(array < float(limits.smallest_normal) / shrink, subnormal, array * shrink)


def grown(array: Array) -> Array:
    """The inverse of `shrunk`."""
    (_, shrink), limits = huge_and_shrink(array), jnp.finfo(array.dtype)
    steps = lax.bitcast_convert_type(lax.stop_gradient(array), _bits_type(array))
    subnormal = steps.astype(array.dtype) * (1 / _steps_per_unit(array))
    return jnp.where(steps < 1 << limits.nmant, subnormal, array / shrink)


def grown_twice(var: Array, unit: Array) -> Array:
    """`var / unit**2`. XLA would turn two divisions into one by the square, which underflows."""
    return var * (1 / unit) / unit
