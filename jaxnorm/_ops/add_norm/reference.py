"""The norm of `total = residual + gate * dropout(x + x_bias)`, in plain JAX."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...primitives.axes import Rows, widen
from ..dropout import reference as dropout
from ..dropout.reference import DropoutOptions
from ..norm import reference as norm


class AddNormOptions(NamedTuple):
    dropout: DropoutOptions
    norm: norm.NormOptions


def _take(operands: dict[str, Array], *names: str) -> dict[str, Any]:
    return {name: operands.pop(name) for name in names if name in operands}


def rounded_to(array: Array, dtype: np.dtype) -> Array:
    """Rounds for certain: XLA removes a narrowing cast that a cast back follows."""
    stored = array.astype(dtype)
    if dtype == jnp.bfloat16:  # After the cast, or XLA keeps a float32 copy in memory.
        return lax.reduce_precision(stored, 8, 7)
    # `reduce_precision` would flush float16's subnormals. A barrier does not, but ends a fusion.
    return lax.optimization_barrier(stored) if dtype.itemsize < array.dtype.itemsize else stored


def forward(rows: Rows, options: AddNormOptions, **operands: Array) -> dict[str, Array]:
    parameters = _take(operands, "scale", "bias", "given_scale")
    total = dropout.forward(rows, options.dropout, **operands)["total"]
    rounded = rounded_to(total, operands["residual"].dtype)
    return {"total": rounded, **norm.forward(rows, options.norm, rounded, **parameters)}


def backward(
    rows: Rows,
    options: AddNormOptions,
    total: Array,
    dtotal: Array | None = None,
    **operands: Array,
) -> dict[str, Array]:
    branch = _take(operands, "x", "x_bias", "gate", "key", "rate")
    gradients = norm.backward(rows, options.norm, total, **operands)
    dtotal = gradients["dx"] if dtotal is None else gradients["dx"] + widen(dtotal)
    return gradients | dropout.backward(rows, options.dropout, dtotal, **branch)
