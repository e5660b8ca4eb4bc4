"""What the four row norms share: the step from their arguments to a call and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ...primitives.axes import Rows, arithmetic_type
from ...primitives.call import Arrays, Slot
from ...quantize import Quantize, Quantized, options_of, scale_of
from ...stats import Stats
from .. import arguments as check
from .quantization import QuantizeOptions
from .quantization import quantize as plain_quantize
from .settings import Settings

# The norm's scale and bias, and its quantisation's scale. A plain tuple keeps eager calls fast.
Parameters = tuple[Any, Any, Any]


def parameters_of(
    scale: Any, bias: Any, quantize: Quantize | None, settings: Settings
) -> Parameters:
    given_scale = scale_of(quantize) if quantize and settings.options.quantize else None
    return check.unwrap(scale), check.unwrap(bias), given_scale


class RowNorm:
    """The norm of `x`, as operands and results of a call."""

    def __init__(
        self, x: Array, parameters: Parameters, axis: tuple[int, ...], settings: Settings
    ) -> None:
        if not axis:
            raise ValueError("axis must name at least one axis, not ()")
        self.axes = check.negative_axes("axis", axis, x.shape)
        self._x, self._settings = x, settings
        self._scale, self._bias, self._given_scale = parameters

    def operands(self) -> dict[str, Array | None]:
        x, given = self._x, self._given_scale
        return {
            "scale": check.parameter("scale", self._scale, x, self.axes),
            "bias": check.parameter("bias", self._bias, x, self.axes),
            "given_scale": None if given is None else _given_scale(given, x.ndim),
        }

    def slots(self) -> tuple[Slot, ...]:
        options = self._settings.options
        if options.quantize:
            slots = [Slot("quantized", options.quantize.dtype)]
            if self._given_scale is None:
                slots.append(Slot("row_scale", np.dtype(np.float32), self.axes))
        else:
            slots = [self._settings.y_slot(self._x)]
        if self._settings.return_stats:
            names = ("mean", "var") if options.centered else ("var",)
            slots += [Slot(name, arithmetic_type(self._x.dtype), self.axes) for name in names]
        return tuple(slots)

    def unpack(self, results: Arrays) -> tuple[Array | Quantized, Stats | None]:
        x, axes, settings = self._x, self.axes, self._settings
        y: Array | Quantized
        if settings.options.quantize:
            y = _quantized(results, self._given_scale)
        else:
            y = (
                results["y"]
                if settings.unrounded
                else results["y"].astype(settings.dtype or x.dtype)
            )
        if not settings.return_stats:
            return y, None
        var = results["var"]
        mean = jnp.squeeze(results["mean"], axes) if settings.options.centered else None
        return y, Stats(mean, jnp.squeeze(var, axes), Rows(x.shape, axes).size(var.dtype))


def _given_scale(scale: ArrayLike, rank: int) -> Array:
    return lax.expand_dims(
        check.real_array("Quantize's scale", scale).astype(jnp.float32), range(rank)
    )


def _quantized(results: Arrays, given_scale: ArrayLike | None) -> Quantized:
    scale = results["row_scale"] if given_scale is None else _given_scale(given_scale, 0)
    return Quantized(results["quantized"], scale)


@jax.custom_jvp
def _refuse_derivatives(tree: Any) -> Any:
    return tree


@_refuse_derivatives.defjvp
def _refusal(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "a norm with quantize= cannot be differentiated: leave it out for training, "
        "or put jax.lax.stop_gradient around its arguments"
    )


def refuse_derivatives_if(quantizes: QuantizeOptions | None, arrays: Any) -> Any:
    return _refuse_derivatives(arrays) if quantizes else arrays


def finish(
    y: Array, x: ArrayLike, settings: Settings, *, axis: tuple[int, ...], quantize: Quantize | None
) -> Array | Quantized:
    """Rounds or quantises in plain JAX, after an activation that no kernel has."""
    if quantize is None:
        return settings.rounded(y, x)
    scale, rows = scale_of(quantize), Rows(y.shape, check.negative_axes("axis", axis, y.shape))
    given = None if scale is None else _given_scale(scale, y.ndim)
    return _quantized(
        plain_quantize(rows, options_of(quantize), *_refuse_derivatives((y, given))), scale
    )
