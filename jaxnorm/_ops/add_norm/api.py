"""The fused residual norms: bias, dropout, gate, residual and norm in one kernel."""

from functools import partial
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ...primitives.axes import arithmetic_type
from ...primitives.call import Call, Slot
from ...primitives.ffi.rows import are_last
from ...quantize import Quantize, Quantized
from ...stats import Stats
from .. import arguments as check
from ..arguments import Activation, Axis, Implementation, unwrap
from ..dropout.api import bind_dropout
from ..dropout.kernels import dropout_add
from ..dropout.masking import Inputs, Masking, split_masking
from ..dropout.reference import DropoutOptions
from ..norm.api import NormKeywords, bind_norm
from ..norm.row_norm import Parameters, RowNorm, finish, parameters_of, refuse_derivatives_if
from ..norm.settings import Settings, Unfused, settings_of
from . import kernels
from .reference import AddNormOptions


class _AddNormKeywords(NormKeywords, total=False):
    """For the overloads: the keywords that do not choose among them."""

    x_bias: ArrayLike | None
    gate: ArrayLike | None
    rate: ArrayLike
    key: Array | None
    broadcast_dims: Axis
    deterministic: bool
    upscale: bool


@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: None = ...,
    return_stats: Literal[False] = ...,
    **options: Unpack[_AddNormKeywords],
) -> tuple[Array, Array]: ...
@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: None = ...,
    return_stats: Literal[True],
    **options: Unpack[_AddNormKeywords],
) -> tuple[Array, Array, Stats]: ...
@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize,
    return_stats: Literal[False] = ...,
    **options: Unpack[_AddNormKeywords],
) -> tuple[Quantized, Array]: ...
@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize,
    return_stats: Literal[True],
    **options: Unpack[_AddNormKeywords],
) -> tuple[Quantized, Array, Stats]: ...
@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize | None = ...,
    return_stats: bool = ...,
    **options: Unpack[_AddNormKeywords],
) -> tuple[Array | Quantized, Array] | tuple[Array | Quantized, Array, Stats]: ...
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    x_bias: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    rate: ArrayLike = 0.0,
    key: Array | None = None,
    broadcast_dims: Axis = (),
    deterministic: bool = False,
    upscale: bool = True,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    quantize: Quantize | None = None,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> tuple[Array | Quantized, Array] | tuple[Array | Quantized, Array, Stats]:
    """Returns `(y, total)`: `total = residual + gate * dropout(x + x_bias)`, and its norm.

    `total` is rounded to `residual`'s type, and `y` is the layer norm of that rounded value, in
    `x`'s type. Post-norm models use `y`, and pre-norm models both. A `total` that nothing uses is
    not written. With `return_stats`, the result is `(y, total, Stats)`.

    `residual` has `x`'s shape, and may be float32 beside a 16-bit `x`. `x_bias` and `gate` follow
    the shape rule of `scale`. The other arguments are those of `dropout` and `layer_norm`.

    `residual=None` stands for zero. With no bias, gate or dropout, `total` is then `x` itself. Use
    it for the skip path, and its cotangent meets the norm's in the backward kernel.

    Examples:
        >>> x, residual = jnp.array([1.0, 2.0]), jnp.array([0.0, 1.0])
        >>> y, total = jaxnorm.add_layer_norm(x, residual, epsilon=0.0)
        >>> y.tolist(), total.tolist()
        ([-1.0, 1.0], [1.0, 3.0])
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
    masking, randomness = split_masking(
        rate, key, broadcast_dims=broadcast_dims, deterministic=deterministic, upscale=upscale
    )
    inputs = Inputs(unwrap(x), unwrap(residual), unwrap(x_bias), unwrap(gate), randomness)
    return _add_norm(inputs, masking, *norm, scale=scale, bias=bias, axis=axis, quantize=quantize)


@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: None = ...,
    return_stats: Literal[False] = ...,
    **options: Unpack[_AddNormKeywords],
) -> tuple[Array, Array]: ...
@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: None = ...,
    return_stats: Literal[True],
    **options: Unpack[_AddNormKeywords],
) -> tuple[Array, Array, Stats]: ...
@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize,
    return_stats: Literal[False] = ...,
    **options: Unpack[_AddNormKeywords],
) -> tuple[Quantized, Array]: ...
@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize,
    return_stats: Literal[True],
    **options: Unpack[_AddNormKeywords],
) -> tuple[Quantized, Array, Stats]: ...
@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    quantize: Quantize | None = ...,
    return_stats: bool = ...,
    **options: Unpack[_AddNormKeywords],
) -> tuple[Array | Quantized, Array] | tuple[Array | Quantized, Array, Stats]: ...
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    x_bias: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    rate: ArrayLike = 0.0,
    key: Array | None = None,
    broadcast_dims: Axis = (),
    deterministic: bool = False,
    upscale: bool = True,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    quantize: Quantize | None = None,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> tuple[Array | Quantized, Array] | tuple[Array | Quantized, Array, Stats]:
    """`add_layer_norm`, with the norm of `rms_norm`.

    Examples:
        >>> y, total = jaxnorm.add_rms_norm(jnp.array([1.0, -3.0]), jnp.ones(2), epsilon=0.0)
        >>> y.tolist(), total.tolist()
        ([1.0, -1.0], [2.0, -2.0])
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
    masking, randomness = split_masking(
        rate, key, broadcast_dims=broadcast_dims, deterministic=deterministic, upscale=upscale
    )
    inputs = Inputs(unwrap(x), unwrap(residual), unwrap(x_bias), unwrap(gate), randomness)
    return _add_norm(inputs, masking, *norm, scale=scale, bias=bias, axis=axis, quantize=quantize)


def _add_norm(
    inputs: Inputs,
    masking: Masking,
    settings: Settings,
    unfused: Unfused,
    *,
    scale: Any,
    bias: Any,
    axis: Any,
    quantize: Any,
) -> Any:
    parameters, axis = parameters_of(scale, bias, quantize, settings), check.integers("axis", axis)
    if inputs.residual is None:
        y, total, stats = _without_residual(inputs, parameters, masking, axis, settings)
    else:
        y, total, stats = _bind(inputs, parameters, masking, axis, settings)
    y = finish(unfused(y), inputs.x, settings, axis=axis, quantize=quantize) if unfused else y
    return (y, total, stats) if settings.return_stats else (y, total)


def _without_residual(
    inputs: Inputs,
    parameters: Parameters,
    masking: Masking,
    axis: tuple[int, ...],
    settings: Settings,
) -> tuple[Any, Array, Stats | None]:
    """Outside `jit`, which would copy an x that it returns."""
    x = check.floats("x", inputs.x)
    norm = RowNorm(x, parameters, axis, settings)
    x_bias = check.parameter("x_bias", inputs.x_bias, x, norm.axes)
    gate = check.parameter("gate", inputs.gate, x, norm.axes)
    drops = inputs.randomness.key is not None or not masking.upscale
    if x_bias is not None or gate is not None or drops:
        inputs = Inputs(x, None, x_bias, gate, inputs.randomness)
        x = bind_dropout(inputs, dropout_add, masking, settings.implementation)
    has_cotangents = isinstance(x, jax.core.Tracer) and not settings.options.quantize
    if not (has_cotangents and are_last(norm.axes, x.shape)):
        y, stats = bind_norm(x, parameters, axis, settings)
        return y, x, stats
    return _pass_through(x, parameters, axis, settings)


@partial(jax.jit, static_argnums=(2, 3))
def _pass_through(
    x: Array, parameters: Parameters, axis: tuple[int, ...], settings: Settings
) -> tuple[Any, Array, Stats | None]:
    """To the backward kernel, x is the residual of a branch that is absent."""
    norm = RowNorm(x, parameters, axis, settings)
    return _run(norm, DropoutOptions(0.0, upscale=True), settings, {"residual": x})


def _run(
    norm: RowNorm, dropout: DropoutOptions, settings: Settings, operands: dict[str, Any]
) -> tuple[Any, Array, Stats | None]:
    call = Call(
        results=(*norm.slots(), Slot("total", operands["residual"].dtype)),
        axes=norm.axes,
        numbered=dropout.numbered,
        options=AddNormOptions(dropout, settings.options),
        implementation=settings.implementation,
    )
    operands = refuse_derivatives_if(settings.options.quantize, operands | norm.operands())
    operation = kernels.add_layer_norm if settings.options.centered else kernels.add_rms_norm
    results = operation(call, **operands)
    y, stats = norm.unpack(results)
    return y, results["total"], stats


@partial(jax.jit, static_argnums=(2, 3, 4))
def _bind(
    inputs: Inputs,
    parameters: Parameters,
    masking: Masking,
    axis: tuple[int, ...],
    settings: Settings,
) -> tuple[Any, Array, Stats | None]:
    x, randomness = check.floats("x", inputs.x), inputs.randomness
    residual = check.like_x("residual", inputs.residual, x)
    norm = RowNorm(x, parameters, axis, settings)
    axes = norm.axes
    x_bias = check.parameter("x_bias", inputs.x_bias, x, axes)
    gate = check.parameter("gate", inputs.gate, x, axes)
    dropout = masking.options(x.shape)

    # The fused kernel needs the normalised axes last, one type of arithmetic, and a mask that
    # varies along all of those axes or along none. Other calls take two kernels.
    one_arithmetic = arithmetic_type(residual.dtype) == arithmetic_type(x.dtype)
    one_numbering = len({a in dropout.numbered for a in axes if x.shape[a] != 1}) < 2
    if not (
        one_arithmetic and are_last(axes, x.shape) and (one_numbering or randomness.key is None)
    ):
        inputs = Inputs(x, residual, x_bias, gate, randomness)
        total = bind_dropout(inputs, dropout_add, masking, settings.implementation)
        rounded = jax.lax.optimization_barrier(total)  # Or XLA gives the norm the unrounded sum.
        wide = rounded.astype(x.dtype) if x.dtype == jnp.float64 else rounded
        settings = settings._replace(dtype=settings.dtype or x.dtype.name)
        y, stats = bind_norm(wide, parameters, axis, settings)
        return y, total, stats

    operands: dict[str, Any] = {"x": x, "residual": residual, "x_bias": x_bias, "gate": gate}
    return _run(norm, dropout, settings, operands | randomness.operands(x, masking))
