"""Puts jaxnorm's layers behind the frameworks' own classes, and takes them out again."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from . import _arguments as check

_FRAMEWORK_OF = {"linen": "flax", "nnx": "flax", "haiku": "haiku", "equinox": "equinox"}


@dataclasses.dataclass
class _Switch:
    """One attribute of a framework. It stays replaced while any call of `accelerate` holds it."""

    owner: Any
    name: str
    replacement: Callable[..., Any]
    is_dropout: bool
    holders: int = 0
    stock: Any = None

    def hold(self) -> bool:
        """Returns whether anything changed, as does `release`."""
        self.holders += 1
        if self.holders > 1:
            return False
        self.stock = stock = vars(self.owner)[self.name]

        # Linen's lifted classes keep the method that they find, and must be undone with the rest.
        @functools.wraps(stock)
        def switched(*args: Any, **kwargs: Any) -> Any:
            return (self.replacement if self.holders else stock)(*args, **kwargs)

        setattr(self.owner, self.name, switched)
        return True

    def release(self) -> bool:
        self.holders -= 1
        if not self.holders:
            setattr(self.owner, self.name, self.stock)
        return not self.holders


@functools.cache
def _switches_of(adapter: str) -> list[_Switch]:
    module = importlib.import_module(f"{__package__}.layers.{adapter}")
    return [_Switch(*patch) for patch in module._PATCHES]


def _installed_switches() -> Iterator[_Switch]:
    for adapter, framework in _FRAMEWORK_OF.items():
        if importlib.util.find_spec(framework) is None:
            continue
        try:
            yield from _switches_of(adapter)
        except (ImportError, AttributeError) as error:  # One that does not fit the installed JAX.
            warnings.warn(
                f"jaxnorm.accelerate() leaves out {adapter}, which fails to import: {error}",
                stacklevel=3,
            )


def _flip(flip: Callable[[_Switch], bool], switches: list[_Switch]) -> None:
    if sum(map(flip, switches)):
        jax.clear_caches()  # Whatever was traced so far has the other layers in it.


def accelerate(*, dropout: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Makes the stock norm layers of Flax, Haiku and Equinox run on jaxnorm, from now on.

    It imports each of these that is installed. Parameters, state and result types stay as they are,
    and layers that exist already are included. The change holds for the whole process. It empties
    JAX's caches, so functions under `jit` are traced again: call it once, at the start.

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
    switches = [switch for switch in _installed_switches() if dropout or not switch.is_dropout]
    _flip(_Switch.hold, switches)
    undo = contextlib.ExitStack()
    undo.callback(_flip, _Switch.release, switches)
    return undo
