"""Cross-entropy with integer labels, in plain JAX."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.core import min_dim

from ...primitives.axes import Rows, widen
from ..softmax.reference import below_maximum, capped


class LossOptions(NamedTuple):
    smoothing: float
    ignore_index: int | None
    soft_cap: float | None
    soft_labels: bool = False


def log_of_sum(total: Array) -> Array:
    """NaN for a row of only -inf, whose exponentials sum to 0."""
    return jnp.where(total > 0, jnp.log(total), jnp.nan)


def half_gaps(z: Array, maximum: Array, below: Array) -> Array:
    """`below / 2`. A logit's gap may overflow where a weighted mean of the gaps does not."""
    return jnp.where(jnp.isinf(below), z / 2 - maximum / 2, below / 2)


def _labeled(
    rows: Rows, options: LossOptions, logits: Array, labels: Array
) -> tuple[Array, Array, Array]:
    """Where each row's label is, whether it is ignored, and whether it is out of range."""
    is_label = rows.positions(logits, -1).astype(jnp.int32) == labels
    ignored = (
        jnp.zeros(labels.shape, bool)
        if options.ignore_index is None
        else labels == options.ignore_index
    )
    last = jnp.asarray(min_dim(rows.shape[-1] - 1, 2**31 - 1)).astype(jnp.int32)
    return is_label, ignored, (labels < 0) | (labels > last)


def forward(rows: Rows, options: LossOptions, logits: Array, labels: Array) -> dict[str, Array]:
    is_label, ignored, unknown = _labeled(rows, options, logits, labels)
    z = capped(widen(logits), options.soft_cap)[0]
    below, maximum = below_maximum(rows, z)
    total = rows.sum(jnp.exp(below))
    log_sum = log_of_sum(total)
    if options.smoothing:
        half = half_gaps(z, maximum, below)
        own, mean = rows.sum(jnp.where(is_label, half, 0)), rows.sum(half / rows.size(z.dtype))
        gap = -2 * ((1 - options.smoothing) * own + options.smoothing * mean)
    else:
        gap = -rows.sum(jnp.where(is_label, below, 0))
    loss = jnp.where(ignored, 0, jnp.where(unknown, jnp.nan, log_sum + gap))
    return {"loss": loss, "logsumexp": maximum + log_sum, "maximum": maximum, "log_sum": log_sum}


def backward(
    rows: Rows,
    options: LossOptions,
    logits: Array,
    labels: Array,
    maximum: Array,
    log_sum: Array,
    dloss: Array | None = None,
    dlogsumexp: Array | None = None,
) -> dict[str, Array]:
    is_label, ignored, unknown = _labeled(rows, options, logits, labels)
    z, cap_slope = capped(widen(logits), options.soft_cap)
    p = jnp.exp((z - maximum) - log_sum)
    # A row whose cotangent is 0 gets the gradient 0, even if it holds NaN. Only rows that would be
    # NaN test the cotangent: forward mode transposes this function at 0, so the others must stay
    # linear there.
    spoiled, d = jnp.isnan(log_sum), jnp.zeros_like(p)
    if dloss is not None:
        spread = options.smoothing / rows.size(p.dtype)
        target = is_label.astype(p.dtype) * (1 - options.smoothing) + spread
        unused = ignored | ((unknown | spoiled) & (dloss == 0))
        d += dloss * jnp.where(unused, 0, jnp.where(unknown, jnp.nan, (p - target) * cap_slope))
    if dlogsumexp is not None:
        d += dlogsumexp * jnp.where(spoiled & (dlogsumexp == 0), 0, p * cap_slope)
    return {"dlogits": d}
