"""Cross-entropy with soft labels, in plain JAX."""

import jax.numpy as jnp
from jax import Array

from ...primitives.axes import Rows, widen
from ..softmax.reference import below_maximum, capped
from .reference import LossOptions, half_gaps, log_of_sum


def _target(rows: Rows, options: LossOptions, labels: Array) -> Array:
    labels = widen(labels)
    return labels * (1 - options.smoothing) + options.smoothing / rows.size(labels.dtype)


def _unless_absent(values: Array, z: Array, target: Array) -> Array:
    """A target of 0 on a logit of -inf is no term of the loss."""
    return jnp.where((target == 0) & jnp.isneginf(z), 0, values)


def forward(rows: Rows, options: LossOptions, logits: Array, labels: Array) -> dict[str, Array]:
    z, target = capped(widen(logits), options.soft_cap)[0], _target(rows, options, labels)
    below, maximum = below_maximum(rows, z)
    total, mass = rows.sum(jnp.exp(below)), rows.sum(target)
    log_sum = log_of_sum(total)
    half = _unless_absent(half_gaps(z, maximum, below), z, target)
    return {
        "loss": mass * log_sum - 2 * rows.sum(target * half),
        "logsumexp": maximum + log_sum,
        "maximum": maximum,
        "log_sum": log_sum,
        "mass": mass,
    }


def backward(
    rows: Rows,
    options: LossOptions,
    logits: Array,
    labels: Array,
    maximum: Array,
    log_sum: Array,
    mass: Array,
    dloss: Array | None = None,
    dlogsumexp: Array | None = None,
) -> dict[str, Array]:
    (z, cap_slope), target = capped(widen(logits), options.soft_cap), _target(rows, options, labels)
    log_p = (z - maximum) - log_sum
    p = jnp.exp(log_p)

    def times(cotangent: Array, slope: Array) -> Array:
        """0 for a cotangent of 0, and yet linear wherever the slope is finite."""
        return cotangent * jnp.where((cotangent == 0) & ~jnp.isfinite(slope), 0, slope)

    dlogits = dlabels = jnp.zeros_like(p)
    if dloss is not None:
        dlogits += times(dloss, (p * mass - target) * cap_slope)
        dlabels = times(dloss, _unless_absent(log_p, z, target) * (options.smoothing - 1))
    if dlogsumexp is not None:
        dlogits += times(dlogsumexp, p * cap_slope)
    return {"dlogits": dlogits, "dlabels": dlabels}
