"""The statistics that the norms return, and their running averages."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ._ops import arguments as check
from .primitives.axes import arithmetic_type, widen


class Stats(NamedTuple):
    """Statistics in float32, or in float64 for float64 input. They are differentiable.

    Attributes:
        mean: None for RMS norm.
        var: The biased variance. For RMS norm, the mean square.
        size: How many values each entry covers.
    """

    mean: Array | None
    var: Array
    size: ArrayLike | None = None


def update_running_stats(
    running: Stats,
    batch: Stats,
    *,
    momentum: ArrayLike = 0.99,
    unbiased: bool = False,
    implementation: check.Implementation = None,
) -> Stats:
    """`momentum * running + (1 - momentum) * batch`, with `running`'s `size`.

    The averages are float32, or float64 if `running` is: 16 bits would round small steps away. An
    empty batch leaves their values as they are.

    Args:
        running: The averages so far, usually `(channels,)`.
        batch: From `batch_norm`, or from `instance_norm`, whose samples are averaged.
        momentum: A number in [0, 1], or a traced scalar. PyTorch's is one minus this.
        unbiased: Whether to multiply the batch's variance by `size / (size - 1)` first.
        implementation: Accepted, as everywhere. These few numbers always take plain JAX.

    Examples:
        >>> running, batch = (jaxnorm.Stats(jnp.full(1, v), jnp.full(1, v)) for v in (1.0, 5.0))
        >>> jaxnorm.update_running_stats(running, batch, momentum=0.75).mean.tolist()
        [2.0]
    """
    check.chosen_implementation(implementation)
    for name, stats in (("running", running), ("batch", batch)):
        if not isinstance(stats, Stats):
            raise TypeError(f"{name} must be a jaxnorm.Stats, not {type(stats).__name__}")
    if (running.mean is None) != (batch.mean is None):
        raise ValueError("running and batch must both have a mean, or both have none")
    unbiased = check.flag("unbiased", unbiased)
    if unbiased and batch.size is None:
        raise ValueError("unbiased=True needs batch.size, which is None")
    count = 1 if batch.size is None else check.unwrap(batch.size)
    if np.shape(count):
        raise ValueError(f"batch.size must be a scalar, not of shape {np.shape(count)}")
    known, traced = check.scalar("momentum", momentum, 0, 1)
    decay: Any = traced if known is None else known

    def update(name: str, old: Any, new: Any) -> Array:
        old, new = widen(check.floats(f"running.{name}", old)), check.floats(f"batch.{name}", new)
        samples = new.ndim - old.ndim
        if samples < 0 or new.shape[samples:] != old.shape:
            raise ValueError(
                f"batch.{name} has the shape {new.shape}, but must end in running's {old.shape}"
            )
        if 0 in new.shape:
            return old
        real = max(map(arithmetic_type, (old.dtype, new.dtype)))
        size = jnp.asarray(count).astype(real)
        new = new.astype(real).mean(tuple(range(samples)))
        if unbiased and name == "var":
            new *= jnp.maximum(size, 1) / jnp.maximum(size - 1, 1)
        kept, taken = (jnp.asarray(weight).astype(real) for weight in (decay, 1 - decay))
        return jnp.where(size > 0, (kept * old.astype(real) + taken * new).astype(old.dtype), old)

    mean = None if running.mean is None else update("mean", running.mean, batch.mean)
    return Stats(mean, update("var", running.var, batch.var), running.size)
