"""Rules for `checkify` and `jet`, which have no public way to add one.

Where their internals have changed, a call goes unchecked, or `jet` raises an error of its own.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .compat import Primitive
from .imports import when_imported

_CHECKIFY, _JET = "jax._src.checkify", "jax.experimental.jet"
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _extend(name: str, extension: Callable[[Any], None]) -> None:
    """Not at a call's tracing: `jit` may have cached that before the module was imported."""

    def unless_changed(module: Any) -> None:
        with contextlib.suppress(ImportError, AttributeError):
            extension(module)

    when_imported(name, unless_changed)


def register(primitive: Primitive, plain: Callable[..., Sequence[Array]]) -> None:
    """For a primitive that means `plain(call, *operands)`."""

    def check_results(checkify: Any) -> None:
        checkify.error_checks[primitive] = partial(checkify.nan_error_check, primitive)

    def expand_definition(jet: Any) -> None:
        jet.jet_rules[primitive] = partial(_taylor_series, jet, plain)

    _extend(_CHECKIFY, check_results)
    _extend(_JET, expand_definition)


def register_linear(primitive: Primitive) -> None:
    _extend(_JET, lambda jet: jet.deflinear(primitive))


def _taylor_series(
    jet: Any, plain: Callable[..., Any], primals: Sequence[Any], series: Sequence[Any], call: Any
) -> Any:
    floats = [i for i, primal in enumerate(primals) if jnp.issubdtype(primal.dtype, jnp.floating)]

    def of_floats(*arrays: Array) -> Any:
        given = dict(zip(floats, arrays, strict=True))
        return plain(call, *(given.get(i, primal) for i, primal in enumerate(primals)))

    return jet.jet2(of_floats, [primals[i] for i in floats], [series[i] for i in floats])


def _complete(jet: Any) -> None:
    """Adds what jet lacks for jaxnorm's functions. Without it, each case is an error."""
    from jax._src.random.prng import random_unwrap_p

    for linear in (lax.reduce_precision_p, lax.optimization_barrier_p):
        jet.jet_rules.setdefault(linear, partial(jet.linear_prop, linear))
    jet.jet_rules.setdefault(random_unwrap_p, partial(jet.zero_prop, random_unwrap_p))
    if jax.__version_info__ < (0, 12):  # Its rule for `min` does not broadcast.
        minimum = jet.jet_rules[lax.min_p]
        jet.jet_rules[lax.min_p] = lambda primals, series: minimum(
            jnp.broadcast_arrays(*primals), [*zip(*map(jnp.broadcast_arrays, *series), strict=True)]
        )
    stock, set_current_trace = jet.JetTrace.process_custom_jvp_call, jet.core.set_current_trace

    # jet calls a custom_jvp function outside its own trace, and so raises UnexpectedTracerError.
    # It also ignores the rule, which is known to be harmless only for ours.
    def process(trace: Any, primitive: Any, function: Any, *rest: Any, **keywords: Any) -> Any:
        is_ours = (function.debug_info.func_filename or "").startswith(_PACKAGE)
        with set_current_trace(trace) if is_ours else contextlib.nullcontext():
            return stock(trace, primitive, function, *rest, **keywords)

    jet.JetTrace.process_custom_jvp_call = process


_extend(_JET, _complete)
