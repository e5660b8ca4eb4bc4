"""Means and variances over any axes, in one read of the input."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ...primitives.axes import Rows, widen
from ...primitives.call import Call
from ...primitives.linear import transposed_as
from .. import arguments as check
from ..arguments import Axis, Implementation
from ..norm.reference import NormOptions
from .derivative import moments


def var_mean(
    x: ArrayLike,
    axis: Axis | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Returns `(var, mean)`. A large mean costs the variance no accuracy.

    Args:
        x: float16, bfloat16, float32 or float64. Integers are promoted.
        axis: The axis or axes to reduce. None takes them all.
        ddof: The variance's sum is divided by `size - ddof`. Unless that is positive, it is NaN.
        keepdims: Whether the reduced axes stay, with size 1.
        dtype: The results' type. The default is `x`'s.
        implementation: As in `layer_norm`.

    Examples:
        >>> [float(result) for result in jaxnorm.var_mean(jnp.array([1.0, 5.0]))]
        [4.0, 3.0]
    """
    return _reduce(
        x,
        ("var", "mean"),
        axis,
        ddof=ddof,
        keepdims=keepdims,
        dtype=dtype,
        implementation=implementation,
    )


def var(
    x: ArrayLike,
    axis: Axis | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The variance. The arguments are those of `var_mean`.

    Examples:
        >>> float(jaxnorm.var(jnp.array([1.0, 5.0]), ddof=1))
        8.0
    """
    return _reduce(
        x, ("var",), axis, ddof=ddof, keepdims=keepdims, dtype=dtype, implementation=implementation
    )[0]


def std(
    x: ArrayLike,
    axis: Axis | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The square root of `var`, with the same arguments. On constant data its gradient is 0.

    Examples:
        >>> float(jaxnorm.std(jnp.array([1.0, 5.0])))
        2.0
    """
    return _reduce(
        x, ("std",), axis, ddof=ddof, keepdims=keepdims, dtype=dtype, implementation=implementation
    )[0]


def mean(
    x: ArrayLike,
    axis: Axis | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The mean. The arguments are those of `var_mean`.

    Examples:
        >>> float(jaxnorm.mean(jnp.array([1.0, 5.0])))
        3.0
    """
    return _reduce(
        x, ("mean",), axis, keepdims=keepdims, dtype=dtype, implementation=implementation
    )[0]


class _Settings(NamedTuple):
    axis: tuple[int, ...] | None
    ddof: float
    keepdims: bool
    dtype: str | None
    implementation: Implementation


def _reduce(
    x: Any,
    names: tuple[str, ...],
    axis: Any,
    *,
    ddof: Any = 0.0,
    keepdims: Any,
    dtype: Any,
    implementation: Implementation,
) -> Any:
    settings = _Settings(
        axis=None if axis is None else check.integers("axis", axis),
        ddof=check.number("ddof", ddof),
        keepdims=check.flag("keepdims", keepdims),
        dtype=check.float_type(dtype),
        implementation=check.chosen_implementation(implementation),
    )
    return _bind(check.unwrap(x), names, settings)


@partial(jax.jit, static_argnums=(1, 2))
def _bind(x: Any, names: tuple[str, ...], settings: _Settings) -> tuple[Array, ...]:
    axis, ddof, keepdims, dtype, implementation = settings
    x = check.floats("x", x)
    axes = check.negative_axes("axis", tuple(range(x.ndim)) if axis is None else axis, x.shape)
    if not axes:  # Each value is a row of its own.
        x, axes, keepdims = x[..., None], (-1,), False
    options = NormOptions(centered=True, epsilon=0.0, scale_offset=0.0, activation=None)
    call = Call(results=(), axes=axes, options=options, implementation=implementation)
    # Jitted apart, so that `linear_transpose` skips all of it when nothing there has a cotangent.
    stats = jax.jit(_mean_alone if names == ("mean",) else moments, static_argnums=0)(call, x)
    if "mean" in names:
        stats["mean"] = transposed_as(stats["mean"], _summed_mean(call, x))
    if ddof:
        size = Rows(x.shape, axes).size(stats["var"].dtype)
        # 0 / 0 unless size > ddof. A NaN constant would set off `jax_debug_nans` without jit.
        factor = jnp.where(size > ddof, size, 0) / jnp.maximum(size - ddof, 0)
        stats |= {"var": stats["var"] * factor, "std": stats["std"] * lax.sqrt(factor)}
    results = (stats[name].astype(dtype or x.dtype) for name in names)
    return tuple(result if keepdims else result.squeeze(axes) for result in results)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mean_alone(call: Call, x: Array) -> dict[str, Array]:
    """Has its own derivative, which saves no array for the backward pass."""
    return {"mean": moments(call, x)["mean"]}


@_mean_alone.defjvp
def _mean_jvp(call: Call, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    return _mean_alone(call, *primals), {"mean": _summed_mean(call, *tangents)}


def _summed_mean(call: Call, x: Array) -> Array:
    """Less careful than `moments`, but linear to JAX, so that it can be transposed."""
    x = widen(x)
    return x.sum(call.axes, keepdims=True) / Rows(x.shape, call.axes).size(x.dtype)
