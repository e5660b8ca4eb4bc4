"""Norms over channels: group, instance and batch norm."""

from collections.abc import Hashable, Sequence
from typing import Literal, TypedDict, Unpack, overload

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ...stats import Stats
from .. import arguments as check
from ..arguments import Activation, Implementation
from ..norm.settings import settings_of
from .grouping import Grouping, normalize
from .replicas import NO_REPLICAS, replicas_of


class _ChannelKeywords(TypedDict, total=False):
    """For the overloads: the keywords that do not choose among them."""

    channel_axis: int
    epsilon: float
    scale_offset: float
    activation: Activation
    shortcut: ArrayLike | None
    dtype: DTypeLike | None
    implementation: Implementation


@overload
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    num_groups: int,
    batch_dims: int = ...,
    return_stats: Literal[False] = ...,
    **options: Unpack[_ChannelKeywords],
) -> Array: ...
@overload
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    num_groups: int,
    batch_dims: int = ...,
    return_stats: Literal[True],
    **options: Unpack[_ChannelKeywords],
) -> tuple[Array, Stats]: ...
@overload
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    num_groups: int,
    batch_dims: int = ...,
    return_stats: bool,
    **options: Unpack[_ChannelKeywords],
) -> Array | tuple[Array, Stats]: ...
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    channel_axis: int = -1,
    batch_dims: int = 1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    shortcut: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> Array | tuple[Array, Stats]:
    """`activation(normalised * (scale_offset + scale) + bias + shortcut)`, for groups of channels.

    Each sample's group is normalised over its channels and every other axis. No layout needs a
    transpose. The keywords that are not listed here are those of `layer_norm`.

    Args:
        x: float16, bfloat16, float32 or float64. Integers are promoted.
        scale: `(channels,)` or `(*batch, channels)`. Without it, the whole factor is 1.
        bias: Follows the same rule.
        num_groups: It must divide the channels.
        channel_axis: Any axis after the batch's.
        batch_dims: How many leading axes are kept apart. 0 is one example.
        shortcut: Has `x`'s shape, and is added before the activation.

    Returns:
        `y`, or `(y, Stats)`. The statistics have the shape `(*batch, num_groups)`.

    Examples:
        >>> x = jnp.array([[1.0, 3.0, 9.0, 5.0]])
        >>> jaxnorm.group_norm(x, num_groups=2, epsilon=0.0).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """
    channel_axis = check.integer("channel_axis", channel_axis)
    batch_dims = check.integer("batch_dims", batch_dims)
    grouping = Grouping(channel_axis, batch_dims, check.integer("num_groups", num_groups))
    norm = settings_of(
        epsilon=epsilon,
        scale_offset=scale_offset,
        activation=activation,
        dtype=dtype,
        return_stats=return_stats,
        implementation=implementation,
    )
    return normalize(x, scale, bias, grouping, norm, shortcut=shortcut)


@overload
def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    stats: Stats | None = ...,
    batch_dims: int = ...,
    return_stats: Literal[False] = ...,
    **options: Unpack[_ChannelKeywords],
) -> Array: ...
@overload
def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    stats: Stats | None = ...,
    batch_dims: int = ...,
    return_stats: Literal[True],
    **options: Unpack[_ChannelKeywords],
) -> tuple[Array, Stats]: ...
@overload
def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    stats: Stats | None = ...,
    batch_dims: int = ...,
    return_stats: bool,
    **options: Unpack[_ChannelKeywords],
) -> Array | tuple[Array, Stats]: ...
def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    stats: Stats | None = None,
    channel_axis: int = -1,
    batch_dims: int = 1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    shortcut: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> Array | tuple[Array, Stats]:
    """`group_norm` with one channel in each group. Its statistics are `(*batch, channels)`.

    `stats` normalises with a given mean and variance, each `(channels,)`, as in `batch_norm`.

    Examples:
        >>> jaxnorm.instance_norm(jnp.array([[[1.0], [3.0]]]), epsilon=0.0).tolist()
        [[[-1.0], [1.0]]]
    """
    channel_axis = check.integer("channel_axis", channel_axis)
    grouping = Grouping(channel_axis, check.integer("batch_dims", batch_dims))
    norm = settings_of(
        epsilon=epsilon,
        scale_offset=scale_offset,
        activation=activation,
        dtype=dtype,
        return_stats=return_stats,
        implementation=implementation,
    )
    return normalize(x, scale, bias, grouping, norm, shortcut=shortcut, stats=stats)


@overload
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    stats: Stats | None = ...,
    axis_name: Hashable | None = ...,
    axis_index_groups: Sequence[Sequence[int]] | None = ...,
    return_stats: Literal[False] = ...,
    **options: Unpack[_ChannelKeywords],
) -> Array: ...
@overload
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    stats: Stats | None = ...,
    axis_name: Hashable | None = ...,
    axis_index_groups: Sequence[Sequence[int]] | None = ...,
    return_stats: Literal[True],
    **options: Unpack[_ChannelKeywords],
) -> tuple[Array, Stats]: ...
@overload
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    stats: Stats | None = ...,
    axis_name: Hashable | None = ...,
    axis_index_groups: Sequence[Sequence[int]] | None = ...,
    return_stats: bool,
    **options: Unpack[_ChannelKeywords],
) -> Array | tuple[Array, Stats]: ...
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    stats: Stats | None = None,
    channel_axis: int = -1,
    axis_name: Hashable | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    shortcut: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> Array | tuple[Array, Stats]:
    """Normalises each channel over every other axis. `scale` and `bias` are `(channels,)`.

    Under a sharded `jit` the statistics are those of the whole batch. The keywords that are not
    listed here are those of `group_norm`.

    Args:
        stats: A mean and a variance, each `(channels,)`, to use in place of the batch's, as for
            inference. They are differentiable, and `return_stats` returns them as they are.
        axis_name: The axis or axes of `vmap`, `pmap` or `shard_map` over which to join the batch.
        axis_index_groups: Splits that axis into equal groups of indices, which are joined apart.

    Returns:
        `y`, or `(y, Stats)`, which `update_running_stats` takes.

    Examples:
        >>> y, stats = jaxnorm.batch_norm(jnp.array([[1.0], [3.0]]), epsilon=0.0, return_stats=True)
        >>> y.tolist(), stats.mean.tolist()
        ([[-1.0], [1.0]], [2.0])
    """
    replicas = NO_REPLICAS if stats is not None else replicas_of(axis_name, axis_index_groups)
    grouping = Grouping(check.integer("channel_axis", channel_axis), replicas=replicas)
    norm = settings_of(
        epsilon=epsilon,
        scale_offset=scale_offset,
        activation=activation,
        dtype=dtype,
        return_stats=return_stats,
        implementation=implementation,
    )
    return normalize(x, scale, bias, grouping, norm, shortcut=shortcut, stats=stats)
