"""The fused residual norms: bias, dropout, gate, residual and norm in one kernel."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from . import _arguments as check
from ._arguments import Activation, Axis, Implementation
from ._masking import Masking, Randomness, split_masking
from ._row_norm import Affine, Finish, Settings, prepare, refuse_derivatives_if
from .dropout import bind_dropout
from .norm import bind_norm
from .primitives import add_norm as primitives
from .primitives.call import Call, Slot
from .primitives.dropout import dropout_add
from .primitives.rows import are_last
from .quantize import Quantize
from .reference.dropout import AddNormOptions
from .reference.rows import arithmetic_type
from .stats import Stats


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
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
) -> Any:
    """Returns `(y, total)`: `total = residual + gate * dropout(x + x_bias)`, and its norm.

    `total` is rounded to `residual`'s type, and `y` is the layer norm of that rounded value, in
    `x`'s type. Post-norm models use `y`, and pre-norm models both. A `total` that nothing uses is
    not written. With `return_stats`, the result is `(y, total, Stats)`.

    `residual` has `x`'s shape, and may be float32 beside a 16-bit `x`. `x_bias` and `gate` follow
    the shape rule of `scale`. The other arguments are those of `dropout` and `layer_norm`.

    Examples:
        >>> x, residual = jnp.array([1.0, 2.0]), jnp.array([0.0, 1.0])
        >>> y, total = jaxnorm.add_layer_norm(x, residual, epsilon=0.0)
        >>> y.tolist(), total.tolist()
        ([-1.0, 1.0], [1.0, 3.0])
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
    masking, randomness = split_masking(rate, key, broadcast_dims, deterministic, upscale)
    return _add_norm(x, residual, x_bias, gate, masking, randomness, *norm)


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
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
) -> Any:
    """`add_layer_norm`, with the norm of `rms_norm`.

    Examples:
        >>> y, total = jaxnorm.add_rms_norm(jnp.array([1.0, -3.0]), jnp.ones(2), epsilon=0.0)
        >>> y.tolist(), total.tolist()
        ([1.0, -1.0], [2.0, -2.0])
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
    masking, randomness = split_masking(rate, key, broadcast_dims, deterministic, upscale)
    return _add_norm(x, residual, x_bias, gate, masking, randomness, *norm)


def _add_norm(
    x: ArrayLike,
    residual: ArrayLike,
    x_bias: ArrayLike | None,
    gate: ArrayLike | None,
    masking: Masking,
    randomness: Randomness,
    settings: Settings,
    affine: Affine,
    finish: Finish | None,
) -> Any:
    y, total, stats = _bind(x, residual, x_bias, gate, randomness, affine, masking, settings)
    y = finish(y, x) if finish else y
    return (y, total, stats) if settings.return_stats else (y, total)


@partial(jax.jit, static_argnums=(6, 7))
def _bind(
    x: Any,
    residual: Any,
    x_bias: Any,
    gate: Any,
    randomness: Randomness,
    affine: Affine,
    masking: Masking,
    settings: Settings,
) -> tuple[Any, Array, Stats | None]:
    x = check.floats("x", x)
    residual, axes = check.like_x("residual", residual, x), settings.axes_of(x)
    x_bias, gate = (
        check.parameter("x_bias", x_bias, x, axes),
        check.parameter("gate", gate, x, axes),
    )
    dropout = masking.options(x.shape)

    # One kernel works on rows, has one arithmetic, and draws for all of a row's values or for none.
    one_arithmetic = arithmetic_type(residual.dtype) == arithmetic_type(x.dtype)
    one_numbering = len({axis in dropout.numbered for axis in axes if x.shape[axis] != 1}) < 2
    if not (
        one_arithmetic and are_last(axes, x.shape) and (one_numbering or randomness.key is None)
    ):
        total = bind_dropout(
            x,
            residual,
            x_bias,
            gate,
            randomness,
            dropout_add,
            masking,
            None,
            settings.implementation,
        )
        wide = total.astype(x.dtype) if x.dtype == jnp.float64 else total
        y, stats = bind_norm(wide, affine, settings._replace(dtype=settings.dtype or x.dtype.name))
        return y, total, stats

    call = Call(
        results=(*settings.slots(x, affine), Slot("total", residual.dtype)),
        axes=axes,
        numbered=dropout.numbered,
        options=AddNormOptions(dropout, settings.options),
        implementation=settings.implementation,
    )
    operands = {
        "x": x,
        "residual": residual,
        "x_bias": x_bias,
        "gate": gate,
        **settings.operands(x, affine),
    }
    operands = refuse_derivatives_if(settings.options.quantize, operands)
    operation = primitives.add_layer_norm if settings.options.centered else primitives.add_rms_norm
    results = operation(call, **operands, **randomness.operands(x))
    y, stats = settings.unpack(results, x, affine)
    return y, results["total"], stats
