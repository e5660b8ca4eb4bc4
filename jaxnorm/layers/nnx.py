"""Flax NNX's norm layers and dropout, on jaxnorm."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from . import _flax
from ._framework import (
    MISSHAPEN,
    Activated,
    drop,
    importing,
    init_with_activation,
    is_fixed_at,
    why_no_replicas,
    why_stock_dropout,
    why_unreadable,
)
from ._normalize import Output, moving_average, normalize_batch
from ._stock import ForStock, leave_to_stock, patches_of, replaces

with importing("flax"):
    from flax import nnx
    from flax.nnx.nn.dtypes import promote_dtype

__all__ = ["BatchNorm", "Dropout", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"]


def _replaces(stock: type, op: str) -> Any:
    own = "" if op == "dropout" else "num_features promote_dtype scale_metadata bias_metadata"
    return replaces(stock, op, f"{_flax.OPTIONS[op]} {own} rngs")


def _promote(
    layer: Any, plan: _flax.Plan, x: Array, *statistics: Array
) -> tuple[Array, Output, Any]:
    """x, the output and the statistics, after the layer's `promote_dtype`."""
    variables = [layer.scale] if plan.op == "rms_norm" else [layer.scale, layer.bias]
    small = (*statistics, *(None if v is None else v[...] for v in variables))
    if layer.promote_dtype is promote_dtype:
        # It decides the result's type alone. The kernel reads each operand unrounded.
        dtype = _flax.output_type(layer, x, *small)
    else:
        x, *promoted = layer.promote_dtype((x, *small), dtype=layer.dtype)
        leave_to_stock(why_unreadable(x))
        small = tuple(promoted)
        dtype = _flax.output_type(layer, x, *small[len(statistics) :])
    scale, bias, *_ = *small[len(statistics) :], None
    return x, plan.output(layer, x, scale, bias, dtype), small[: len(statistics)]


def _call(layer: Any, plan: _flax.Plan, x: Array, mask: Any) -> Array:
    x = jnp.asarray(x)
    leave_to_stock(plan.why_stock(layer, x, mask))
    x, output, _ = _promote(layer, plan, x)
    return plan.run(layer, x, output)


class LayerNorm(nnx.LayerNorm, Activated):
    """`flax.nnx.LayerNorm`, with the `activation` of `jaxnorm.layer_norm`."""

    __init__ = init_with_activation(nnx.LayerNorm)

    @_replaces(nnx.LayerNorm, "layer_norm")
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call(self, _flax.plan_rows("layer_norm", self, x), x, mask)


class RMSNorm(nnx.RMSNorm, Activated):
    """`flax.nnx.RMSNorm`, with the `activation` of `jaxnorm.rms_norm`."""

    __init__ = init_with_activation(nnx.RMSNorm)

    @_replaces(nnx.RMSNorm, "rms_norm")
    def __call__(self, x: Any, mask: Array | None = None) -> Array:
        return _call(self, _flax.plan_rows("rms_norm", self, x), x, mask)


class InstanceNorm(nnx.InstanceNorm, Activated):
    """`flax.nnx.InstanceNorm`, with the `activation` of `jaxnorm.instance_norm`."""

    __init__ = init_with_activation(nnx.InstanceNorm)

    @_replaces(nnx.InstanceNorm, "instance_norm")
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call(self, _flax.plan_instances(self, x), x, mask)


class GroupNorm(nnx.GroupNorm, Activated):
    """`flax.nnx.GroupNorm`, with the `activation` of `jaxnorm.group_norm`."""

    __init__ = init_with_activation(nnx.GroupNorm)

    @_replaces(nnx.GroupNorm, "group_norm")
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        fits = x.shape[-1] == self.num_groups * self.group_size
        plan = _flax.plan_groups(self, x, self.num_groups if fits else 0)
        if self.feature_axis not in (-1, x.ndim - 1):
            plan = plan._replace(obstacle="the parameters do not lie along the last axis")
        # NNX repeats the statistics along their axis 1, whether or not the groups lie there. A
        # model that was trained so depends on it.
        if x.ndim - len(plan.axes) > 1 and 1 not in (self.num_groups, self.group_size):
            plan = plan._replace(obstacle="NNX mixes up the groups when it keeps several axes")
        return _call(self, plan, x, mask)


class BatchNorm(nnx.BatchNorm, Activated):
    """`flax.nnx.BatchNorm`, with the `activation` of `jaxnorm.batch_norm`."""

    __init__ = init_with_activation(nnx.BatchNorm)

    @_replaces(nnx.BatchNorm, "batch_norm")
    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen is None:  # NNX has the error for it.
            raise ForStock
        x = jnp.asarray(x)
        plan = _flax.plan_batch(self, x)
        leave_to_stock(plan.why_stock(self, x, None if frozen else mask))
        running = self.mean[...], self.var[...]
        if any(old.size != math.prod(x.shape[axis] for axis in plan.features) for old in running):
            raise ForStock(MISSHAPEN)
        replicas = (None, None) if frozen else (self.axis_name, self.axis_index_groups)
        leave_to_stock(why_no_replicas(*replicas))

        x, output, given = _promote(self, plan, x, *running)
        y, batch = normalize_batch(
            x, plan.axes, self.epsilon, output, given if frozen else None, *replicas
        )
        if not frozen:
            for variable, old, new in zip((self.mean, self.var), running, batch, strict=True):
                average = moving_average(old, new, self.momentum).astype(old.dtype)
                variable[...] = lax.stop_gradient(average)
        return y


class Dropout(nnx.Dropout):
    """`flax.nnx.Dropout`, with the mask of `jaxnorm.dropout_mask`."""

    @_replaces(nnx.Dropout, "dropout")
    def __call__(
        self,
        inputs: Any,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    ) -> Array:
        is_off = self.deterministic if deterministic is None else deterministic
        if is_off:
            return inputs
        source = self.rngs if rngs is None else rngs
        complete = is_off is not None and isinstance(source, (nnx.Rngs, nnx.RngStream, Array))
        if not complete or is_fixed_at(self.rate, 0, 1):  # NNX raises an error or draws nothing.
            raise ForStock
        x = jnp.asarray(inputs)
        leave_to_stock(why_stock_dropout(x, self.rate, self.broadcast_dims))
        stream = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
        key = stream() if isinstance(stream, nnx.RngStream) else stream
        return drop(x, self.rate, key, self.broadcast_dims, promotes=False)


_PATCHES = patches_of(*(globals()[name] for name in __all__))
