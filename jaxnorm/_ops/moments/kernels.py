"""Moments over any axes. Their tangent's transpose is one pointwise kernel."""

import itertools
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ...primitives.autodiff import Tangent
from ...primitives.axes import Rows, arithmetic_type
from ...primitives.call import Arrays, Call, ColumnTarget, Shape, Signature, Slot
from ...primitives.kernel import Kernel
from ..channel_norm.kernels import standardize_backward
from ..channel_norm.split import pooled
from ..magnitudes import huge_and_shrink
from ..norm import kernels as norm
from . import reference
from .reference import STATISTICS, deviation, pool

_kernel: Kernel = Kernel(
    Signature(
        name="moments",
        columns=ColumnTarget("jaxnorm_group_norm_forward"),
        roles=norm.ROLES,
        definition=reference.moments,
        attributes=norm.attributes,
        across_shards=lambda _, rows, call, operands: pooled(
            _kernel.signature, rows, call, operands["x"]
        ),
    )
)
_tangent = Tangent(standardize_backward("moments"))


def _kernel_axes(shape: Shape, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The largest part of `axes` that a kernel reduces without a transpose.

    That is one run of neighbouring axes, or the last two runs if they end the shape. The caller
    pools the results over the remaining axes.
    """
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
    stats = _kernel(part, {"x": x})
    if rest := tuple(axis for axis in call.axes if axis not in part.axes):
        count = Rows(x.shape, rest).size(stats["var"].dtype)
        stats = pool(stats, call.options.epsilon, partial(jnp.sum, axis=rest, keepdims=True), count)
    return stats | {"std": deviation(stats["var"], stats["rstd"])}


@moments.defjvp
def _moments_jvp(call: Call, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    (x,), (dx,) = primals, tangents
    stats, part = moments(call, x), _part_call(call, x, "shift", "stretch")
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
