"""Norms over rows: layer norm and RMS norm."""

from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ...primitives.call import Call
from ...quantize import Quantize, Quantized
from ...stats import Stats
from .. import arguments as check
from ..arguments import Activation, Axis, Implementation
from . import kernels
from .row_norm import Parameters, RowNorm, finish, parameters_of, refuse_derivatives_if
from .settings import Settings, Unfused, settings_of


class NormKeywords(TypedDict, total=False):
    """For the overloads: the keywords that do not choose among them."""

    axis: Axis
    epsilon: float
    scale_offset: float
    activation: Activation
    dtype: DTypeLike | None
    implementation: Implementation


@overload
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: None = ...,
    return_stats: Literal[False] = ...,
    **options: Unpack[NormKeywords],
) -> Array: ...
@overload
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: None = ...,
    return_stats: Literal[True],
    **options: Unpack[NormKeywords],
) -> tuple[Array, Stats]: ...
@overload
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize,
    return_stats: Literal[False] = ...,
    **options: Unpack[NormKeywords],
) -> Quantized: ...
@overload
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize,
    return_stats: Literal[True],
    **options: Unpack[NormKeywords],
) -> tuple[Quantized, Stats]: ...
@overload
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize | None = ...,
    return_stats: bool = ...,
    **options: Unpack[NormKeywords],
) -> Array | Quantized | tuple[Array | Quantized, Stats]: ...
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
) -> Array | Quantized | tuple[Array | Quantized, Stats]:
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
        activation: "relu", "squared_relu", "sigmoid", "silu", "gelu" (the tanh form) or
            "gelu_exact" run in the kernel, as do `jax.nn.relu`, `jax.nn.sigmoid`, `jax.nn.silu`,
            `jax.nn.gelu` and `partial(jax.nn.gelu, approximate=False)`. Any other function runs
            after it.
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
    norm = settings_of(
        centered=True,
        epsilon=epsilon,
        scale_offset=scale_offset,
        activation=activation,
        dtype=dtype,
        quantize=quantize,
        return_stats=return_stats,
        implementation=implementation,
    )
    return _norm(x, scale, bias, *norm, axis=axis, quantize=quantize)


@overload
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: None = ...,
    return_stats: Literal[False] = ...,
    **options: Unpack[NormKeywords],
) -> Array: ...
@overload
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: None = ...,
    return_stats: Literal[True],
    **options: Unpack[NormKeywords],
) -> tuple[Array, Stats]: ...
@overload
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize,
    return_stats: Literal[False] = ...,
    **options: Unpack[NormKeywords],
) -> Quantized: ...
@overload
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize,
    return_stats: Literal[True],
    **options: Unpack[NormKeywords],
) -> tuple[Quantized, Stats]: ...
@overload
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize | None = ...,
    return_stats: bool = ...,
    **options: Unpack[NormKeywords],
) -> Array | Quantized | tuple[Array | Quantized, Stats]: ...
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
) -> Array | Quantized | tuple[Array | Quantized, Stats]:
    """`activation(x / sqrt(mean(x²) + epsilon) * (scale_offset + scale) + bias)`.

    The arguments are those of `layer_norm`. In the statistics, `mean` is None and `var` is the mean
    square.

    Examples:
        >>> jaxnorm.rms_norm(jnp.array([2.0, -2.0]), jnp.array([3.0, 4.0]), epsilon=0.0).tolist()
        [3.0, -4.0]
    """
    norm = settings_of(
        centered=False,
        epsilon=epsilon,
        scale_offset=scale_offset,
        activation=activation,
        dtype=dtype,
        quantize=quantize,
        return_stats=return_stats,
        implementation=implementation,
    )
    return _norm(x, scale, bias, *norm, axis=axis, quantize=quantize)


def _norm(
    x: Any, scale: Any, bias: Any, settings: Settings, unfused: Unfused, *, axis: Any, quantize: Any
) -> Any:
    parameters, axis = parameters_of(scale, bias, quantize, settings), check.integers("axis", axis)
    y, stats = bind_norm(check.unwrap(x), parameters, axis, settings)
    y = finish(unfused(y), x, settings, axis=axis, quantize=quantize) if unfused else y
    return (y, stats) if settings.return_stats else y


@partial(jax.jit, static_argnums=(2, 3))
def bind_norm(
    x: ArrayLike, parameters: Parameters, axis: tuple[int, ...], settings: Settings
) -> tuple[Any, Stats | None]:
    x, options = check.floats("x", x), settings.options
    norm = RowNorm(x, parameters, axis, settings)
    call = Call(
        results=norm.slots(),
        axes=norm.axes,
        options=options,
        implementation=settings.implementation,
    )
    operands = refuse_derivatives_if(options.quantize, {"x": x, **norm.operands()})
    operation = kernels.layer_norm if options.centered else kernels.rms_norm
    return norm.unpack(operation(call, **operands))
