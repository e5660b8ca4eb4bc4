"""Batch norm over a named axis: moments, a collective, and normalising with the result.

Its tangent is two linear primitives with the collective between them, so JAX's own rules serve
every kind of mapped axis. Their transposes are the backward pass: one kernel reads x and dy for
each channel's two sums, and after the collective another reads them again and writes dx.

The *moves* of x are the tangents of its mean and of its deviation, each divided by the deviation.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal

from ...primitives.autodiff import without_zeros
from ...primitives.axes import Rows, widen
from ...primitives.call import Arrays, Call, Slot
from ...primitives.sharding.partitioning import align
from ..moments.derivative import moments
from ..moments.reference import pool
from ..norm.reference import SAVED
from . import kernels, relu
from .replicas import Replicas

Primals = tuple[Arrays]
Tangents = tuple[Mapping[str, Any]]


def train(call: Call, replicas: Replicas, operands: Arrays) -> Arrays:
    """`y` and the statistics."""
    local = moments(call, operands["x"])
    stats = pool(local, call.options.epsilon, replicas.total, replicas.size())
    operands = align(operands | {name: stats[name] for name in SAVED})
    # JAX may trace a derivative rule after a vmap has ended, and its axis with it. So the
    # collective stands between two rules. Only its tangent is used: XLA drops the rest.
    y, moves = _before_joining(call, operands)
    return stats | {"y": _after_joining(call, operands, y, replicas.total(moves) / replicas.size())}


def _own_tangent(call: Call, operands: Arrays, given: Arrays) -> tuple[Array | None, Array | None]:
    """What x and the shortcut add to y's tangent under fixed statistics, and x's moves."""
    whole: Arrays = {name: given[name] for name in ("dx", "dshortcut") if name in given}
    if not whole:
        return None, None
    x, real = operands["x"], operands["rstd"].dtype
    sums = (Slot(name, real, call.axes) for name in ("shift", "stretch"))
    local = _tangent(call.replace(results=(*call.results, *sums)), operands, whole)
    if "dx" not in whole:
        return local["y"], None
    size = jnp.maximum(Rows(x.shape, call.axes).size(real), 1)
    return local["y"], jnp.stack([local["shift"], local["stretch"]]) / size


def _whole_tangent(
    call: Call, operands: Arrays, given: Arrays, own: Array | None, moves: Array | None
) -> Array:
    """Adds the parameters' part. A move of the statistics acts as a change of those."""
    affine: Arrays = {name: widen(given[name]) for name in ("dscale", "dbias") if name in given}
    if moves is not None:
        shift, stretch = moves
        aligned = align({"x": operands["x"], "dbias": shift, "dscale": stretch})
        factor = call.options.scale_offset + widen(operands["scale"]) if "scale" in operands else 1
        for name in ("dbias", "dscale"):
            moved = -factor * aligned[name]
            affine[name] = affine[name] + moved if name in affine else moved
    terms = [] if own is None else [own]
    if affine:
        terms.append(_tangent(call, operands, affine)["y"])
    return sum(terms[1:], terms[0])


def _tangent(call: Call, operands: Arrays, tangents: Arrays) -> Arrays:
    call = relu.differentiated(call, operands)
    residuals = {name: operands[name] for name in kernels.residuals(call, operands)}
    return kernels.batch_norm_with_stats.tangent(call, operands["x"], residuals, tangents)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _before_joining(call: Call, operands: Arrays) -> tuple[Array, Array]:
    """y, and zeros whose tangent is the moves. They are computed from y, to be mapped as y is."""
    y = kernels.batch_norm_with_stats(call, **operands)["y"]
    zero = jnp.zeros((), operands["rstd"].dtype)
    carrier = jnp.where((y > 0).any(call.axes, keepdims=True), zero, zero)
    return y, jnp.stack([carrier, carrier])


@partial(_before_joining.defjvp, symbolic_zeros=True)
def _before_joining_jvp(call: Call, primals: Primals, tangents: Tangents) -> Any:
    results = _before_joining(call, *primals)
    found = _own_tangent(call, *primals, without_zeros(tangents[0]))
    return results, tuple(
        zero_from_primal(result, symbolic_zeros=True) if tangent is None else tangent
        for result, tangent in zip(results, found, strict=True)
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _after_joining(call: Call, operands: Arrays, y: Array, moves: Array) -> Array:
    return y


@partial(_after_joining.defjvp, symbolic_zeros=True)
def _after_joining_jvp(call: Call, primals: Any, tangents: Any) -> tuple[Array, Array]:
    given = without_zeros(tangents[0] | {"y": tangents[1], "moves": tangents[2]})
    tangent = _whole_tangent(call, primals[0], given, given.get("dy"), given.get("dmoves"))
    return _after_joining(call, *primals), tangent
