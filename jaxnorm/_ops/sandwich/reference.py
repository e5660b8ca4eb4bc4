"""The RMS norm of `total = residual + rms_norm(x, x_scale)`, in plain JAX."""

from typing import NamedTuple

from jax import Array

from ...primitives.axes import Rows, widen
from ..add_norm.reference import rounded_to
from ..norm import reference as norm


class SandwichOptions(NamedTuple):
    inner: norm.NormOptions
    outer: norm.NormOptions


def forward(
    rows: Rows,
    options: SandwichOptions,
    x: Array,
    residual: Array,
    x_scale: Array | None = None,
    scale: Array | None = None,
) -> dict[str, Array]:
    inner = norm.forward(rows, options.inner, x, x_scale)
    total = rounded_to(inner["y"] + widen(residual), residual.dtype)
    return norm.forward(rows, options.outer, total, scale) | {
        "total": total,
        "x_rstd": inner["rstd"],
    }


def backward(
    rows: Rows,
    options: SandwichOptions,
    x: Array,
    total: Array,
    x_rstd: Array,
    rstd: Array,
    x_scale: Array | None = None,
    scale: Array | None = None,
    dy: Array | None = None,
    dtotal: Array | None = None,
) -> dict[str, Array]:
    outer = norm.backward(rows, options.outer, total, rstd, scale=scale, dy=dy)
    d = outer["dx"] if dtotal is None else outer["dx"] + widen(dtotal)
    inner = norm.backward(rows, options.inner, x, x_rstd, scale=x_scale, dy=d)
    return {
        "dx": inner["dx"],
        "dresidual": d,
        "dx_scale": inner["dscale"],
        "dscale": outer["dscale"],
    }
