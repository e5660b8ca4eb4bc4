"""Checks of the arguments that several public functions share.

An error names the argument, what came and what fits. The functions of the first group run before
`jit` and give hashable values; those of the second run while tracing.
"""

import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ..primitives.axes import arithmetic_type
from .activation import ACTIVATIONS, name_of

Implementation = Literal["native", "xla"] | None
Axis = int | Sequence[int]
Activation = str | Callable[[Array], Array] | None

FLOATS = tuple(map(jnp.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def unwrap(value: Any) -> Any:
    """The array of an object with `__jax_array__`, such as `nnx.Param`. Else the value itself."""
    convert = getattr(value, "__jax_array__", None)
    return value if convert is None else convert()


def chosen_implementation(implementation: Implementation) -> Implementation:
    if implementation is None:
        name, chosen = "JAXNORM_IMPLEMENTATION", os.environ.get("JAXNORM_IMPLEMENTATION") or None
    else:
        name, chosen = "implementation", implementation
    if chosen is not None and not (isinstance(chosen, str) and chosen in ("native", "xla")):
        raise ValueError(f"{name} must be 'native', 'xla' or left out, not {chosen!r}")
    return cast(Implementation, chosen)


def number(name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf) -> float:
    """A finite number that is known while tracing."""
    if type(value) is int and abs(value) < 2**63:
        value = float(value)
    elif type(value) is not float:
        value = unwrap(value)
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} must be a number, not a traced value: make it static")
        if np.ndim(value) or not _is_real(np.asarray(value).dtype):
            raise TypeError(f"{name} must be a real number, not {value!r}")
        value = float(value)
    if not (lowest <= value <= highest and math.isfinite(value)):
        raise ValueError(
            f"{name} must be a finite number in [{lowest:g}, {highest:g}], not {value}"
        )
    return value


def scalar(
    name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf
) -> tuple[float | None, Array | None]:
    """The number if it is known, and the JAX array if it came as one.

    An array stays an operand, or each step of a schedule would be compiled anew.
    """
    if type(value) is float:
        return number(name, value, lowest, highest), None
    value = unwrap(value)
    if shape := np.shape(value):
        raise ValueError(f"{name} must be a scalar, not of shape {shape}")
    if isinstance(value, jax.core.Tracer):
        return None, cast(Array, value)
    return number(name, value, lowest, highest), value if isinstance(value, Array) else None


def soft_cap(value: Any) -> float | None:
    cap = None if value is None else number("soft_cap", value)
    if cap is not None and cap <= 0:
        raise ValueError(f"soft_cap must be above 0, or None, not {cap}")
    return cap


def integer(name: str, value: Any) -> int:
    try:
        return value if type(value) is int else operator.index(unwrap(value))
    except TypeError:
        raise TypeError(f"{name} must be an int, not {value!r}") from None


def _items(value: Any) -> Sequence[Any]:
    """Those of a sequence or an array. Anything else is a single item."""
    value = unwrap(value)
    if isinstance(value, (tuple, Sequence)):  # The first test is much quicker.
        return value
    return [*value] if np.ndim(value) else [value]


def integers(name: str, value: Axis) -> tuple[int, ...]:
    if type(value) is int:
        return (value,)
    try:
        return tuple(map(operator.index, _items(value)))
    except TypeError:
        raise TypeError(f"{name} must be an int or a tuple of ints, not {value!r}") from None


def sizes(name: str, value: Any) -> tuple[Any, ...]:
    """A shape, whose sizes may be symbolic."""
    is_symbolic = jax.export.is_symbolic_dim
    items = [value] if is_symbolic(value) else _items(value)
    shape = tuple(
        size if is_symbolic(size) else integer(f"a size in {name}", size) for size in items
    )
    if any(not is_symbolic(size) and size < 0 for size in shape):
        raise ValueError(f"{name} must have no negative size, not {value!r}")
    return shape


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    value = unwrap(value)
    if shape := np.shape(value):
        raise TypeError(f"{name} must be True or False, not an array of shape {shape}")
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be True or False, not a traced value: make it static")
    return bool(value)


def split_activation(activation: Activation) -> tuple[str | None, Callable[[Array], Array] | None]:
    """The name of an activation that the kernels have, or else the function to apply after them."""
    if activation is None or isinstance(activation, str):
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"activation must be a function or one of {tuple(ACTIVATIONS)}, not {activation!r}"
            )
        return activation, None
    if not callable(activation):
        raise TypeError(f"activation must be a name, a function or None, not {activation!r}")
    name = name_of(activation)
    return (name, None) if name else (None, activation)


def float_type(dtype: DTypeLike | None) -> str | None:
    """The type's name. NumPy's float64 equals None, so `jit`'s cache would confuse the two."""
    if dtype is None:
        return None
    try:
        if not isinstance(dtype, Array) and (wanted := jnp.dtype(dtype)) in FLOATS:
            return jax.dtypes.canonicalize_dtype(wanted).name
    except (TypeError, ValueError):
        pass
    raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype!r}")


def _is_real(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def require_array(name: str, value: Any) -> None:
    # Apart, because jax 0.10 counts a tracer as an Array but not as a member of the union.
    if not isinstance(value, Array) and not isinstance(value, ArrayLike):  # type: ignore[arg-type]
        raise TypeError(f"{name} must be an array, not {type(value).__name__}")


def real_array(name: str, value: ArrayLike) -> Array:
    value = unwrap(value)
    require_array(name, value)
    array = jnp.asarray(value)
    if not _is_real(array.dtype):
        raise TypeError(f"{name} must hold floats or integers, not {array.dtype}")
    return array


def floats(name: str, value: ArrayLike) -> Array:
    """An array in one of the four float types. Integers are promoted as `jax.numpy` does."""
    array = real_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(jnp.float64 if array.dtype.itemsize == 8 else jnp.float32)
    if array.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {array.dtype}")
    return lax.convert_element_type(array, array.dtype)  # No longer weakly typed.


def is_computed_like(dtype: np.dtype, x: Array) -> bool:
    """Whether a kernel that works on `x` can read and write this type."""
    return dtype in FLOATS and arithmetic_type(dtype) == arithmetic_type(x.dtype)


def written_type(dtype: DTypeLike | None, x: Array) -> np.dtype:
    """What a kernel that works on `x` writes, for a result of the type `dtype` or else x's."""
    wanted = jnp.dtype(dtype or x.dtype)
    return wanted if is_computed_like(wanted, x) else arithmetic_type(x.dtype)


def readable(array: Array, x: Array) -> Array:
    """`array`, in a type that a kernel which works on `x` can read."""
    dtype = array.dtype if is_computed_like(array.dtype, x) else arithmetic_type(x.dtype)
    return lax.convert_element_type(array, dtype)


def negative_axes(name: str, axes: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Sorted, and counted from the end, so that `vmap` leaves them as they are."""
    rank = len(shape)
    for axis in axes:
        if not -rank <= axis < rank:
            raise ValueError(f"{name} {axis} is out of range for the shape {shape}")
    negative = sorted(axis % rank - rank for axis in axes)
    if len(set(negative)) < len(negative):
        raise ValueError(f"{name} {axes} must name each axis of the shape {shape} at most once")
    return tuple(negative)


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def rows_of(name: str, value: ArrayLike) -> Array:
    """Floats with a last axis to normalise."""
    array = floats(name, value)
    if not array.ndim:
        raise ValueError(f"{name} must have at least one axis, but is a scalar")
    return array


def like_x(name: str, value: ArrayLike, x: Array) -> Array:
    array = floats(name, value)
    if array.shape != x.shape:
        raise ValueError(f"{name} has the shape {array.shape}, but must have x's shape {x.shape}")
    return array


def parameter(name: str, value: ArrayLike | None, x: Array, axes: tuple[int, ...]) -> Array | None:
    """An array with the shape of `x`'s `axes`, or that broadcasts against `x`, at `x`'s rank."""
    if value is None:
        return None
    array = readable(real_array(name, value), x)
    own_shape = tuple(x.shape[axis] for axis in axes)
    if array.shape == own_shape:
        return lax.expand_dims(array, [i for i in range(x.ndim) if i - x.ndim not in axes])
    return at_rank_of(name, array, x, f"have the shape {own_shape} or " if axes else "")


def at_rank_of(name: str, array: Array, x: Array, either: str = "") -> Array:
    """An array that broadcasts against `x`. `either` describes what else would have fitted."""
    if not broadcasts_to(array.shape, x.shape):
        raise ValueError(
            f"{name} has the shape {array.shape}, but must {either}broadcast to x's shape {x.shape}"
        )
    return lax.expand_dims(array, range(x.ndim - array.ndim))
