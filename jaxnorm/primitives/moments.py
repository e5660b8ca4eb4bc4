"""Moments over any axes. Their tangent's transpose is one pointwise kernel."""

import itertools
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..reference.moments import STATISTICS, pool
from ..reference.rows import Rows, arithmetic_type
from . import channel_norm
from .call import Arrays, Call, Shape, Slot
from .tangent import Tangent

_tangent = Tangent(channel_norm.declare_given_backward("moments"))


def _kernel_axes(shape: Shape, axes: tuple[int, ...]) -> tuple[int, ...]:
    """As much of `axes` as a kernel takes in place: one run, or two if they end the shape."""
    present = (axis for axis in range(-len(shape), 0) if shape[axis] != 1)
    every = [
        (reduced, tuple(run)) for reduced, run in itertools.groupby(present, axes.__contains__)
    ]
    runs = [run for reduced, run in every if reduced]
    choices = [*runs, *([runs[-2] + runs[-1]] if len(runs) > 1 and every[-1][0] else [])]

    def size(run: tuple[int, ...]) -> int:
        return math.prod(2**20 if jax.export.is_symbolic_dim(shape[a]) else shape[a] for a in run)

    chosen = max(choices, key=size, default=())
    return tuple(axis for axis in axes if axis in chosen or shape[axis] == 1)


def _part_call(call: Call, x: Array, *names: str) -> Call:
    axes = call.axes if 0 in x.shape else _kernel_axes(x.shape, call.axes)
    options = call.options._replace(activation=None)
    return call.replace(
        options=options,
        axes=axes,
        results=tuple(Slot(name, arithmetic_type(x.dtype), axes) for name in names),
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def moments(call: Call, x: Array) -> Arrays:
    """`mean`, its `correction`, `var`, `rstd` and `std`, with size 1 on the call's axes."""
    part = _part_call(call, x, *STATISTICS)
    stats = channel_norm.moments(part, {"x": x})
    if rest := tuple(axis for axis in call.axes if axis not in part.axes):
        count = Rows(x.shape, rest).size(stats["var"].dtype)
        stats = pool(stats, call.options.epsilon, partial(jnp.sum, axis=rest, keepdims=True), count)
    rstd, var = stats["rstd"], stats["var"]
    return stats | {"std": jnp.where(jnp.isinf(var), 1 / rstd, jnp.sqrt(var))}


@moments.defjvp
def _moments_jvp(call: Call, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    (x,), (dx,) = primals, tangents
    stats, part = moments(call, x), _part_call(call, x, "shift", "stretch")
    sums = _tangent(
        part, x, {"x": x, "mean": stats["mean"], "correction": stats["correction"]}, {"dx": dx}
    )
    rstd, std = stats["rstd"], stats["std"]
    size = Rows(x.shape, call.axes).size(std.dtype)
    shift, stretch = (
        sums[name].sum(call.axes, keepdims=True) / size for name in ("shift", "stretch")
    )
    return stats, {
        "mean": shift,
        "correction": jnp.zeros_like(shift),
        "var": 2 * stretch,
        "rstd": -stretch * rstd * rstd * rstd,
        "std": jnp.where(std == 0, 0, stretch / jnp.where(std == 0, 1, std)),
    }
