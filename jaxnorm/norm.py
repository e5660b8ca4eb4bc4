"""Norms over rows: layer norm and RMS norm."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from . import _arguments as check
from ._arguments import Activation, Axis, Implementation
from .primitives import norm as primitives
from .primitives.call import Call, Slot
from .reference.norm import NormOptions
from .reference.rows import Rows, arithmetic_type
from .stats import Stats


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> Any:
    """`activation((x - mean) / sqrt(var + epsilon) * (scale_offset + scale) + bias)`.

    Arithmetic runs in float32, or in float64 for float64 input, and is rounded once.

    Args:
        x: float16, bfloat16, float32 or float64. Integers are promoted.
        scale: Has the shape of the normalised axes, or else broadcasts against `x`, as
            `(batch, 1, width)` and `(heads, width)` do. Without it, the whole factor is 1.
        bias: Follows the same rule.
        axis: The axis or axes to normalise, in any order.
        epsilon: 0 or more. The default is PyTorch's; Flax's is 1e-6.
        scale_offset: 1.0 gives the `1 + scale` of Gemma and DiT, added in float32.
        activation: "relu", "silu", "gelu" (the tanh form) or "gelu_exact" run in the kernel, as do
            `jax.nn.relu`, `jax.nn.silu` and `jax.nn.gelu`. Any other function runs after it.
        dtype: The result's type. The default is `x`'s.
        return_stats: Whether to return the statistics too.
        implementation: "native" takes a kernel or raises an error that says why not. "xla" takes
            plain JAX. None takes a kernel if there is one, unless `JAXNORM_IMPLEMENTATION` is set.

    Returns:
        `y`, or `(y, Stats)`. The statistics have `x`'s shape without the normalised axes.

    >>> jaxnorm.layer_norm(jnp.array([1.0, 3.0]), epsilon=0.0).tolist()
    [-1.0, 1.0]
    """
    settings = axis, epsilon, scale_offset, activation, dtype, return_stats, implementation
    return _norm(True, x, scale, bias, *settings)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> Any:
    """`activation(x / sqrt(mean(x²) + epsilon) * (scale_offset + scale) + bias)`.

    The arguments are those of `layer_norm`. In the statistics, `mean` is None and `var` is the mean
    square.

    >>> jaxnorm.rms_norm(jnp.array([2.0, -2.0]), jnp.array([3.0, 4.0]), epsilon=0.0).tolist()
    [3.0, -4.0]
    """
    settings = axis, epsilon, scale_offset, activation, dtype, return_stats, implementation
    return _norm(False, x, scale, bias, *settings)


class _Settings(NamedTuple):
    options: NormOptions
    axes: tuple[int, ...]
    dtype: np.dtype | None
    unrounded: bool  # Whether y stays in the arithmetic's type.
    return_stats: bool
    implementation: Implementation


def _norm(
    centered: bool,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    axis: Axis,
    epsilon: float,
    scale_offset: float,
    activation: Activation,
    dtype: DTypeLike | None,
    return_stats: bool,
    implementation: Implementation,
) -> Any:
    fused, unfused = check.split_activation(activation)
    options = NormOptions(
        centered,
        check.number("epsilon", epsilon, lowest=0),
        check.number("scale_offset", scale_offset),
        fused,
    )
    settings = _Settings(
        options,
        check.integers("axis", axis),
        check.float_type(dtype),
        unfused is not None,
        bool(return_stats),
        check.chosen_implementation(implementation),
    )
    y, stats = _bind(x, scale, bias, settings)
    if unfused:  # Outside jit, where a new function would mean a new compilation.
        y = unfused(y).astype(settings.dtype or check.floats("x", x).dtype)
    return (y, stats) if return_stats else y


@partial(jax.jit, static_argnums=3)
def _bind(
    x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, settings: _Settings
) -> tuple[Array, Stats | None]:
    x = check.floats("x", x)
    axes = check.negative_axes("axis", settings.axes, x.shape)
    if not axes:
        raise ValueError("axis must name at least one axis, not ()")
    real = arithmetic_type(x.dtype)
    dtype = real if settings.unrounded else settings.dtype or x.dtype
    slots = [Slot("y", dtype if check.is_computed_like(dtype, x) else real)]
    if settings.return_stats:
        slots += [
            Slot(name, real, axes) for name in ("mean", "var")[not settings.options.centered :]
        ]

    operation = primitives.layer_norm if settings.options.centered else primitives.rms_norm
    results = operation(
        Call(
            results=tuple(slots),
            axes=axes,
            options=settings.options,
            implementation=settings.implementation,
        ),
        x=x,
        scale=check.parameter("scale", scale, x, axes),
        bias=check.parameter("bias", bias, x, axes),
    )
    y = results.pop("y").astype(dtype)
    if not results:
        return y, None
    stats = {name: jnp.squeeze(array, axes) for name, array in results.items()}
    return y, Stats(stats.get("mean"), stats["var"], Rows(x.shape, axes).size(real))
