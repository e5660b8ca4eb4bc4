"""Norms over rows: layer norm and RMS norm."""

from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from . import _arguments as check
from ._arguments import Activation, Axis, Implementation
from ._row_norm import Affine, Finish, Settings, prepare, refuse_derivatives_if
from .primitives import norm as primitives
from .primitives.call import Call
from .quantize import Quantize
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
    quantize: Quantize | None = None,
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
        epsilon: 0 or more. The default, 1e-5, is PyTorch's; Flax's is 1e-6.
        scale_offset: 1.0 gives the `1 + scale` of Gemma and DiT, added in float32.
        activation: "relu", "silu", "gelu" (the tanh form) or "gelu_exact" run in the kernel, as do
            `jax.nn.relu`, `jax.nn.silu` and `jax.nn.gelu`. Any other function runs after it.
        dtype: The result's type. The default is `x`'s.
        quantize: Makes `y` a `Quantized`. The float result then never reaches memory.
        return_stats: Whether to return the statistics too.
        implementation: "native" takes a kernel or raises an error that says why not. "xla" takes
            plain JAX. None takes what `JAXNORM_IMPLEMENTATION` names, or else a kernel if there is
            one and XLA is not known to be faster.

    Returns:
        `y`, or `(y, Stats)`. The statistics have `x`'s shape without the normalised axes.

    Examples:
        >>> jaxnorm.layer_norm(jnp.array([1.0, 3.0]), epsilon=0.0).tolist()
        [-1.0, 1.0]
    """
    norm = prepare(
        scale,
        bias,
        centered=True,
        axis=axis,
        epsilon=epsilon,
        scale_offset=scale_offset,
        activation=activation,
        dtype=dtype,
        quantize=quantize,
        return_stats=return_stats,
        implementation=implementation,
    )
    return _norm(x, *norm)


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
    quantize: Quantize | None = None,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> Any:
    """`activation(x / sqrt(mean(x²) + epsilon) * (scale_offset + scale) + bias)`.

    The arguments are those of `layer_norm`. In the statistics, `mean` is None and `var` is the mean
    square.

    Examples:
        >>> jaxnorm.rms_norm(jnp.array([2.0, -2.0]), jnp.array([3.0, 4.0]), epsilon=0.0).tolist()
        [3.0, -4.0]
    """
    norm = prepare(
        scale,
        bias,
        centered=False,
        axis=axis,
        epsilon=epsilon,
        scale_offset=scale_offset,
        activation=activation,
        dtype=dtype,
        quantize=quantize,
        return_stats=return_stats,
        implementation=implementation,
    )
    return _norm(x, *norm)


def _norm(x: ArrayLike, settings: Settings, affine: Affine, finish: Finish | None) -> Any:
    y, stats = bind_norm(x, affine, settings)
    y = finish(y, x) if finish else y
    return (y, stats) if settings.return_stats else y


@partial(jax.jit, static_argnums=2)
def bind_norm(x: ArrayLike, affine: Affine, settings: Settings) -> tuple[Any, Stats | None]:
    x = check.floats("x", x)
    call = Call(
        results=settings.slots(x, affine),
        axes=settings.axes_of(x),
        options=settings.options,
        implementation=settings.implementation,
    )
    operands = refuse_derivatives_if(
        settings.options.quantize, {"x": x, **settings.operands(x, affine)}
    )
    operation = primitives.layer_norm if settings.options.centered else primitives.rms_norm
    return settings.unpack(operation(call, **operands), x, affine)
