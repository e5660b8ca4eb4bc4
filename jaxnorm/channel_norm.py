"""Norms over channels: group, instance and batch norm."""

from collections.abc import Hashable, Sequence
from typing import Any

from jax import lax
from jax.typing import ArrayLike, DTypeLike

from . import _arguments as check
from ._arguments import Activation, Implementation
from ._channels import Grouping, normalise
from .primitives.batch_norm import Replicas
from .stats import Stats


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
) -> Any:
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
    grouping = Grouping(
        check.integer("channel_axis", channel_axis),
        check.integer("batch_dims", batch_dims),
        check.integer("num_groups", num_groups),
    )
    return normalise(
        grouping,
        x,
        scale,
        bias,
        None,
        epsilon,
        scale_offset,
        activation,
        shortcut,
        dtype,
        return_stats,
        implementation,
    )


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
) -> Any:
    """`group_norm` with one channel in each group. Its statistics are `(*batch, channels)`.

    `stats` normalises with a given mean and variance, each `(channels,)`, as in `batch_norm`.

    Examples:
        >>> jaxnorm.instance_norm(jnp.array([[[1.0], [3.0]]]), epsilon=0.0).tolist()
        [[[-1.0], [1.0]]]
    """
    grouping = Grouping(
        check.integer("channel_axis", channel_axis), check.integer("batch_dims", batch_dims)
    )
    return normalise(
        grouping,
        x,
        scale,
        bias,
        stats,
        epsilon,
        scale_offset,
        activation,
        shortcut,
        dtype,
        return_stats,
        implementation,
    )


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
) -> Any:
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
    replicas = Replicas() if stats is not None else _replicas(axis_name, axis_index_groups)
    grouping = Grouping(check.integer("channel_axis", channel_axis), None, None, replicas)
    return normalise(
        grouping,
        x,
        scale,
        bias,
        stats,
        epsilon,
        scale_offset,
        activation,
        shortcut,
        dtype,
        return_stats,
        implementation,
    )


def _replicas(axis_name: Any, index_groups: Sequence[Sequence[int]] | None) -> Replicas:
    if axis_name is None:
        if index_groups is not None:
            raise ValueError("axis_index_groups needs an axis_name")
        return Replicas()
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    try:
        size = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name {axis_name!r} must name an axis of an enclosing vmap, pmap or shard_map"
        ) from None
    if index_groups is None:
        return Replicas(axis_name)
    groups = tuple(check.integers("axis_index_groups", group) for group in index_groups)
    if sorted(sum(groups, ())) != [*range(size)] or len(set(map(len, groups))) != 1:
        raise ValueError(
            f"axis_index_groups must split the {size} indices into equal groups, not {index_groups}"
        )
    return Replicas(axis_name, groups)
