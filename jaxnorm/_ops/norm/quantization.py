"""values = clip(round(y / scale), lowest, highest)"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...primitives.axes import Rows

# As in common/quantize.h. Exports hold these numbers, so they never change.
ROUNDING_NUMBERS = {"even": 0, "away": 1}
ROUNDINGS = {"even": lax.RoundingMethod.TO_NEAREST_EVEN, "away": lax.RoundingMethod.AWAY_FROM_ZERO}


class QuantizeOptions(NamedTuple):
    dtype: np.dtype
    rounding: str
    lowest: float
    highest: float


def quantize(
    rows: Rows, options: QuantizeOptions, y: Array, scale: Array | None
) -> dict[str, Array]:
    if scale is None:
        largest = rows.max(jnp.abs(y)).astype(jnp.float32)
        # Never subnormal, so that a row of zeros or of tiny values stays finite.
        scale = jnp.maximum(largest / options.highest, np.finfo(np.float32).smallest_normal)
        scale = jnp.where(rows.sum(jnp.isnan(y).astype(jnp.float32)) > 0, jnp.nan, scale)
    divisor = scale.astype(y.dtype)
    steps = y / divisor
    if options.dtype == jnp.int8:
        # XLA multiplies by a reciprocal, which can move a tie to either side.
        tie = jnp.floor(steps) + 0.5
        steps = jnp.where(tie * divisor == y, tie, steps)
        steps = lax.round(steps, ROUNDINGS[options.rounding])
    steps = jnp.clip(steps, options.lowest, options.highest)
    if options.dtype == jnp.int8:
        steps = jnp.where(jnp.isnan(steps), 0, steps)
    return {"quantized": steps.astype(options.dtype), "row_scale": scale}
