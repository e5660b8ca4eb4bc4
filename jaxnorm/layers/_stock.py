"""Ties each of our layers to the framework's own code, which takes the calls that ours cannot."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..primitives.record import note
from ._framework import activate, activation_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


class ForStock(Exception):
    """Hands a call to the framework. Raise it before declaring parameters or changing state.

    `explain` shows the reason. A call that has no work for a kernel needs none.
    """

    def __init__(self, reason: str = "") -> None:
        self.reason = reason


def leave_to_stock(reason: str) -> None:
    """Does nothing if the reason is empty."""
    if reason:
        raise ForStock(reason)


class Patch(NamedTuple):
    """A function of a framework, and what `accelerate` makes it do."""

    name: str
    op: str
    function: Any  # Without its decorators.
    original: Any  # A copy, which `accelerate` leaves alone. None if someone else replaced it.
    replacement: Callable[..., Any]


def _copy(function: Any) -> Any:
    parts = function.__globals__, function.__name__, function.__defaults__, function.__closure__
    copy = types.FunctionType(function.__code__, *parts)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy


def _arguments(function: Callable[..., Any]) -> list[str]:
    return [*inspect.signature(function).parameters]


def replaces(stock: Any, op: str, options: str = "") -> Callable[[_Function], _Function]:
    """Decorates our version of a stock function, or of a stock class's `__call__`.

    `options` names the constructor's arguments that ours accounts for. If the installed framework
    has any other, there or in the call, nothing says what it means, so every call is the stock one.
    """
    is_class = isinstance(stock, type)
    name = f"{stock.__name__}.__call__" if is_class else stock.__name__
    # Unwrapped, or Linen and Haiku would record each call twice.
    function = inspect.unwrap(stock.__call__ if is_class else stock)
    original = _copy(function) if getattr(function, "__qualname__", "") == name else None
    new_options = {*_arguments(stock.__init__)[1:]} - {*options.split()} if is_class else set()

    def decorate(ours: _Function) -> _Function:
        taken = _arguments(ours)
        unknown = ", ".join(sorted(new_options | ({*_arguments(function)} - {*taken})))
        obstacle = unknown and f"jaxnorm does not know the option {unknown}"
        obstacle = obstacle if original else f"another library has replaced {name}"
        keyword = "x" if "x" in taken else "inputs"
        position = taken.index(keyword)

        @functools.wraps(ours)
        def call(*positional: Any, **kwargs: Any) -> Any:
            args = [*positional]
            holder, key = cast(
                tuple[Any, Any], (args, position) if position < len(args) else (kwargs, keyword)
            )
            x = holder[key] if holder is args else kwargs.get(key)
            if isinstance(x, (Array, np.ndarray, np.generic)) or hasattr(x, "__jax_array__"):
                try:
                    leave_to_stock(obstacle)
                    return ours(*args, **kwargs)
                except ForStock as refusal:
                    if refusal.reason:
                        reason = f"the framework's own code, because {refusal.reason}"
                        holder[key] = note(jnp.asarray(x), op, reason)
            result = (original or function)(*args, **kwargs)
            activation = activation_of(args[0]) if is_class else None
            if activation is not None and isinstance(result, tuple):  # With Equinox's state.
                return activate(result[0], activation), *result[1:]
            return activate(result, activation)

        call.patch = Patch(name, op, function, original, call)  # type: ignore[attr-defined]
        return cast(_Function, call)

    return decorate


def patches_of(*layers: Any) -> list[Patch]:
    """Our `__call__`s use no method or attribute that the stock layers lack."""
    return [cast(Any, each.__call__ if isinstance(each, type) else each).patch for each in layers]
