"""What every adapter needs to import a framework, extend its layers and hand calls back to it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ..primitives.record import note

Activation = str | Callable[[Array], Array] | None

INVALID = "the arguments are invalid"  # The framework then raises its own error.

_FLOATS = tuple(map(jnp.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": partial(jax.nn.gelu, approximate=False),
}


class Patch(NamedTuple):
    """An attribute that `accelerate` replaces."""

    owner: Any
    name: str
    replacement: Callable[..., Any]
    is_dropout: bool = False


def patch_of(layer: type) -> Patch:
    """Our layers' `__call__` uses no method or attribute that the stock layer lacks."""
    return Patch(layer.__bases__[0], "__call__", layer.__call__, layer.__name__ == "Dropout")


@contextlib.contextmanager
def importing(package: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"These layers need {package}. Install it with: pip install 'jaxnorm[{package}]'",
            name=package,
        ) from None


class Activated:
    """Marks our norm layers. A user's subclass of a stock one may have its own `activation`."""


def activation_of(layer: Any) -> Activation:
    return layer.activation if isinstance(layer, Activated) else None  # type: ignore[attr-defined]


def init_with_activation(stock: type) -> Callable[..., None]:
    """The stock constructor, with one more keyword."""
    stock_init = stock.__init__  # type: ignore[misc]

    def __init__(self: Any, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        self.activation = activation

    signature, own = inspect.signature(stock_init), inspect.signature(__init__)
    parameters = [*signature.parameters.values(), own.parameters["activation"]]
    parameters.sort(key=lambda parameter: parameter.kind)
    __init__.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return __init__


def activate(y: Array, activation: Activation) -> Array:
    """For results that no kernel wrote."""
    if isinstance(activation, str):
        if activation not in _ACTIVATIONS:
            raise ValueError(
                f"activation must be a function or one of {(*_ACTIVATIONS,)}, not {activation!r}"
            )
        activation = _ACTIVATIONS[activation]
    return y if activation is None else activation(y).astype(y.dtype)


def result_type(*operands: Any) -> np.dtype:
    """The usual promotion, whatever the user's setting. None stands for an absent operand."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(operand for operand in operands if operand is not None))


def why_unreadable(x: Array) -> str:
    whole = jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool
    return "" if whole or x.dtype in _FLOATS else f"no kernel reads {x.dtype}"


def why_stock_norm(x: Array, epsilon: Any, dtype: DTypeLike | None = None) -> str:
    """Why no norm function can take these arguments; empty if one can."""
    if isinstance(epsilon, jax.core.Tracer) or np.ndim(epsilon) or not 0 <= float(epsilon) < np.inf:
        return "epsilon is not a fixed number of 0 or more"
    if dtype is not None and jnp.dtype(dtype) not in _FLOATS:
        return why_unreadable(x) or f"no kernel writes {jnp.dtype(dtype)}"
    return why_unreadable(x)


def why_stock_dropout(x: Array, rate: Any, broadcast_dims: Any = ()) -> str:
    if np.ndim(rate):
        return "the rate is not a scalar"
    in_range = isinstance(rate, jax.core.Tracer) or 0 <= float(rate) <= 1
    valid = in_range and all(-x.ndim <= axis < x.ndim for axis in broadcast_dims)
    return why_unreadable(x) if valid else INVALID


def is_fixed_at(rate: Any, *values: float) -> bool:
    return not isinstance(rate, jax.core.Tracer) and not np.ndim(rate) and float(rate) in values


def for_stock(x: Array, op: str, reason: str) -> Array:
    """`x`, after telling `explain` that the framework's own code is about to work on it."""
    return note(x, op, f"the framework's own code, because {reason}")
