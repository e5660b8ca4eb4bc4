"""From a layer's axes and broadcasting parameters to the function whose kernel takes them in place.

Axes are sorted and not negative. The only thing done to `x` is a reshape, which moves no data.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import Stats, group_norm, instance_norm, layer_norm, rms_norm
from .._ops.channel_norm import grouping
from .._ops.channel_norm.replicas import NO_REPLICAS, Replicas, replicas_of
from .._ops.norm.api import bind_norm
from .._ops.norm.settings import Settings, Unfused, settings_of
from ._framework import INVALID, Activation, activate, result_type

Axes = tuple[int, ...]
Shape = tuple[int, ...]


def absolute(axes: int | Iterable[int] | slice, rank: int) -> Axes:
    """An axis that is out of range stays so."""
    if isinstance(axes, slice):
        axes = range(rank)[axes]
    several = axes if isinstance(axes, Iterable) else [axes]
    return tuple(sorted({int(axis + rank if axis < 0 else axis) for axis in several}))


def others(axes: Axes, rank: int) -> Axes:
    return tuple(axis for axis in range(rank) if axis not in axes)


def shape_along(axes: Axes, x: Array) -> Shape:
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))


def why_out_of_range(axes: Axes, x: Array) -> str:
    return "" if all(0 <= axis < x.ndim for axis in axes) else INVALID


def why_no_batch_norm(axes: Axes, x: Array) -> str:
    adjacent = _are_adjacent(others(axes, x.ndim))
    return why_out_of_range(axes, x) or ("" if adjacent else "the channel axes are not adjacent")


def _are_adjacent(axes: Axes) -> bool:
    return not axes or axes[-1] - axes[0] == len(axes) - 1


def _leading(axes: Axes) -> int:
    """How many of the axes are 0, 1, 2 and so on."""
    return sum(axis == i for i, axis in enumerate(axes))


class Output(NamedTuple):
    """What turns normalised values into a layer's result. The parameters broadcast against x."""

    scale: Any
    bias: Any
    dtype: np.dtype
    activation: Activation

    def parameters(self) -> list[Any]:
        return [parameter for parameter in (self.scale, self.bias) if parameter is not None]

    def map(self, function: Callable[[Array], Array]) -> "Output":
        scale, bias = (None if p is None else function(jnp.asarray(p)) for p in self[:2])
        return self._replace(scale=scale, bias=bias)

    def at_rank_of(self, x: Array) -> "Output":
        return self.map(lambda p: lax.expand_dims(p, range(x.ndim - p.ndim)))

    def varying(self) -> Axes:
        shapes = map(np.shape, self.parameters())
        return tuple(sorted({a for shape in shapes for a, size in enumerate(shape) if size != 1}))

    def fits(self, x: Array, axes: Axes) -> bool:
        """Whether the parameters are real, and vary along no other axes of x than these."""
        full = shape_along(axes, x)
        return all(
            not jnp.iscomplexobj(p)
            and p.ndim == x.ndim
            and all(size in (1, whole) for size, whole in zip(p.shape, full, strict=True))
            for p in self.parameters()
        )

    def fused(self, norm: Callable[..., Any], x: Array) -> Any:
        if self.dtype == np.float64:  # The functions compute in x's precision.
            x = x.astype(np.float64)
        return norm(x, self.scale, self.bias, dtype=self.dtype, activation=self.activation)

    def bare(self) -> "Output":
        return Output(None, None, result_type(jnp.finfo(self.dtype).dtype, np.float32), None)

    def after(self, normalized: Array) -> Array:
        """For parameters that the kernel cannot take, such as one scale for each pixel."""
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            y = normalized if self.scale is None else normalized * self.scale
            y = y if self.bias is None else y + self.bias
        return activate(y.astype(self.dtype), self.activation)


def _joining_neighbors(**keywords: Any) -> tuple[Settings, Unfused]:
    """The settings of a norm that a ReLU or a modulation follows in a model.

    Unless the layer includes that activation, a kernel would part what XLA joins.
    """
    settings, unfused = settings_of(scale_offset=0.0, implementation=None, **keywords)
    options = settings.options._replace(joins_neighbors=keywords["activation"] is None)
    return settings._replace(options=options), unfused


def _bare_layer_norm(x: Array, scale: None, bias: None, *, axes: Axes, **keywords: Any) -> Array:
    settings, _ = _joining_neighbors(return_stats=False, **keywords)
    return bind_norm(x, (scale, bias, None), axes, settings)[0]


def _batch_norm(
    x: Array,
    scale: Any,
    bias: Any,
    *,
    channel_axis: int,
    stats: Stats | None,
    replicas: Replicas,
    **keywords: Any,
) -> Any:
    channels = grouping.Grouping(channel_axis, replicas=replicas)
    norm = _joining_neighbors(return_stats=True, **keywords)
    return grouping.normalize(x, scale, bias, channels, norm, shortcut=None, stats=stats)


def _over_channels(
    norm: Callable[..., Any], x: Array, output: Output, batch_dims: int, channels: Axes
) -> tuple[Array, Stats]:
    """Calls a norm over channels, with the adjacent axes `channels` merged into one."""
    output = output.at_rank_of(x)
    if not output.fits(x, (*range(batch_dims), *channels)):
        y, stats = _over_channels(norm, x, output.bare(), batch_dims, channels)
        return output.after(y), stats
    start = channels[0] if channels else x.ndim
    stop = start + len(channels)
    count = math.prod(x.shape[start:stop])

    def per_channel(parameter: Array) -> Array:
        batch = parameter.shape[:batch_dims]
        whole = (*batch, *shape_along(channels, x)[batch_dims:])
        return jnp.broadcast_to(parameter, whole).reshape(*batch, count)

    merged = x.reshape(*x.shape[:start], count, *x.shape[stop:])
    result = output.map(per_channel).fused(partial(norm, channel_axis=start), merged)
    y, stats = result if isinstance(result, tuple) else (result, None)
    return y.reshape(x.shape), stats


def normalize(x: Array, axes: Axes, epsilon: float, output: Output, centered: bool = True) -> Array:
    """Layer, RMS and instance norm, over any axes."""
    output = output.at_rank_of(x)
    if not output.fits(x, tuple(range(x.ndim))):
        return output.after(normalize(x, axes, epsilon, output.bare(), centered))
    if not axes:
        widened = output.map(lambda p: p[..., None])
        return normalize(x[..., None], (x.ndim,), epsilon, widened, centered).reshape(x.shape)

    # The row norms would transpose x or expand the parameters in these two cases.
    kept, varying = others(axes, x.ndim), output.varying()
    if centered and kept and (varying or not _are_adjacent(axes)) and output.fits(x, kept):
        batch_dims = min(_leading(kept), len(kept) - 1)
        if _are_adjacent(kept[batch_dims:]):
            norm = partial(instance_norm, batch_dims=batch_dims, epsilon=epsilon)
            return _over_channels(norm, x, output, batch_dims, kept[batch_dims:])[0]
    elif centered and len(axes) > 1 and len(varying) == 1 and _leading(kept) == len(kept):
        norm = partial(group_norm, num_groups=1, batch_dims=len(kept), epsilon=epsilon)
        return _over_channels(norm, x, output, len(kept), varying)[0]

    if centered and not output.parameters() and output.activation is None:
        return output.fused(partial(_bare_layer_norm, axes=axes, epsilon=epsilon), x)
    norm = partial(layer_norm if centered else rms_norm, axis=axes, epsilon=epsilon)
    return output.fused(norm, x)


def normalize_groups(
    x: Array, channel_axis: int, groups: int, axes: Axes, epsilon: float, output: Output
) -> Array:
    """`axes` are those of x with its channel axis split into groups and their members."""
    kept = others(axes, x.ndim + 1)
    if kept == (*range(batch_dims := len(kept) - 1), channel_axis):
        norm = partial(group_norm, num_groups=groups, batch_dims=batch_dims, epsilon=epsilon)
        return _over_channels(norm, x, output, batch_dims, (channel_axis,))[0]

    def split(array: Array) -> Array:
        before, (size, *after) = array.shape[:channel_axis], array.shape[channel_axis:]
        return array.reshape(*before, *((1, 1) if size == 1 else (groups, size // groups)), *after)

    output = output.at_rank_of(x)
    if not output.fits(x, tuple(range(x.ndim))):
        return output.after(normalize_groups(x, channel_axis, groups, axes, epsilon, output.bare()))
    return normalize(split(x), axes, epsilon, output.map(split)).reshape(x.shape)


def normalize_batch(
    x: Array,
    axes: Axes,
    epsilon: float,
    output: Output,
    given: tuple[Array, Array] | None = None,
    axis_name: Any = None,
    axis_index_groups: Any = None,
) -> tuple[Array, tuple[Array, Array]]:
    """The result, and the mean and variance that it used, which are flat."""
    joins = given is None and axis_name is not None
    norm = partial(
        _batch_norm,
        stats=given and Stats(given[0].ravel(), given[1].ravel()),
        replicas=replicas_of(axis_name, axis_index_groups) if joins else NO_REPLICAS,
        epsilon=epsilon,
    )
    y, stats = _over_channels(norm, x, output, 0, others(axes, x.ndim))
    assert stats.mean is not None
    return y, (stats.mean, stats.var)


def moving_average(old: Array, new: Array, momentum: Any) -> Array:
    """In the wider type throughout: bfloat16 would round a momentum of 0.999 to 1."""
    with jax.numpy_dtype_promotion("standard"):
        kept = momentum * old.astype(result_type(old, new))
        return kept + (1 - momentum) * new.reshape(old.shape)
