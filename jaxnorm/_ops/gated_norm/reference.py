"""RMS norm with a gate before or after it, in plain JAX."""

from typing import NamedTuple

from jax import Array

from ...primitives.axes import Rows, widen
from ..activation import ACTIVATIONS, pull_back
from ..norm import reference as norm


class GatedNormOptions(NamedTuple):
    norm: norm.NormOptions
    gate_activation: str | None
    gate_first: bool


def forward(
    rows: Rows, options: GatedNormOptions, x: Array, gate: Array, scale: Array | None = None
) -> dict[str, Array]:
    opened = ACTIVATIONS[options.gate_activation](widen(gate))
    if options.gate_first:
        return norm.forward(rows, options.norm, widen(x) * opened, scale)
    results = norm.forward(rows, options.norm, x, scale)
    return results | {"y": results["y"] * opened}


def backward(
    rows: Rows,
    options: GatedNormOptions,
    x: Array,
    gate: Array,
    rstd: Array,
    dy: Array,
    scale: Array | None = None,
) -> dict[str, Array]:
    x, gate, dy = widen(x), widen(gate), widen(dy)
    opened = ACTIVATIONS[options.gate_activation](gate)
    if options.gate_first:
        found = norm.backward(rows, options.norm, x * opened, rstd, scale=scale, dy=dy)
        dx, dopened = found["dx"] * opened, found["dx"] * x
    else:
        found = norm.backward(rows, options.norm, x, rstd, scale=scale, dy=dy * opened)
        dx, dopened = found["dx"], dy * norm.rms_result(options.norm, x, rstd, scale)
    return found | {"dx": dx, "dgate": pull_back(options.gate_activation, gate, dopened)}
