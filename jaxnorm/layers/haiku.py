"""Haiku's norm modules and dropout, on jaxnorm.

The classes keep the stock names, from which Haiku derives the parameters' paths.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._framework import (
    INVALID,
    MISSHAPEN,
    Activated,
    activation_of,
    drop,
    importing,
    init_with_activation,
    is_fixed_at,
    result_type,
    why_no_replicas,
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
from ._stock import ForStock, leave_to_stock, patches_of, replaces

with importing("haiku"):
    import haiku as hk
    from haiku._src import basic as _stock_basic
    from haiku._src import layer_norm as _stock_layer_norm

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "dropout"]

_Layer = TypeVar("_Layer", bound=type)

_SCALED = "name axis eps create_scale scale_init"
_AFFINE = f"{_SCALED} create_offset offset_init"
_REPLICATED = "cross_replica_axis cross_replica_axis_index_groups"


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


def _why_bad_axes(listed: Any, rank: int) -> str:
    """`jnp.mean` takes each axis once."""
    axes = absolute(listed, rank)
    repeats = isinstance(listed, Sequence) and len(listed) != len(axes)
    return INVALID if repeats or not all(0 <= axis < rank for axis in axes) else ""


def _scale(layer: Any, x: Array, shape: Shape, given: Any = None) -> Any:
    if not layer.create_scale:
        return given
    return hk.get_parameter("scale", shape, x.dtype, layer.scale_init)


def _output(layer: Any, x: Array, shape: Shape, scale: Any, offset: Any, eps: Any = None) -> Output:
    """`eps` is for the layers that let its type count."""
    scale = _scale(layer, x, shape, scale)
    if layer.create_offset:
        offset = hk.get_parameter("offset", shape, x.dtype, layer.offset_init)
    dtype = result_type(_float_type(x), scale, offset, eps)
    return Output(scale, offset, dtype, activation_of(layer))


def _parameter_shape(layer: Any, x: Array) -> Shape:
    axes = absolute(layer.param_axis, x.ndim)
    return x.shape[-1:] if axes == (x.ndim - 1,) else shape_along(axes, x)


@_with_stock_policy
class LayerNorm(hk.LayerNorm, Activated):
    """`haiku.LayerNorm`, with the `activation` of `jaxnorm.layer_norm`."""

    __init__ = init_with_activation(hk.LayerNorm)

    @replaces(hk.LayerNorm, "layer_norm", f"{_AFFINE} param_axis use_fast_variance")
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
        leave_to_stock(reason)
        output = _output(self, x, _parameter_shape(self, x), scale, offset)
        return normalize(x, axes, self.eps, output)


class InstanceNorm(hk.InstanceNorm, LayerNorm):
    """`haiku.InstanceNorm`, with the `activation` of `jaxnorm.instance_norm`."""

    __init__ = init_with_activation(hk.InstanceNorm)


@_with_stock_policy
class RMSNorm(hk.RMSNorm, Activated):
    """`haiku.RMSNorm`, with the `activation` of `jaxnorm.rms_norm`."""

    __init__ = init_with_activation(hk.RMSNorm)

    @replaces(hk.RMSNorm, "rms_norm", f"{_SCALED} param_axis")
    def __call__(self, inputs: Array) -> Array:
        x = jnp.asarray(inputs)
        leave_to_stock(
            why_stock_norm(x, self.eps)
            or _why_bad_axes(self.axis, x.ndim)
            or why_out_of_range(absolute(self.param_axis, x.ndim), x)
        )
        scale = _scale(self, x, _parameter_shape(self, x))
        dtype = result_type(_float_type(x), scale, self.eps)
        output = Output(scale, None, dtype, activation_of(self))
        return normalize(x, absolute(self.axis, x.ndim), self.eps, output, centered=False)


@_with_stock_policy
class GroupNorm(hk.GroupNorm, Activated):
    """`haiku.GroupNorm`, with the `activation` of `jaxnorm.group_norm`."""

    __init__ = init_with_activation(hk.GroupNorm)

    @replaces(hk.GroupNorm, "group_norm", f"{_AFFINE} groups data_format")
    def __call__(self, x: Array, scale: Array | None = None, offset: Array | None = None) -> Array:
        x = jnp.asarray(x)
        channels = x.shape[self.channel_index]
        valid = self.rank in (None, x.ndim) and channels % self.groups == 0
        leave_to_stock(_why_stock(self, x, scale, offset) if valid else INVALID)
        if self.rank is None:
            self._initialize(x, channels)  # `axis` then counts groups and their members apart.
        leave_to_stock(_why_bad_axes(self.axis, x.ndim + 1))
        axes, channel_axis = absolute(self.axis, x.ndim + 1), self.channel_index % x.ndim
        before, after = x.shape[1:channel_axis], x.shape[channel_axis + 1 :]
        split = (-1, *before, self.groups, channels // self.groups, *after)
        if not channel_axis or tuple(self.group_shape) != split:
            raise ForStock("Haiku reshapes the input to the shape of the layer's first one")
        shape = shape_along((channel_axis,), x)[channel_axis:]
        output = _output(self, x, shape, scale, offset, self.eps)
        return normalize_groups(x, channel_axis, self.groups, axes, self.eps, output)


def _type_for(average: Any, x: Array) -> np.dtype:
    """In which to hand it a statistic: x's, unless that is 16 bits wide and its state is wider."""
    dtype = _float_type(x)
    if dtype.itemsize == 2 and not hk.running_init():
        with contextlib.suppress(ValueError):  # It has no state yet.
            return result_type(dtype, average.average)
    return dtype


@_with_stock_policy
class BatchNorm(hk.BatchNorm, Activated):
    """`haiku.BatchNorm`, with the `activation` of `jaxnorm.batch_norm`."""

    __init__ = init_with_activation(hk.BatchNorm)

    @replaces(hk.BatchNorm, "batch_norm", f"{_AFFINE} {_REPLICATED} decay_rate data_format")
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
        leave_to_stock(
            _why_stock(self, x, scale, offset)
            or _why_bad_axes(listed, x.ndim)
            or why_no_batch_norm(axes, x)
        )
        kept, given = shape_along(others(axes, x.ndim), x), None
        replicas = self.cross_replica_axis or None, self.cross_replica_axis_index_groups
        if is_training or test_local_stats:
            leave_to_stock(why_no_replicas(*replicas))
        else:
            given = self.mean_ema.average, self.var_ema.average
            if any(value.shape != kept for value in given):
                raise ForStock(MISSHAPEN)
        # Haiku's parameters keep their size along an axis that is listed as a negative number.
        output = _output(self, x, shape_along(others(tuple(listed), x.ndim), x), scale, offset)
        y, batch = normalize_batch(x, axes, self.eps, output, given, *replicas)
        if is_training:
            with jax.numpy_dtype_promotion("standard"):  # Haiku's debiasing needs it.
                for average, new in zip((self.mean_ema, self.var_ema), batch, strict=True):
                    average(new.reshape(kept).astype(_type_for(average, x)))
        return y


# `hk.dropout` only calls this one.
@replaces(_stock_basic.dropout_impl, "dropout")
def dropout(rng: Array, rate: float, x: Array, broadcast_dims: Sequence[int] = ()) -> Array:
    """`haiku.dropout`, with the mask of `jaxnorm.dropout_mask`."""
    if rng is None or is_fixed_at(rate, 0, 1):  # Haiku returns x or raises an error.
        raise ForStock
    x = jnp.asarray(x)
    leave_to_stock(why_stock_dropout(x, rate, broadcast_dims))
    return drop(x, rate, rng, broadcast_dims, promotes=True)


_PATCHES = patches_of(LayerNorm, RMSNorm, GroupNorm, BatchNorm, dropout)
