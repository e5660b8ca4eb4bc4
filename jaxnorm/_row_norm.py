"""What the four row norms share: their settings, and the step from those to a call and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from . import _arguments as check
from .primitives.call import Arrays, Slot
from .quantize import Quantize, Quantized, options_of, scale_of
from .reference.norm import NormOptions
from .reference.quantize import QuantizeOptions
from .reference.quantize import quantize as plain_quantize
from .reference.rows import Rows, arithmetic_type
from .stats import Stats

Finish = Callable[[Array, ArrayLike], Any]


class Affine(NamedTuple):
    """The norm's arrays besides its input."""

    scale: ArrayLike | None
    bias: ArrayLike | None
    given_scale: ArrayLike | None


class Settings(NamedTuple):
    """The part of a norm's arguments that is static under `jit`."""

    options: NormOptions
    axis: tuple[int, ...]
    dtype: str | None
    unrounded: bool  # Whether y stays in the arithmetic's type.
    return_stats: bool
    implementation: check.Implementation

    def axes_of(self, x: Array) -> tuple[int, ...]:
        if not self.axis:
            raise ValueError("axis must name at least one axis, not ()")
        return check.negative_axes("axis", self.axis, x.shape)

    def operands(self, x: Array, affine: Affine) -> dict[str, Array | None]:
        axes, given = self.axes_of(x), affine.given_scale
        return {
            "scale": check.parameter("scale", affine.scale, x, axes),
            "bias": check.parameter("bias", affine.bias, x, axes),
            "given_scale": None if given is None else _given_scale(given, x.ndim),
        }

    def slots(self, x: Array, affine: Affine) -> tuple[Slot, ...]:
        axes, real = self.axes_of(x), arithmetic_type(x.dtype)
        if self.options.quantize:
            slots = [Slot("quantized", self.options.quantize.dtype)]
            slots += [Slot("row_scale", np.dtype(np.float32), axes)] * (affine.given_scale is None)
        else:
            dtype = jnp.dtype(self.dtype or x.dtype)
            slots = [
                Slot(
                    "y", dtype if check.is_computed_like(dtype, x) and not self.unrounded else real
                )
            ]
        if self.return_stats:
            slots += [
                Slot(name, real, axes) for name in ("mean", "var")[not self.options.centered :]
            ]
        return tuple(slots)

    def unpack(self, results: Arrays, x: Array, affine: Affine) -> tuple[Any, Stats | None]:
        y: Any
        if self.options.quantize:
            y = _quantized(results, affine.given_scale)
        else:
            y = results["y"] if self.unrounded else results["y"].astype(self.dtype or x.dtype)
        if not self.return_stats:
            return y, None
        axes, var = self.axes_of(x), results["var"]
        mean = jnp.squeeze(results["mean"], axes) if self.options.centered else None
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


def prepare(
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    centered: bool,
    axis: check.Axis,
    epsilon: float,
    scale_offset: float,
    activation: check.Activation,
    dtype: DTypeLike | None,
    quantize: Quantize | None,
    return_stats: bool,
    implementation: check.Implementation,
) -> tuple[Settings, Affine, Finish | None]:
    """Runs before `jit`. The last result finishes `(y, x)` if the kernel cannot.

    An activation of the user's own stays outside `jit`, where each new function would be compiled.
    """
    fused, unfused = check.split_activation(activation)
    quantizes = None if quantize is None else options_of(quantize)
    given_scale = None if quantize is None else scale_of(quantize)
    if quantizes and dtype is not None:
        raise ValueError(f"dtype={dtype!r} cannot go with quantize=, which sets the result's type")
    options = NormOptions(
        centered,
        check.number("epsilon", epsilon, lowest=0),
        check.number("scale_offset", scale_offset),
        fused,
        None if unfused else quantizes,
    )
    settings = Settings(
        options,
        check.integers("axis", axis),
        check.float_type(dtype),
        unfused is not None,
        check.flag("return_stats", return_stats),
        check.chosen_implementation(implementation),
    )
    if not unfused:
        return settings, Affine(scale, bias, given_scale), None

    def finish(y: Array, x: ArrayLike) -> Any:
        y = unfused(y)
        if not quantizes:
            return y.astype(settings.dtype or check.floats("x", x).dtype)
        given = None if given_scale is None else _given_scale(given_scale, y.ndim)
        results = plain_quantize(
            Rows(y.shape, settings.axes_of(y)), quantizes, *_refuse_derivatives((y, given))
        )
        return _quantized(results, given_scale)

    return settings, Affine(scale, bias, None), finish
