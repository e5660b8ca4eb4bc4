"""Softmax and log-softmax, in plain JAX."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...primitives.axes import Rows, widen


class SoftmaxOptions(NamedTuple):
    log: bool
    fixed_scale: float  # Unless there is an operand `scale`.
    soft_cap: float | None


def capped(t: Array, soft_cap: float | None) -> tuple[Array, Array | float]:
    """The capped value and its derivative. A cap beyond the type's range counts as none."""
    limits = jnp.finfo(t.dtype)
    if soft_cap is None or soft_cap > float(limits.max):
        return t, 1.0
    cap = max(soft_cap, float(limits.smallest_normal))
    if cap < 2.0**60:
        tanh = jnp.tanh(t / cap)
        return cap * tanh, 1 - tanh * tanh
    # Neither 1 / cap nor t / cap may be subnormal: XLA's CPU code would take it for 0.
    is_linear = jnp.abs(t) < cap * float(limits.eps)
    tanh = jnp.tanh(jnp.where(is_linear, 0, t / 16) / (cap / 16))
    return jnp.where(is_linear, t, cap * tanh), 1 - tanh * tanh


def _scaled(x: Array, scale: Array | float) -> Array:
    """An infinite x stays infinite as the scale moves, and so adds nothing to its derivatives."""
    if isinstance(scale, float):
        return x * scale
    infinite = jnp.isinf(x)
    return jnp.where(infinite, x * lax.stop_gradient(scale), jnp.where(infinite, 0, x) * scale)


def _kept(rows: Rows, like: Array, where: Array | None, last_key: Array | None) -> Array | None:
    if last_key is None:
        return where
    visible = rows.positions(like, -1).astype(jnp.int32) <= last_key
    return visible if where is None else visible & where


def _masked(kept: Array | None, array: Array, filler: float) -> Array:
    return array if kept is None else jnp.where(kept, array, filler)


def below_maximum(rows: Rows, logits: Array) -> tuple[Array, Array]:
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
        logits, self.cap_slope = capped(_scaled(self.x, scale), options.soft_cap)
        logits = logits if bias is None else logits + widen(bias)
        self.below, self.maximum = below_maximum(rows, _masked(kept, logits, -jnp.inf))
        exps = jnp.exp(self.below)
        total = rows.sum(exps)
        # A row whose sum is 0 or NaN gets its NaN by an addition. Dividing by that sum would also
        # make the derivatives of masked entries NaN.
        regular, self.is_empty = total > 0, total == 0
        total, spoiled = (
            jnp.where(regular, total, 1),
            jnp.where(regular, jnp.zeros_like(total), jnp.nan),
        )
        self.log_sum = jnp.log(total) + spoiled
        self.probabilities = _masked(kept, exps / total + spoiled, 0)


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
    # As in common/exp_sums.h: a row that is masked entirely must not set off `jax_debug_nans`.
    log_sum = jnp.where(row.is_empty, jnp.finfo(row.log_sum.dtype).min, row.log_sum)
    return {"y": y, "maximum": row.maximum, "log_sum": log_sum}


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
