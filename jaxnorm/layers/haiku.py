"""Haiku's norm modules and dropout, on jaxnorm.

The classes keep the stock names, from which Haiku derives the parameters' paths.
"""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import dropout as _dropout
from ._framework import (
    INVALID,
    Activated,
    Patch,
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
    Shape,
    absolute,
    normalize,
    normalize_batch,
    normalize_groups,
    others,
    shape_along,
    why_no_batch_norm,
    why_out_of_range,
)

with importing("haiku"):
    import haiku as hk
    from haiku._src import basic as _stock_basic
    from haiku._src import layer_norm as _stock_layer_norm

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "dropout"]

_Layer = TypeVar("_Layer", bound=type)

# Taken before `accelerate` replaces them, and unwrapped, or interceptors would see each call twice.
_STOCK = {
    "layer_norm": inspect.unwrap(hk.LayerNorm.__call__),
    "rms_norm": inspect.unwrap(hk.RMSNorm.__call__),
    "group_norm": inspect.unwrap(hk.GroupNorm.__call__),
    "batch_norm": inspect.unwrap(hk.BatchNorm.__call__),
}
_stock_dropout = _stock_basic.dropout_impl


def _with_stock_policy(cls: _Layer) -> _Layer:
    """Haiku finds a mixed-precision policy by exact class. Ours falls back on the stock one's."""
    call, policies = cls.__call__, hk.mixed_precision

    @functools.wraps(call)
    def call_with_policy(self: Any, *args: Any, **kwargs: Any) -> Array:
        own = type(self)
        inherits = own.__module__ == __name__ and policies.get_policy(own) is None
        policy = policies.get_policy(own.__bases__[0]) if inherits else None
        with contextlib.nullcontext() if policy is None else policies.push_policy(own, policy):
            return call(self, *args, **kwargs)

    cls.__call__ = call_with_policy  # type: ignore[method-assign]
    return cls


def _run_stock(op: str, reason: str, layer: Any, x: Array, *args: Any) -> Array:
    return activate(_STOCK[op](layer, for_stock(x, op, reason), *args), activation_of(layer))


def _why_stock(layer: Any, x: Array, scale: Any, offset: Any) -> str:
    twice = (layer.create_scale and scale is not None) or (
        layer.create_offset and offset is not None
    )
    return INVALID if twice else why_stock_norm(x, layer.eps)


def _float_type(x: Array) -> np.dtype:
    """That of `jnp.mean(x)`."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.dtype
    return np.dtype(np.float64 if x.dtype.itemsize == 8 else np.float32)


def _output(layer: Any, x: Array, shape: Shape, scale: Any = None, offset: Any = None) -> Output:
    if layer.create_scale:
        scale = hk.get_parameter("scale", shape, x.dtype, layer.scale_init)
    if not isinstance(layer, hk.RMSNorm) and layer.create_offset:
        offset = hk.get_parameter("offset", shape, x.dtype, layer.offset_init)
    return Output(scale, offset, result_type(_float_type(x), scale, offset), activation_of(layer))


def _parameter_shape(layer: Any, x: Array) -> Shape:
    axes = absolute(layer.param_axis, x.ndim)
    return x.shape[-1:] if axes == (x.ndim - 1,) else shape_along(axes, x)


@_with_stock_policy
class LayerNorm(hk.LayerNorm, Activated):
    """`haiku.LayerNorm`, with the `activation` of `jaxnorm.layer_norm`."""

    __init__ = init_with_activation(hk.LayerNorm)

    def __call__(
        self, inputs: Array, scale: Array | None = None, offset: Array | None = None
    ) -> Array:
        x = jnp.asarray(inputs)
        axes = absolute(self.axis, x.ndim)
        reason = _why_stock(self, x, scale, offset) or why_out_of_range(
            axes + absolute(self.param_axis, x.ndim), x
        )
        if _stock_layer_norm.ERROR_IF_PARAM_AXIS_NOT_EXPLICIT:
            implicit = (self.create_scale or self.create_offset) and axes != (x.ndim - 1,)
            reason = INVALID if implicit and not self._param_axis_passed_explicitly else reason
        if reason:
            return _run_stock("layer_norm", reason, self, x, scale, offset)
        output = _output(self, x, _parameter_shape(self, x), scale, offset)
        return normalize(x, axes, self.eps, output)


class InstanceNorm(hk.InstanceNorm, LayerNorm):
    """`haiku.InstanceNorm`, with the `activation` of `jaxnorm.instance_norm`."""

    __init__ = init_with_activation(hk.InstanceNorm)


@_with_stock_policy
class RMSNorm(hk.RMSNorm, Activated):
    """`haiku.RMSNorm`, with the `activation` of `jaxnorm.rms_norm`."""

    __init__ = init_with_activation(hk.RMSNorm)

    def __call__(self, inputs: Array) -> Array:
        x = jnp.asarray(inputs)
        axes = absolute(self.axis, x.ndim)
        reason = why_stock_norm(x, self.eps) or why_out_of_range(
            axes + absolute(self.param_axis, x.ndim), x
        )
        if reason:
            return _run_stock("rms_norm", reason, self, x)
        output = _output(self, x, _parameter_shape(self, x))
        return normalize(x, axes, self.eps, output, centered=False)


@_with_stock_policy
class GroupNorm(hk.GroupNorm, Activated):
    """`haiku.GroupNorm`, with the `activation` of `jaxnorm.group_norm`."""

    __init__ = init_with_activation(hk.GroupNorm)

    def __call__(self, x: Array, scale: Array | None = None, offset: Array | None = None) -> Array:
        x = jnp.asarray(x)
        channels = x.shape[self.channel_index]
        valid = self.rank in (None, x.ndim) and channels % self.groups == 0
        if reason := _why_stock(self, x, scale, offset) if valid else INVALID:
            return _run_stock("group_norm", reason, self, x, scale, offset)
        if self.rank is None:
            self._initialize(x, channels)  # `axis` then counts groups and their members apart.
        axes, channel_axis = absolute(self.axis, x.ndim + 1), self.channel_index % x.ndim
        shape = shape_along((channel_axis,), x)[channel_axis:]
        output = _output(self, x, shape, scale, offset)
        return normalize_groups(x, channel_axis, self.groups, axes, self.eps, output)


@_with_stock_policy
class BatchNorm(hk.BatchNorm, Activated):
    """`haiku.BatchNorm`, with the `activation` of `jaxnorm.batch_norm`."""

    __init__ = init_with_activation(hk.BatchNorm)

    def __call__(
        self,
        inputs: Array,
        is_training: bool,
        test_local_stats: bool = False,
        scale: Array | None = None,
        offset: Array | None = None,
    ) -> Array:
        x = jnp.asarray(inputs)
        listed = self.axis
        if listed is None:
            listed = others(absolute(self.channel_index, x.ndim), x.ndim)
        axes = absolute(listed, x.ndim)
        if reason := _why_stock(self, x, scale, offset) or why_no_batch_norm(axes, x):
            arguments = is_training, test_local_stats, scale, offset
            return _run_stock("batch_norm", reason, self, x, *arguments)

        dtype, averages, given = _float_type(x), (self.mean_ema, self.var_ema), None
        if not is_training and not test_local_stats:
            given = self.mean_ema.average.astype(dtype), self.var_ema.average.astype(dtype)
        # Haiku's parameters keep their size along an axis that is listed as a negative number.
        output = _output(self, x, shape_along(others(tuple(listed), x.ndim), x), scale, offset)
        replicas = self.cross_replica_axis or None, self.cross_replica_axis_index_groups
        y, batch = normalize_batch(x, axes, self.eps, output, given, *replicas)
        if is_training:
            with jax.numpy_dtype_promotion("standard"):  # Haiku's debiasing needs it.
                for average, new in zip(averages, batch, strict=True):
                    average(new.reshape(shape_along(others(axes, x.ndim), x)).astype(dtype))
        return y


def dropout(rng: Array, rate: float, x: Array, broadcast_dims: Sequence[int] = ()) -> Array:
    """`haiku.dropout`, with the mask of `jaxnorm.dropout_mask`."""
    if rng is None or is_fixed_at(rate, 0, 1):  # Haiku returns x or raises an error.
        return _stock_dropout(rng, rate, x, broadcast_dims)
    x = jnp.asarray(x)
    if reason := why_stock_dropout(x, rate, broadcast_dims):
        return _stock_dropout(rng, rate, for_stock(x, "dropout", reason), broadcast_dims)
    y = _dropout(x, rate=rate, key=rng, broadcast_dims=absolute(broadcast_dims, x.ndim))
    return y.astype(result_type(y, rate))


_PATCHES = [
    *map(patch_of, (LayerNorm, RMSNorm, GroupNorm, BatchNorm)),
    # `hk.dropout` calls this, so copies of that name, as in `hk.nets.MLP`, follow too.
    Patch(_stock_basic, "dropout_impl", dropout, is_dropout=True),
]
