"""The arguments that every norm takes, over rows or over channels."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ...primitives.axes import arithmetic_type
from ...primitives.call import Slot
from ...quantize import Quantize, options_of
from .. import arguments as check
from .reference import NormOptions

Unfused = Callable[[Array], Array] | None  # An activation that no kernel has.


class Settings(NamedTuple):
    """The part of a norm's arguments that is static under `jit`, apart from its axes."""

    options: NormOptions
    dtype: str | None
    unrounded: bool  # Whether y stays in the arithmetic's type, for an activation that follows.
    return_stats: bool
    implementation: check.Implementation

    def y_slot(self, x: Array) -> Slot:
        real = arithmetic_type(x.dtype)
        return Slot("y", real if self.unrounded else check.written_type(self.dtype, x))

    def rounded(self, y: Array, x: ArrayLike) -> Array:
        """`y` in the type that the user gets."""
        return y.astype(self.dtype or check.floats("x", x).dtype)


def rms_options(epsilon: float, scale_offset: float) -> NormOptions:
    """For the fusions whose norm has no other options."""
    epsilon = check.number("epsilon", epsilon, lowest=0.0)
    return NormOptions(False, epsilon, check.number("scale_offset", scale_offset), None)


def settings_of(
    *,
    centered: bool = True,
    epsilon: float,
    scale_offset: float,
    activation: check.Activation,
    dtype: DTypeLike | None,
    quantize: Quantize | None = None,
    return_stats: bool,
    implementation: check.Implementation,
) -> tuple[Settings, Unfused]:
    """Also returns the activation if no kernel has it.

    The caller then applies it outside `jit`, which would compile again for each new function, and
    rounds or quantises afterwards.
    """
    fused, unfused = check.split_activation(activation)
    epsilon = check.number("epsilon", epsilon, lowest=0.0)
    scale_offset = check.number("scale_offset", scale_offset)
    quantizes = None if quantize is None else options_of(quantize)
    if quantizes and dtype is not None:
        raise ValueError(f"dtype={dtype!r} cannot go with quantize=, which sets the result's type")
    options = NormOptions(centered, epsilon, scale_offset, fused, None if unfused else quantizes)
    result_type, unrounded = check.float_type(dtype), unfused is not None
    return_stats = check.flag("return_stats", return_stats)
    implementation = check.chosen_implementation(implementation)
    return Settings(options, result_type, unrounded, return_stats, implementation), unfused
