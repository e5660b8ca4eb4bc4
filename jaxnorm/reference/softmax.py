"""Softmax, log-softmax and cross-entropy."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .rows import Rows, widen


class SoftmaxOptions(NamedTuple):
    log: bool
    fixed_scale: float  # Unless there is an operand `scale`.
    soft_cap: float | None


class LossOptions(NamedTuple):
    smoothing: float
    ignore_index: int | None
    soft_cap: float | None


def _capped(t: Array, soft_cap: float | None) -> tuple[Array, Array | float]:
    """The value and the slope."""
    if soft_cap is None:
        return t, 1.0
    tanh = jnp.tanh(t / soft_cap)
    return soft_cap * tanh, 1 - tanh * tanh


def _kept(rows: Rows, like: Array, where: Array | None, last_key: Array | None) -> Array | None:
    if last_key is None:
        return where
    visible = rows.positions(like, -1).astype(jnp.int32) <= last_key
    return visible if where is None else visible & where


def _masked(kept: Array | None, array: Array, filler: float) -> Array:
    return array if kept is None else jnp.where(kept, array, filler)


def _below_maximum(rows: Rows, logits: Array) -> tuple[Array, Array]:
    # The select also keeps XLA from fusing a product into the subtraction, unrounded.
    logits = jnp.where(logits < jnp.inf, logits, jnp.nan)
    maximum = jnp.maximum(rows.max(lax.stop_gradient(logits)), jnp.finfo(logits.dtype).min)
    return logits - maximum, maximum


class _Softmax:
    def __init__(
        self,
        rows: Rows,
        options: SoftmaxOptions,
        x: Array,
        kept: Array | None,
        scale: Array | float,
        bias: Array | None,
    ) -> None:
        self.x = _masked(kept, widen(x), 0)
        logits, self.cap_slope = _capped(self.x * scale, options.soft_cap)
        logits = logits if bias is None else logits + widen(bias)
        self.below, self.maximum = _below_maximum(rows, _masked(kept, logits, -jnp.inf))
        exps = jnp.exp(self.below)
        total = rows.sum(exps)
        # An irregular row gets its NaN by addition, so that masked entries have finite derivatives.
        regular = total > 0
        total, spoilt = (
            jnp.where(regular, total, 1),
            jnp.where(regular, jnp.zeros_like(total), jnp.nan),
        )
        self.log_sum = jnp.log(total) + spoilt
        self.probabilities = _masked(kept, exps / total + spoilt, 0)


def forward(
    rows: Rows,
    options: SoftmaxOptions,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    where: Array | None = None,
    last_key: Array | None = None,
) -> dict[str, Array]:
    kept = _kept(rows, x, where, last_key)
    row = _Softmax(rows, options, x, kept, options.fixed_scale if scale is None else scale, bias)
    y = _masked(kept, row.below - row.log_sum, -jnp.inf) if options.log else row.probabilities
    return {"y": y, "maximum": row.maximum, "log_sum": row.log_sum}


def backward(
    rows: Rows,
    options: SoftmaxOptions,
    dy: Array,
    x: Array | None = None,
    y: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    where: Array | None = None,
    last_key: Array | None = None,
    **saved: Array,
) -> dict[str, Array]:
    """The saved maximum goes unused: a kernel may have rounded a huge logit differently."""
    factor = options.fixed_scale if scale is None else scale
    kept: Array | None
    if y is not None:
        kept, p = y != 0, widen(y)
    else:
        assert x is not None
        kept = _kept(rows, x, where, last_key)
        row = _Softmax(rows, options, x, kept, factor, bias)
        p = row.probabilities
    d = _masked(kept, widen(dy), 0)
    d = d if options.log else d * p
    dlogits = _masked(kept, d - p * rows.sum(d), 0)
    if y is not None:
        return {"dx": dlogits * factor, "dbias": dlogits}
    d = dlogits * row.cap_slope
    return {"dx": d * factor, "dbias": dlogits, "dscale": d * jnp.where(jnp.isinf(row.x), 0, row.x)}


def _labelled(
    rows: Rows, options: LossOptions, logits: Array, labels: Array
) -> tuple[Array, Array, Array]:
    """Where each row's label is, whether it is ignored, and whether it is out of range."""
    is_label = rows.positions(logits, -1).astype(jnp.int32) == labels
    ignored = (
        jnp.zeros(labels.shape, bool)
        if options.ignore_index is None
        else labels == options.ignore_index
    )
    return (
        is_label,
        ignored,
        (labels < 0) | (labels >= jnp.asarray(rows.shape[-1]).astype(jnp.int32)),
    )


def loss_forward(
    rows: Rows, options: LossOptions, logits: Array, labels: Array
) -> dict[str, Array]:
    is_label, ignored, unknown = _labelled(rows, options, logits, labels)
    below, maximum = _below_maximum(rows, _capped(widen(logits), options.soft_cap)[0])
    total = rows.sum(jnp.exp(below))
    log_sum = jnp.where(total > 0, jnp.log(total), jnp.nan)
    gap = -rows.sum(jnp.where(is_label, below, 0))
    if options.smoothing:
        mean_gap = -rows.sum(below / rows.size(below.dtype))
        gap = (1 - options.smoothing) * gap + options.smoothing * mean_gap
    loss = jnp.where(ignored, 0, jnp.where(unknown, jnp.nan, log_sum + gap))
    return {"loss": loss, "logsumexp": maximum + log_sum, "maximum": maximum, "log_sum": log_sum}


def loss_backward(
    rows: Rows,
    options: LossOptions,
    logits: Array,
    labels: Array,
    maximum: Array,
    log_sum: Array,
    dloss: Array | None = None,
    dlogsumexp: Array | None = None,
) -> dict[str, Array]:
    is_label, ignored, unknown = _labelled(rows, options, logits, labels)
    z, cap_slope = _capped(widen(logits), options.soft_cap)
    p = jnp.exp((z - maximum) - log_sum)
    # An ignored row's logits may be anything, unless its log-sum-exp has a cotangent.
    spoilt = ignored & jnp.isnan(log_sum)
    d = jnp.zeros_like(p)
    if dloss is not None:
        target = is_label.astype(p.dtype) * (1 - options.smoothing) + options.smoothing / rows.size(
            p.dtype
        )
        slope = jnp.where(ignored, 0, jnp.where(unknown, jnp.nan, (p - target) * cap_slope))
        d += dloss * slope
    if dlogsumexp is not None:
        d += dlogsumexp * jnp.where(spoilt & (dlogsumexp == 0), 0, p * cap_slope)
    return {"dlogits": d}
