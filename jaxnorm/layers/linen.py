"""Flax Linen's norm layers and dropout, on jaxnorm.

The classes keep the stock names, from which Linen derives the parameters' paths.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import _flax
from ._framework import (
    MISSHAPEN,
    Activated,
    Activation,
    drop,
    importing,
    is_fixed_at,
    result_type,
    why_no_replicas,
    why_stock_dropout,
)
from ._normalize import Output, moving_average, normalize_batch
from ._stock import ForStock, leave_to_stock, patches_of, replaces

with importing("flax"):
    from flax import linen as nn

__all__ = ["BatchNorm", "Dropout", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"]


def _replaces(stock: type, op: str) -> Any:
    own = "" if op == "dropout" else "force_float32_reductions"
    return replaces(stock, op, f"{_flax.OPTIONS[op]} {own} parent name")


def _declare_output(layer: Any, plan: _flax.Plan, x: Array) -> Output:
    shape = [x.shape[axis] for axis in plan.features]

    def declare(name: str) -> Array | None:
        if (name, plan.op) == ("bias", "rms_norm") or not getattr(layer, f"use_{name}"):
            return None
        return layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)

    scale, bias = declare("scale"), declare("bias")
    counted = [  # Linen would round them to `param_dtype`. Only the result's type follows it.
        parameter if layer.force_float32_reductions else jnp.dtype(layer.param_dtype)
        for parameter in (scale, bias)
        if parameter is not None
    ]
    return plan.output(layer, x, scale, bias, _flax.output_type(layer, x, *counted))


def _call(layer: Any, plan: _flax.Plan, x: Array, mask: Any) -> Array:
    x = jnp.asarray(x)
    leave_to_stock(plan.why_stock(layer, x, mask))
    return plan.run(layer, x, _declare_output(layer, plan, x))


class LayerNorm(nn.LayerNorm, Activated):
    """`flax.linen.LayerNorm`, with the `activation` of `jaxnorm.layer_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    @_replaces(nn.LayerNorm, "layer_norm")
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call(self, _flax.plan_rows("layer_norm", self, x), x, mask)


class RMSNorm(nn.RMSNorm, Activated):
    """`flax.linen.RMSNorm`, with the `activation` of `jaxnorm.rms_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    @_replaces(nn.RMSNorm, "rms_norm")
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call(self, _flax.plan_rows("rms_norm", self, x), x, mask)


class InstanceNorm(nn.InstanceNorm, Activated):
    """`flax.linen.InstanceNorm`, with the `activation` of `jaxnorm.instance_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    @_replaces(nn.InstanceNorm, "instance_norm")
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call(self, _flax.plan_instances(self, x), x, mask)


def _count_groups(layer: Any, channels: int) -> int:
    count, size = layer.num_groups, layer.group_size
    if size is None:
        return count if isinstance(count, int) else 0
    return channels // size if count is None and channels % size == 0 else 0


class GroupNorm(nn.GroupNorm, Activated):
    """`flax.linen.GroupNorm`, with the `activation` of `jaxnorm.group_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    @_replaces(nn.GroupNorm, "group_norm")
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        plan = _flax.plan_groups(self, x, _count_groups(self, x.shape[-1]))
        return _call(self, plan, x, mask)


class BatchNorm(nn.BatchNorm, Activated):
    """`flax.linen.BatchNorm`, with the `activation` of `jaxnorm.batch_norm`."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    @_replaces(nn.BatchNorm, "batch_norm")
    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        x = jnp.asarray(x)
        plan = _flax.plan_batch(self, x)
        leave_to_stock(plan.why_stock(self, x, None if frozen else mask))
        shape = tuple(x.shape[axis] for axis in plan.features)
        existing: list[Any] = [self.get_variable("batch_stats", name) for name in ("mean", "var")]
        if any(jnp.shape(leaf) != shape for leaf in jax.tree.leaves(existing)):
            raise ForStock(MISSHAPEN)
        updates = not frozen and not self.is_initializing()  # Named axes need not exist before.
        replicas = (self.axis_name, self.axis_index_groups) if updates else (None, None)
        leave_to_stock(why_no_replicas(*replicas))

        forced = self.force_float32_reductions
        stored = jnp.float32 if forced else self.param_dtype
        mean = self.variable("batch_stats", "mean", partial(jnp.zeros, dtype=stored), [*shape])
        var = self.variable("batch_stats", "var", partial(jnp.ones, dtype=stored), [*shape])
        output = _declare_output(self, plan, x)
        given = (mean.value, var.value) if frozen else None
        y, batch = normalize_batch(x, plan.axes, self.epsilon, output, given, *replicas)
        if updates:
            measured = result_type(_flax.output_type(self, x), jnp.float32 if forced else None)
            for running, new in zip((mean, var), batch, strict=True):
                old = running.value
                dtype = result_type(old, measured, self.momentum)
                running.value = moving_average(old, new, self.momentum).astype(dtype)
        return y


class Dropout(nn.Dropout):
    """`flax.linen.Dropout`, with the mask of `jaxnorm.dropout_mask`."""

    @nn.compact
    @_replaces(nn.Dropout, "dropout")
    def __call__(
        self, inputs: Any, deterministic: bool | None = None, rng: Array | None = None
    ) -> Array:
        is_off = nn.merge_param("deterministic", self.deterministic, deterministic)
        if is_off:
            return inputs
        if is_fixed_at(self.rate, 0, 1):  # Nothing is drawn.
            raise ForStock
        x = jnp.asarray(inputs)
        leave_to_stock(why_stock_dropout(x, self.rate, self.broadcast_dims))
        key = self.make_rng(self.rng_collection) if rng is None else rng
        return drop(x, self.rate, key, self.broadcast_dims, promotes=False)


_PATCHES = patches_of(*(globals()[name] for name in __all__))
