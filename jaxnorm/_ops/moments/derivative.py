"""Moments with their tangent, whose transpose is one pointwise kernel."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ...primitives.autodiff import Tangent
from ...primitives.axes import Rows
from ...primitives.call import Arrays, Call
from ..channel_norm.kernels import standardize_backward
from ..magnitudes import huge_and_shrink
from .kernels import measure, part_call
from .reference import deviation

_tangent = Tangent(standardize_backward("moments"))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def moments(call: Call, x: Array) -> Arrays:
    """`mean`, its `correction`, `var`, `rstd` and `std`, with size 1 on the call's axes."""
    stats = measure(call, x)
    return stats | {"std": deviation(stats["var"], stats["rstd"])}


@moments.defjvp
def _moments_jvp(call: Call, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    (x,), (dx,) = primals, tangents
    stats, part = moments(call, x), part_call(call, x, "shift", "stretch")
    rstd, std = stats["rstd"], stats["std"]
    size = Rows(x.shape, call.axes).size(std.dtype)

    def averages(**unit: Array) -> list[Array]:
        """The means of `dx * unit` and of `(x - mean) * dx * unit**2`."""
        saved = {"x": x, "mean": stats["mean"], "correction": stats["correction"], **unit}
        sums = _tangent(part, x, saved, {"dx": dx}).values()
        return [each.sum(call.axes, keepdims=True) / size for each in sums]

    shift, stretch = averages()
    # The gradient of `std` has the factor 1 / (size * std), which would underflow for a huge `std`.
    # So that case is computed on scaled values.
    huge, _ = huge_and_shrink(std)
    unit = jnp.where(std > huge, 1 / huge, jnp.ones_like(std))
    _, scaled = averages(rstd=unit)
    return stats, {
        "mean": shift,
        "correction": jnp.zeros_like(shift),
        "var": 2 * stretch,
        "rstd": -stretch * rstd * rstd * rstd,
        "std": jnp.where(std == 0, 0, scaled / jnp.where(std == 0, 1, std * unit * unit)),
    }
