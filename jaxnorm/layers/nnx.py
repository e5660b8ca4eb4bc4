"""Flax NNX's norm layers and dropout, on jaxnorm."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import dropout
from . import _flax
from ._framework import (
    Activated,
    activate,
    activation_of,
    for_stock,
    importing,
    init_with_activation,
    is_fixed_at,
    patch_of,
    why_stock_dropout,
)
from ._normalize import Output, absolute, moving_average, normalize_batch

with importing("flax"):
    from flax import nnx
    from flax.nnx.nn.dtypes import promote_dtype

__all__ = ["BatchNorm", "Dropout", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"]

# Taken before `accelerate` replaces them.
_STOCK = {name: getattr(nnx, name).__call__ for name in __all__}


def _promote(
    layer: Any, plan: _flax.Plan, x: Array, *statistics: Array
) -> tuple[Array, Output, Any]:
    """x, the output and the statistics, after the layer's `promote_dtype`."""
    variables = [layer.scale] if plan.op == "rms_norm" else [layer.scale, layer.bias]
    small = (*statistics, *(None if v is None else v[...] for v in variables))
    if layer.promote_dtype is promote_dtype:  # The kernel converts x as it reads it.
        with jax.numpy_dtype_promotion("standard"):
            dtype = _flax.output_type(layer, x, *small)
            small = promote_dtype(small, dtype=dtype)
    else:
        x, *promoted = layer.promote_dtype((x, *small), dtype=layer.dtype)
        small = tuple(promoted)
        dtype = _flax.output_type(layer, x, *small[len(statistics) :])
    scale, bias, *_ = *small[len(statistics) :], None
    return x, plan.output(layer, x, scale, bias, dtype), small[: len(statistics)]


def _call(name: str, layer: Any, plan: _flax.Plan, x: Array, mask: Any) -> Array:
    x = jnp.asarray(x)
    if reason := plan.why_stock(layer, x, mask):
        y = _STOCK[name](layer, for_stock(x, plan.op, reason), mask=mask)
        return activate(y, activation_of(layer))
    x, output, _ = _promote(layer, plan, x)
    return plan.run(layer, x, output)


class LayerNorm(nnx.LayerNorm, Activated):
    """`flax.nnx.LayerNorm`, with the `activation` of `jaxnorm.layer_norm`."""

    __init__ = init_with_activation(nnx.LayerNorm)

    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call("LayerNorm", self, _flax.plan_rows("layer_norm", self, x), x, mask)


class RMSNorm(nnx.RMSNorm, Activated):
    """`flax.nnx.RMSNorm`, with the `activation` of `jaxnorm.rms_norm`."""

    __init__ = init_with_activation(nnx.RMSNorm)

    def __call__(self, x: Any, mask: Array | None = None) -> Array:
        return _call("RMSNorm", self, _flax.plan_rows("rms_norm", self, x), x, mask)


class InstanceNorm(nnx.InstanceNorm, Activated):
    """`flax.nnx.InstanceNorm`, with the `activation` of `jaxnorm.instance_norm`."""

    __init__ = init_with_activation(nnx.InstanceNorm)

    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call("InstanceNorm", self, _flax.plan_instances(self, x), x, mask)


class GroupNorm(nnx.GroupNorm, Activated):
    """`flax.nnx.GroupNorm`, with the `activation` of `jaxnorm.group_norm`."""

    __init__ = init_with_activation(nnx.GroupNorm)

    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        fits = x.shape[-1] == self.num_groups * self.group_size
        plan = _flax.plan_groups(self, x, self.num_groups if fits else 0)
        # NNX repeats the statistics along their axis 1, whether or not the groups lie there. A
        # model that was trained so depends on it.
        if x.ndim - len(plan.axes) > 1 and 1 not in (self.num_groups, self.group_size):
            plan = plan._replace(obstacle="NNX mixes up the groups when it keeps several axes")
        return _call("GroupNorm", self, plan, x, mask)


class BatchNorm(nnx.BatchNorm, Activated):
    """`flax.nnx.BatchNorm`, with the `activation` of `jaxnorm.batch_norm`."""

    __init__ = init_with_activation(nnx.BatchNorm)

    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen is None:  # NNX has the error for it.
            return _STOCK["BatchNorm"](self, x, mask=mask)
        x = jnp.asarray(x)
        plan = _flax.plan_batch(self, x)
        if reason := plan.why_stock(self, x, None if frozen else mask):
            y = _STOCK["BatchNorm"](self, for_stock(x, plan.op, reason), frozen, mask=mask)
            return activate(y, activation_of(self))

        x, output, given = _promote(self, plan, x, self.mean[...], self.var[...])
        if frozen:
            return normalize_batch(x, plan.axes, self.epsilon, output, given)[0]
        y, batch = normalize_batch(
            x, plan.axes, self.epsilon, output, None, self.axis_name, self.axis_index_groups
        )
        for running, new in zip((self.mean, self.var), batch, strict=True):
            running[...] = lax.stop_gradient(moving_average(running[...], new, self.momentum))
        return y


class Dropout(nnx.Dropout):
    """`flax.nnx.Dropout`, with the mask of `jaxnorm.dropout_mask`."""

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
        complete = is_off is not None and isinstance(source, nnx.Rngs | nnx.RngStream | Array)
        if not complete or is_fixed_at(self.rate, 0, 1):  # NNX raises an error or draws nothing.
            return _STOCK["Dropout"](self, inputs, deterministic=is_off, rngs=rngs)
        x = jnp.asarray(inputs)
        if reason := why_stock_dropout(x, self.rate, self.broadcast_dims):
            x = for_stock(x, "dropout", reason)
            return _STOCK["Dropout"](self, x, deterministic=is_off, rngs=rngs)
        stream = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
        key = stream() if isinstance(stream, nnx.RngStream) else stream
        shared = absolute(self.broadcast_dims, x.ndim)
        return dropout(x, rate=self.rate, key=key, broadcast_dims=shared)


_PATCHES = [patch_of(globals()[name]) for name in __all__]
