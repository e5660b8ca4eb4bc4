"""A centred norm in which a kernel only measures, and XLA does the rest.

XLA joins that rest with the norm's neighbours, as it does the usual formula. The definition would
not serve: its accurate statistics read x three times, and its backward pass has four sums.
"""

import jax.numpy as jnp

from ..primitives.axes import Rows, widen
from ..primitives.call import Arrays, Call
from .activation import pull_back
from .channel_norm.reference import standardize
from .channel_norm.split import plane_of
from .moments.kernels import measure
from .norm.reference import SAVED, Centered, affine, plus_statistics


def why_joined(call: Call) -> str:
    is_wanted = call.options.joins_neighbors and not call.across
    return "XLA joins it with its neighbours" if is_wanted else ""


def forward(rows: Rows, call: Call, operands: Arrays) -> Arrays:
    stats = measure(call, operands["x"])
    return stats | standardize(rows, call.options, **operands, **{n: stats[n] for n in SAVED})


def backward(rows: Rows, call: Call, operands: Arrays) -> Arrays:
    """Two sums for each channel give the parameters' gradients, and what dx needs of its group."""
    options, scale = call.options, operands.get("scale")
    centered = Centered.of(operands["x"], operands["rstd"], operands["mean"], None)
    # The correction is applied to the sums, so that the full-size passes need not read it.
    rough, offset = centered.normalized(), -operands["correction"] * centered.unit * centered.rstd
    dz = widen(operands["dy"]) if "dy" in operands else jnp.zeros_like(rough)
    if options.activation:
        z = affine(rough + offset, options, scale, operands.get("bias"), operands.get("shortcut"))
        dz = pull_back(options.activation, z, dz)

    plane, size = plane_of(call, operands), rows.size(dz.dtype)
    dbias = dz.sum(plane, keepdims=True)
    dscale = (dz * rough).sum(plane, keepdims=True) + offset * dbias
    stretch, shift = (
        -affine(own, options, scale).sum(rows.axes, keepdims=True) / size for own in (dscale, dbias)
    )
    dx = affine(dz, options, scale, rough * stretch, shift + offset * stretch)
    dx = plus_statistics(rows, centered.times_rstd(dx), **operands)
    return {"dx": dx, "dscale": dscale, "dbias": dbias, "dshortcut": dz}
