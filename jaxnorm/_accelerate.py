"""Puts jaxnorm's layers behind the frameworks' own classes, and takes them out again."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax

from ._ops import arguments as check

if TYPE_CHECKING:
    from .layers._stock import Patch

_FRAMEWORK_OF = {"linen": "flax", "nnx": "flax", "haiku": "haiku", "equinox": "equinox"}


def _forward(*args: Any, _jaxnorm_call: Callable[..., Any], **kwargs: Any) -> Any:
    return _jaxnorm_call(*args, **kwargs)


@dataclasses.dataclass
class _Switch:
    """One function of a framework. It stays replaced while any call of `accelerate` holds it.

    The function itself gets new code. Rebinding its name would miss the references that exist
    already, as in `nn.remat(nn.LayerNorm)` or `jax.jit(layer.__call__)`.
    """

    patch: "Patch"
    holders: int = 0

    def hold(self) -> bool:
        """Returns whether anything changed, as does `release`."""
        self.holders += 1
        if self.holders > 1:
            return False
        function, original = self.patch.function, self.patch.original
        function.__wrapped__ = original  # For `inspect`.
        # Another thread may call it between any two of these steps.
        defaults = original.__kwdefaults__ or {}
        function.__kwdefaults__ = defaults | {"_jaxnorm_call": self.patch.replacement}
        function.__code__ = _forward.__code__
        return True

    def release(self) -> bool:
        self.holders -= 1
        if self.holders:
            return False
        function, original = self.patch.function, self.patch.original
        function.__code__ = original.__code__
        function.__kwdefaults__ = original.__kwdefaults__
        del function.__wrapped__
        return True


@functools.cache
def _switches_of(adapter: str) -> list[_Switch]:
    module = importlib.import_module(f"{__package__}.layers.{adapter}")
    return [*map(_Switch, module._PATCHES)]


def _installed_switches(dropout: bool) -> Iterator[_Switch]:
    def leave_out(what: str) -> None:
        warnings.warn(f"jaxnorm.accelerate() leaves out {what}", stacklevel=4)

    for adapter, framework in _FRAMEWORK_OF.items():
        if importlib.util.find_spec(framework) is None:
            continue
        try:
            switches = _switches_of(adapter)
        except (ImportError, AttributeError) as error:  # One that does not fit the installed JAX.
            leave_out(f"{adapter}, which fails to import: {error}")
            continue
        for switch in switches:
            patch = switch.patch
            if patch.op == "dropout" and not dropout:
                continue
            if patch.original is None or patch.original.__closure__:  # Its code must stay.
                leave_out(f"{patch.name} of {adapter}, which is not the function that it knows")
            else:
                yield switch


def _flip(flip: Callable[[_Switch], bool], switches: list[_Switch]) -> None:
    if sum(map(flip, switches)):
        jax.clear_caches()  # Whatever was traced so far has the other layers in it.


def accelerate(*, dropout: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Makes the stock norm layers of Flax, Haiku and Equinox run on jaxnorm, from now on.

    It imports each of these that is installed. Parameters, state and result types stay as they are,
    and layers and lifted classes that exist already are included. The change holds for the whole
    process. It empties JAX's caches, so functions under `jit` are traced again: call it once, at
    the start.

    Args:
        dropout: Whether to include dropout, whose masks then differ from the stock ones.

    Returns:
        A context manager that undoes this call on exit. Earlier calls stay in force.

    Examples:
        >>> from flax import linen as nn
        >>> with jaxnorm.accelerate():
        ...     jaxnorm.explain(nn.RMSNorm(use_scale=False).apply, {}, jnp.ones(8))[0].op
        'rms_norm'
    """
    dropout = check.flag("dropout", dropout)
    switches = [*_installed_switches(dropout)]
    _flip(_Switch.hold, switches)
    undo = contextlib.ExitStack()
    undo.callback(_flip, _Switch.release, switches)
    return undo
