"""Means and variances over any axes, in one read of the input."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from . import _arguments as check
from ._arguments import Axis, Implementation
from .primitives.call import Call
from .primitives.moments import moments
from .reference.norm import NormOptions
from .reference.rows import Rows, widen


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
    return _reduce(x, ("var", "mean"), axis, ddof, keepdims, dtype, implementation)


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
    return _reduce(x, ("var",), axis, ddof, keepdims, dtype, implementation)[0]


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
    return _reduce(x, ("std",), axis, ddof, keepdims, dtype, implementation)[0]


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
    return _reduce(x, ("mean",), axis, 0, keepdims, dtype, implementation)[0]


def _reduce(
    x: Any,
    names: tuple[str, ...],
    axis: Any,
    ddof: Any,
    keepdims: Any,
    dtype: Any,
    implementation: Implementation,
) -> Any:
    return _bind(
        x,
        names,
        None if axis is None else check.integers("axis", axis),
        check.number("ddof", ddof),
        check.flag("keepdims", keepdims),
        check.float_type(dtype),
        check.chosen_implementation(implementation),
    )


@partial(jax.jit, static_argnums=range(1, 7))
def _bind(
    x: Any,
    names: tuple[str, ...],
    axis: tuple[int, ...] | None,
    ddof: float,
    keepdims: bool,
    dtype: str | None,
    implementation: Implementation,
) -> tuple[Array, ...]:
    x = check.floats("x", x)
    axes = check.negative_axes("axis", tuple(range(x.ndim)) if axis is None else axis, x.shape)
    if not axes:  # Each value is a row of its own.
        x, axes, keepdims = x[..., None], (-1,), False
    call = Call(
        results=(),
        axes=axes,
        options=NormOptions(True, 0.0, 0.0, None),
        implementation=implementation,
    )
    stats = _mean_alone(call, x) if names == ("mean",) else moments(call, x)
    if ddof:
        size = Rows(x.shape, axes).size(stats["var"].dtype)
        # 0 / 0 unless size > ddof. A NaN constant would set off `jax_debug_nans` without jit.
        factor = jnp.where(size > ddof, size, 0) / jnp.maximum(size - ddof, 0)
        stats |= {"var": stats["var"] * factor, "std": stats["std"] * lax.sqrt(factor)}
    results = (stats[name].astype(dtype or x.dtype) for name in names)
    return tuple(result if keepdims else result.squeeze(axes) for result in results)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mean_alone(call: Call, x: Array) -> dict[str, Array]:
    """Its backward pass keeps nothing."""
    return {"mean": moments(call, x)["mean"]}


@_mean_alone.defjvp
def _mean_jvp(call: Call, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    dx = widen(*tangents)  # Rows.sum is not linear to JAX, so it cannot be transposed.
    dmean = dx.sum(call.axes, keepdims=True) / Rows(dx.shape, call.axes).size(dx.dtype)
    return _mean_alone(call, *primals), {"mean": dmean}
