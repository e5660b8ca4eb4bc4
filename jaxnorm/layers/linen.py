"""Flax Linen's norm layers and dropout, on jaxnorm.

The classes keep the stock names, from which Linen derives the parameters' paths.
"""

import dataclasses
import inspect
from typing import Any

import jax.numpy as jnp
from jax import Array

from .. import dropout
from . import _flax
from ._framework import (
    Activated,
    Activation,
    activate,
    activation_of,
    for_stock,
    importing,
    is_fixed_at,
    patch_of,
    result_type,
    why_stock_dropout,
)
from ._normalize import Output, absolute, moving_average, normalize_batch

with importing("flax"):
    from flax import linen as nn

__all__ = ["BatchNorm", "Dropout", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"]

# Taken before `accelerate` replaces them, and unwrapped, or Linen would record each call twice.
_STOCK = {name: inspect.unwrap(getattr(nn, name).__call__) for name in __all__}


def _declare_output(layer: Any, plan: _flax.Plan, x: Array) -> Output:
    shape = [x.shape[axis] for axis in plan.features]

    def declare(name: str) -> Array | None:
        if (name, plan.op) == ("bias", "rms_norm") or not getattr(layer, f"use_{name}"):
            return None
        value = layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        return value if layer.force_float32_reductions else jnp.asarray(value, layer.param_dtype)

    scale, bias = declare("scale"), declare("bias")
    return plan.output(layer, x, scale, bias, _flax.output_type(layer, x, scale, bias))


def _call(name: str, layer: Any, plan: _flax.Plan, x: Array, mask: Any) -> Array:
    x = jnp.asarray(x)
    # The choice comes first, because a parameter cannot be declared twice.
    if reason := plan.why_stock(layer, x, mask):
        y = _STOCK[name](layer, for_stock(x, plan.op, reason), mask=mask)
        return activate(y, activation_of(layer))
    return plan.run(layer, x, _declare_output(layer, plan, x))


class LayerNorm(nn.LayerNorm, Activated):
    """`flax.linen.LayerNorm`, with the `activation` of `jaxnorm.layer_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call("LayerNorm", self, _flax.plan_rows("layer_norm", self, x), x, mask)


class RMSNorm(nn.RMSNorm, Activated):
    """`flax.linen.RMSNorm`, with the `activation` of `jaxnorm.rms_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call("RMSNorm", self, _flax.plan_rows("rms_norm", self, x), x, mask)


class InstanceNorm(nn.InstanceNorm, Activated):
    """`flax.linen.InstanceNorm`, with the `activation` of `jaxnorm.instance_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call("InstanceNorm", self, _flax.plan_instances(self, x), x, mask)


def _count_groups(layer: Any, channels: int) -> int:
    count, size = layer.num_groups, layer.group_size
    if size is None:
        return count if isinstance(count, int) else 0
    return channels // size if count is None and channels % size == 0 else 0


class GroupNorm(nn.GroupNorm, Activated):
    """`flax.linen.GroupNorm`, with the `activation` of `jaxnorm.group_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        plan = _flax.plan_groups(self, x, _count_groups(self, x.shape[-1]))
        return _call("GroupNorm", self, plan, x, mask)


class BatchNorm(nn.BatchNorm, Activated):
    """`flax.linen.BatchNorm`, with the `activation` of `jaxnorm.batch_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        x = jnp.asarray(x)
        plan = _flax.plan_batch(self, x)
        if reason := plan.why_stock(self, x, None if frozen else mask):
            x = for_stock(x, plan.op, reason)
            y = _STOCK["BatchNorm"](self, x, use_running_average, mask=mask)
            return activate(y, activation_of(self))

        shape, forced = [x.shape[axis] for axis in plan.features], self.force_float32_reductions
        stored = jnp.float32 if forced else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, stored)
        var = self.variable("batch_stats", "var", jnp.ones, shape, stored)
        output = _declare_output(self, plan, x)
        if frozen:
            given = mean.value, var.value
            if not forced:
                given = jnp.asarray(mean.value, stored), jnp.asarray(var.value, stored)
            return normalize_batch(x, plan.axes, self.epsilon, output, given)[0]
        if self.is_initializing():  # Named axes need not exist yet.
            return normalize_batch(x, plan.axes, self.epsilon, output)[0]

        y, batch = normalize_batch(
            x, plan.axes, self.epsilon, output, None, self.axis_name, self.axis_index_groups
        )
        measured = result_type(_flax.output_type(self, x), jnp.float32 if forced else None)
        for running, new in zip((mean, var), batch, strict=True):
            running.value = moving_average(running.value, new.astype(measured), self.momentum)
        return y


class Dropout(nn.Dropout):
    """`flax.linen.Dropout`, with the mask of `jaxnorm.dropout_mask`."""

    @nn.compact
    def __call__(
        self, inputs: Any, deterministic: bool | None = None, rng: Array | None = None
    ) -> Array:
        is_off = nn.merge_param("deterministic", self.deterministic, deterministic)
        if is_off or is_fixed_at(self.rate, 0, 1):  # Nothing is drawn.
            return inputs if is_off else _STOCK["Dropout"](self, inputs, deterministic, rng)
        x = jnp.asarray(inputs)
        if reason := why_stock_dropout(x, self.rate, self.broadcast_dims):
            return _STOCK["Dropout"](self, for_stock(x, "dropout", reason), deterministic, rng)
        key = self.make_rng(self.rng_collection) if rng is None else rng
        shared = absolute(self.broadcast_dims, x.ndim)
        return dropout(x, rate=self.rate, key=key, broadcast_dims=shared)


_PATCHES = [patch_of(globals()[name]) for name in __all__]
