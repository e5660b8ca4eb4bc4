"""Norm, residual and norm, as in Gemma. Only `fuse` calls it."""

from functools import partial

import jax
from jax import Array

from ...primitives.call import Call, Slot
from .. import arguments as check
from . import kernels
from .reference import SandwichOptions


@partial(jax.jit, static_argnames=("options", "dtype", "implementation"))
def sandwich_rms_norm(
    x: Array,
    residual: Array,
    x_scale: Array | None = None,
    scale: Array | None = None,
    *,
    options: SandwichOptions,
    dtype: str | None = None,
    implementation: check.Implementation = None,
) -> tuple[Array, Array]:
    """`add_rms_norm(rms_norm(x, x_scale), residual, scale)`, without rounding the inner norm."""
    if not check.is_computed_like(residual.dtype, x):
        raise TypeError(f"x is {x.dtype}, so residual cannot be {residual.dtype}")
    call = Call(
        results=(Slot("y", check.written_type(dtype, x)), Slot("total", residual.dtype)),
        axes=(-1,),
        options=options,
        implementation=implementation,
    )
    results = kernels.sandwich(
        call,
        x=x,
        residual=residual,
        x_scale=check.parameter("x_scale", x_scale, x, (-1,)),
        scale=check.parameter("scale", scale, x, (-1,)),
    )
    return results["y"].astype(dtype or x.dtype), results["total"]
