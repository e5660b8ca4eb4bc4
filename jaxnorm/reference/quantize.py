"""values = clip(round(y / scale), lowest, highest)"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .rows import Rows

# In the order of common/quantize.h.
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
    steps = jnp.clip(y / scale.astype(y.dtype), options.lowest, options.highest)
    if options.dtype == jnp.int8:
        steps = jnp.where(jnp.isnan(steps), 0, lax.round(steps, ROUNDINGS[options.rounding]))
    return {"quantized": steps.astype(options.dtype), "row_scale": scale}
