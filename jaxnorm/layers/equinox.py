"""Equinox's norm layers and dropout, on jaxnorm.

Each layer sees one example. Under `vmap` the batch is still one call of each kernel.
"""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import dropout
from ._framework import (
    INVALID,
    Activated,
    Activation,
    activate,
    activation_of,
    for_stock,
    importing,
    init_with_activation,
    is_fixed_at,
    patch_of,
    result_type,
    why_stock_dropout,
    why_stock_norm,
)
from ._normalize import (
    Output,
    moving_average,
    normalize,
    normalize_batch,
    normalize_groups,
    shape_along,
)

with importing("equinox"):
    import equinox as eqx

__all__ = ["BatchNorm", "Dropout", "GroupNorm", "LayerNorm", "RMSNorm"]

# Taken before `accelerate` replaces them.
_STOCK = {name: getattr(eqx.nn, name).__call__ for name in __all__}
_NO_STATE = inspect.signature(_STOCK["LayerNorm"]).parameters["state"].default


def _with_state(y: Array, state: Any) -> Any:
    return y if state is _NO_STATE else (y, state)


def _output(layer: Any, dtype: Any) -> Output:
    return Output(layer.weight, layer.bias, dtype, activation_of(layer))


def _channel_output(layer: Any, x: Array, dtype: Any) -> Output:
    return _output(layer, dtype).map(lambda p: p.reshape(-1, *shape_along((), x)[1:]))


def _why_stock(layer: Any, x: Array) -> str:
    if any(map(jnp.iscomplexobj, _output(layer, x.dtype).parameters())):
        return "the parameters are complex"
    return why_stock_norm(x, layer.eps, x.dtype)


def _norm_of_all(name: str, op: str, layer: Any, x: Array) -> Array:
    x = jnp.asarray(x)
    if reason := _why_stock(layer, x) if x.shape == layer.shape else INVALID:
        return activate(_STOCK[name](layer, for_stock(x, op, reason)), activation_of(layer))
    axes = tuple(range(x.ndim))
    return normalize(x, axes, layer.eps, _output(layer, x.dtype), op == "layer_norm")


class LayerNorm(eqx.nn.LayerNorm, Activated):
    """`equinox.nn.LayerNorm`, with the `activation` of `jaxnorm.layer_norm`."""

    activation: Activation = eqx.field(static=True)
    __init__ = init_with_activation(eqx.nn.LayerNorm)

    @jax.named_scope("eqx.nn.LayerNorm")
    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        return _with_state(_norm_of_all("LayerNorm", "layer_norm", self, x), state)


class RMSNorm(eqx.nn.RMSNorm, Activated):
    """`equinox.nn.RMSNorm`, with the `activation` of `jaxnorm.rms_norm`."""

    activation: Activation = eqx.field(static=True)
    __init__ = init_with_activation(eqx.nn.RMSNorm)

    @jax.named_scope("eqx.nn.RMSNorm")
    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        return _with_state(_norm_of_all("RMSNorm", "rms_norm", self, x), state)


class GroupNorm(eqx.nn.GroupNorm, Activated):
    """`equinox.nn.GroupNorm`, with the `activation` of `jaxnorm.group_norm`."""

    activation: Activation = eqx.field(static=True)
    __init__ = init_with_activation(eqx.nn.GroupNorm)

    @jax.named_scope("eqx.nn.GroupNorm")
    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        x = jnp.asarray(x)
        if reason := INVALID if x.shape[0] % self.groups else _why_stock(self, x):
            y = _STOCK["GroupNorm"](self, for_stock(x, "group_norm", reason))
            return _with_state(activate(y, activation_of(self)), state)
        axes, output = tuple(range(1, x.ndim + 1)), _channel_output(self, x, x.dtype)
        return _with_state(normalize_groups(x, 0, self.groups, axes, self.eps, output), state)


def _batch_norm(layer: Any, x: Array, given: Any = None) -> tuple[Array, tuple[Array, Array]]:
    dtype = result_type(x, layer.weight, layer.bias, *(given or ()), 1.0)
    axes, output = tuple(range(1, x.ndim)), _channel_output(layer, x, dtype)
    return normalize_batch(x, axes, layer.eps, output, given, layer.axis_name)


def _averaged(layer: Any, running: Any, batch: Any) -> tuple[Array, ...]:
    pairs = zip(running, batch, strict=True)
    return tuple(moving_average(old, new, layer.momentum).astype(old.dtype) for old, new in pairs)


def _in_ema_mode(layer: Any, x: Array, state: Any, inference: bool) -> tuple[Array, Any]:
    """Training too normalises with the running averages, once they include this batch."""
    running = state.get(layer.ema_state_index)
    if not inference:
        is_first = state.get(layer.ema_first_time_index)
        _, batch = _batch_norm(layer, x)  # Under `jit`, the unused result is not computed.
        running = tuple(
            jnp.where(is_first, new.astype(average.dtype), average)
            for new, average in zip(batch, _averaged(layer, running, batch), strict=True)
        )
        state = state.set(layer.ema_first_time_index, jnp.array(False))
        state = state.set(layer.ema_state_index, running)
    return _batch_norm(layer, x, running)[0], state


def _in_batch_mode(layer: Any, x: Array, state: Any, inference: bool) -> tuple[Array, Any]:
    steps, sums = state.get(layer.batch_counter), state.get(layer.batch_state_index)
    if inference:
        with jax.numpy_dtype_promotion("standard"):
            total_weight = jnp.where(steps > 0, 1 - layer.momentum**steps, 1)
            debiased = tuple(value / total_weight for value in sums)
        return _batch_norm(layer, x, debiased)[0], state
    y, batch = _batch_norm(layer, x)
    state = state.set(layer.batch_counter, steps + 1)
    return y, state.set(layer.batch_state_index, _averaged(layer, sums, batch))


class BatchNorm(eqx.nn.BatchNorm, Activated):
    """`equinox.nn.BatchNorm`, with the `activation` of `jaxnorm.batch_norm`."""

    activation: Activation = eqx.field(static=True)
    __init__ = init_with_activation(eqx.nn.BatchNorm)

    @jax.named_scope("eqx.nn.BatchNorm")
    def __call__(
        self,
        x: Array,
        state: eqx.nn.State,
        *,
        key: Array | None = None,
        inference: bool | None = None,
    ) -> tuple[Array, eqx.nn.State]:
        x = jnp.asarray(x)
        inference = self.inference if inference is None else inference
        if reason := _why_stock(self, x) if x.shape[:1] == (self.input_size,) else INVALID:
            x = for_stock(x, "batch_norm", reason)
            y, state = _STOCK["BatchNorm"](self, x, state, inference=inference)
            return activate(y, activation_of(self)), state
        return (_in_ema_mode if self.mode == "ema" else _in_batch_mode)(self, x, state, inference)


class Dropout(eqx.nn.Dropout):
    """`equinox.nn.Dropout`, with the mask of `jaxnorm.dropout_mask`."""

    @jax.named_scope("eqx.nn.Dropout")
    def __call__(
        self,
        x: Array,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        deterministic: bool | None = None,
    ) -> Array:
        if deterministic is not None:  # The deprecated name. Equinox warns of it.
            _STOCK["Dropout"](self, x, deterministic=True)
            inference = deterministic
        inference = self.inference if inference is None else inference
        if inference or key is None:  # Equinox draws nothing or raises an error.
            return _STOCK["Dropout"](self, x, inference=inference)
        if is_fixed_at(self.p, 0):
            return x
        x = jnp.asarray(x)
        if reason := why_stock_dropout(x, self.p):
            x = for_stock(x, "dropout", reason)
            return _STOCK["Dropout"](self, x, key=key, inference=False)
        y = dropout(x, rate=self.p, key=key)
        return y.astype(result_type(y, self.p))


_PATCHES = [patch_of(globals()[name]) for name in __all__]
