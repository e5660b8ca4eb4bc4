"""What Linen and NNX share: their layers have the same attributes, with the same meaning."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ._framework import INVALID, activation_of, result_type, why_stock_norm
from ._normalize import (
    Axes,
    Output,
    absolute,
    normalize,
    normalize_groups,
    others,
    shape_along,
    why_no_batch_norm,
    why_out_of_range,
)

# The constructors' arguments that both have.
_SHARED = (
    "epsilon dtype param_dtype use_scale scale_init axis_name axis_index_groups use_fast_variance"
)
_CENTERED = f"{_SHARED} use_bias bias_init"
OPTIONS = {
    "layer_norm": f"{_CENTERED} reduction_axes feature_axes",
    "rms_norm": f"{_SHARED} reduction_axes feature_axes",
    "instance_norm": f"{_CENTERED} feature_axes",
    "group_norm": f"{_CENTERED} reduction_axes num_groups group_size",
    "batch_norm": f"{_CENTERED} use_running_average axis momentum",
    "dropout": "rate broadcast_dims deterministic rng_collection",
}


class Plan(NamedTuple):
    """How a layer normalises one input."""

    op: str
    axes: Axes
    features: Axes  # The parameters' axes.
    obstacle: str = ""
    groups: int = 0

    def why_stock(self, layer: Any, x: Array, mask: Any) -> str:
        if mask is not None:
            return "no kernel takes a mask"
        if layer.axis_name is not None and self.op != "batch_norm":
            return "only batch_norm takes an axis_name"
        return (
            self.obstacle
            or why_out_of_range(self.axes + self.features, x)
            or why_stock_norm(x, layer.epsilon, layer.dtype)
        )

    def output(self, layer: Any, x: Array, scale: Any, bias: Any, dtype: np.dtype) -> Output:
        output = Output(scale, bias, dtype, activation_of(layer))
        return output.map(lambda parameter: parameter.reshape(shape_along(self.features, x)))

    def run(self, layer: Any, x: Array, output: Output) -> Array:
        if not self.groups:
            return normalize(x, self.axes, layer.epsilon, output, self.op != "rms_norm")
        axes = (*self.axes[:-1], x.ndim)
        return normalize_groups(x, x.ndim - 1, self.groups, axes, layer.epsilon, output)


def plan_rows(op: str, layer: Any, x: Array) -> Plan:
    return Plan(op, absolute(layer.reduction_axes, x.ndim), absolute(layer.feature_axes, x.ndim))


def plan_instances(layer: Any, x: Array) -> Plan:
    features = absolute(layer.feature_axes, x.ndim)
    axes = others((0, *features), x.ndim)
    return Plan("instance_norm", axes, features, INVALID if 0 in features else "")


def plan_groups(layer: Any, x: Array, groups: int) -> Plan:
    """0 groups stands for settings that contradict each other or x."""
    last, given = x.ndim - 1, layer.reduction_axes
    axes = absolute((*range(1, last), last) if given is None else given, x.ndim)
    valid = groups > 0 and last in axes and x.shape[-1] % groups == 0
    return Plan("group_norm", axes, (last,), "" if valid else INVALID, groups)


def plan_batch(layer: Any, x: Array) -> Plan:
    features = absolute(layer.axis, x.ndim)
    axes = others(features, x.ndim)
    return Plan("batch_norm", axes, features, why_no_batch_norm(axes, x))


def output_type(layer: Any, *operands: Any) -> np.dtype:
    dtype = result_type(*(operands if layer.dtype is None else [layer.dtype]))
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else result_type(dtype, jnp.float32)
