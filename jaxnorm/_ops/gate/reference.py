"""`activation(x + x_bias) * (up + up_bias)`, in plain JAX."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...primitives.axes import Rows, widen
from ..activation import ACTIVATIONS, pull_back
from ..dropout.reference import biased


class GateOptions(NamedTuple):
    activation: str | None
    up_first: bool = False  # In a packed array.

    def halves(self, first: Array, second: Array) -> tuple[Array, Array]:
        """From the packed order to (x, up), or back."""
        return (second, first) if self.up_first else (first, second)


def forward(
    rows: Rows,
    options: GateOptions,
    x: Array,
    up: Array,
    x_bias: Array | None = None,
    up_bias: Array | None = None,
) -> dict[str, Array]:
    return {"y": ACTIVATIONS[options.activation](biased(x, x_bias)) * biased(up, up_bias)}


def backward(
    rows: Rows,
    options: GateOptions,
    x: Array,
    up: Array,
    dy: Array,
    x_bias: Array | None = None,
    up_bias: Array | None = None,
) -> dict[str, Array]:
    z = biased(x, x_bias)
    dx = pull_back(options.activation, z, widen(dy) * biased(up, up_bias))
    dup = widen(dy) * ACTIVATIONS[options.activation](z)
    return {"dx": dx, "dup": dup, "dx_bias": dx, "dup_bias": dup}


def packed_forward(
    rows: Rows, options: GateOptions, packed: Array, **others: Array
) -> dict[str, Array]:
    return forward(rows, options, *options.halves(*jnp.split(packed, 2, -2)), **others)


def packed_backward(
    rows: Rows, options: GateOptions, packed: Array, **others: Array
) -> dict[str, Array]:
    found = backward(rows, options, *options.halves(*jnp.split(packed, 2, -2)), **others)
    return found | {"dpacked": jnp.concatenate(options.halves(found["dx"], found["dup"]), -2)}
