"""Quantised results of the row norms."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ._ops import arguments as check
from ._ops.norm.quantization import ROUNDINGS, QuantizeOptions

_RANGES = {
    jnp.dtype(jnp.int8): (-128.0, 127.0),
    jnp.dtype(jnp.float8_e4m3fn): (-448.0, 448.0),
    jnp.dtype(jnp.float8_e5m2): (-57344.0, 57344.0),
}


@dataclasses.dataclass(frozen=True)
class Quantize:
    """Asks a norm for `values = clip(round(y / scale), *bounds)`, from the unrounded `y`.

    Values saturate. NaN stays NaN in float8, and becomes 0 in int8. Nothing can be differentiated
    through a quantised norm.

    Attributes:
        dtype: int8, float8_e4m3fn or float8_e5m2.
        scale: A positive number or a scalar array. None takes each row's own
            `max|y| / bounds[1]`, or float32's smallest normal number if that is larger.
        rounding: Where int8's ties go: "even", or "away" from zero.
        bounds: By default ±127, or the float8 type's finite range.

    Examples:
        >>> int8 = jaxnorm.Quantize(jnp.int8, scale=0.25)
        >>> jaxnorm.layer_norm(jnp.array([1.0, 3.0]), quantize=int8).values.tolist()
        [-4, 4]
    """

    dtype: DTypeLike
    scale: ArrayLike | None = None
    rounding: Literal["even", "away"] = "even"
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        options = options_of(self)
        if self.bounds is not None:  # `jit` compares them, which it cannot do with an array.
            object.__setattr__(self, "bounds", (options.lowest, options.highest))


# The scale is the only leaf, so that a Quantize can be an argument of a jitted function.
jax.tree_util.register_dataclass(Quantize, ["scale"], ["dtype", "rounding", "bounds"])


class Quantized(NamedTuple):
    """`y ≈ values * scale`.

    Attributes:
        values: In the type that was asked for.
        scale: float32. The given scale, or each row's own with the normalised axes at size 1.
    """

    values: Array
    scale: Array


def options_of(quantize: Quantize) -> QuantizeOptions:
    if not isinstance(quantize, Quantize):
        raise TypeError(f"quantize must be a jaxnorm.Quantize or None, not {quantize!r}")
    try:
        dtype = jnp.dtype(quantize.dtype)
        least, most = _RANGES[dtype]
    except (KeyError, TypeError, ValueError):
        raise TypeError(
            f"Quantize's dtype must be int8, float8_e4m3fn or float8_e5m2, not {quantize.dtype!r}"
        ) from None
    roundings = tuple(ROUNDINGS) if dtype == jnp.int8 else ("even",)
    if not isinstance(quantize.rounding, str) or quantize.rounding not in roundings:
        raise ValueError(
            f"rounding must be one of {roundings} for {dtype}, not {quantize.rounding!r}"
        )

    bounds = (-most, most) if quantize.bounds is None else check.unwrap(quantize.bounds)
    if np.shape(bounds) != (2,):
        raise ValueError(f"bounds must be a pair (lowest, highest), not {bounds!r}")
    lowest, highest = (check.number(f"bounds for {dtype}", bound, least, most) for bound in bounds)
    if lowest >= highest or (quantize.scale is None and highest <= 0):
        raise ValueError(f"bounds must rise, and end above 0 unless a scale is given, not {bounds}")
    if dtype == jnp.int8 and not (lowest.is_integer() and highest.is_integer()):
        raise ValueError(f"bounds must be whole numbers for int8, not {bounds}")
    return QuantizeOptions(dtype, quantize.rounding, lowest, highest)


def scale_of(quantize: Quantize) -> Any:
    scale = check.unwrap(quantize.scale)
    if np.shape(scale) != ():
        raise ValueError(
            f"Quantize's scale must be a scalar or None, not of shape {np.shape(scale)}"
        )
    if scale is None or isinstance(scale, jax.Array):
        return scale
    single = np.finfo(np.float32)
    return np.float32(
        check.number("Quantize's scale", scale, float(single.smallest_normal), float(single.max))
    )
