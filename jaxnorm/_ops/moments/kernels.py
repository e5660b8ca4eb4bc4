"""The kernel that only measures, over any axes."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...primitives.axes import Rows, arithmetic_type
from ...primitives.call import Arrays, Call, ColumnTarget, Role, Shape, Signature, Slot
from ...primitives.kernel import Kernel
from ..channel_norm.split import pooled
from . import reference
from .reference import STATISTICS, pool

_kernel: Kernel = Kernel(
    Signature(
        name="moments",
        columns=ColumnTarget("jaxnorm_group_norm_forward"),
        roles={"x": Role.FULL} | dict.fromkeys(STATISTICS, Role.ROW),
        definition=reference.moments,
        attributes=lambda options: {
            "epsilon": np.float64(options.epsilon),
            "scale_offset": np.float64(0),
            "activation": np.int64(0),
        },
        across_shards=lambda _, rows, call, operands: pooled(
            _kernel.signature, rows, call, operands["x"]
        ),
    )
)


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


def part_call(call: Call, x: Array, *names: str) -> Call:
    axes = call.axes if 0 in x.shape else _kernel_axes(x.shape, call.axes)
    options = call.options._replace(activation=None)
    return call.replace(
        options=options,
        axes=axes,
        results=tuple(Slot(name, arithmetic_type(x.dtype), axes) for name in names),
    )


def measure(call: Call, x: Array) -> Arrays:
    """The `STATISTICS`, with size 1 on the call's axes."""
    part = part_call(call, x, *STATISTICS)
    stats = _kernel(part, {"x": x})
    if rest := tuple(axis for axis in call.axes if axis not in part.axes):
        count = Rows(x.shape, rest).size(stats["var"].dtype)
        return pool(stats, call.options.epsilon, partial(jnp.sum, axis=rest, keepdims=True), count)
    return stats
