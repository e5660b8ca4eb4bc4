"""Batch norm in training: moments, a collective, and normalising with the result.

Its tangent is two linear primitives with the collective between them, so JAX's own rules serve every
kind of mapped axis. Transposed, the second reads x and dy for each channel's two sums, and the first
reads them again to write dx: the five passes that any implementation needs.
"""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..reference.moments import STATISTICS, pool
from ..reference.rows import Rows, arithmetic_type, widen
from . import channel_norm
from .call import Arrays, Call, Slot
from .partitioning import align
from .tangent import without_zeros

_moments = channel_norm.declare_moments("batch_norm_stats")


class Replicas(NamedTuple):
    """The mapped instances that share statistics."""

    axis_name: Hashable | None = None
    groups: tuple[tuple[int, ...], ...] | None = None

    def count(self) -> int:
        if self.axis_name is None:
            return 1
        return len(self.groups[0]) if self.groups else lax.axis_size(self.axis_name)

    def total(self, array: Array) -> Array:
        if self.axis_name is None:
            return array
        if not self.groups:
            return lax.psum(array, self.axis_name)
        # Neither vmap nor shard_map's checks take a psum with groups.
        every, index = lax.all_gather(array, self.axis_name), lax.axis_index(self.axis_name)
        own = (sum(every[i] for i in group) for group in self.groups)
        member = (sum((index == i).astype(int) for i in group) > 0 for group in self.groups)
        return sum(
            (jnp.where(m, total, 0) for m, total in zip(member, own, strict=True)),
            jnp.zeros_like(array),
        )


def _as_varying_as(x: Array, arrays: Arrays) -> Arrays:
    aligned = align({"x": x, **arrays})
    return {name: aligned[name] for name in arrays}


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def train(call: Call, replicas: Replicas, operands: Arrays) -> Arrays:
    """`y` and the statistics. The operands are aligned."""
    x = operands["x"]
    slots = tuple(Slot(name, arithmetic_type(x.dtype), call.axes) for name in STATISTICS)
    stats = _moments(call.replace(results=slots), {"x": x})
    if replicas.axis_name is not None:
        stats = pool(stats, call.options.epsilon, replicas.total, replicas.count())
    return stats | channel_norm.batch_norm(
        call, **operands, **{name: stats[name] for name in STATISTICS[:3]}
    )


def _train_jvp(
    call: Call, replicas: Replicas, primals: tuple[Arrays], tangents: tuple[Mapping[str, Any]]
) -> tuple[Arrays, Arrays]:
    (operands,), given, tangent = (
        primals,
        without_zeros(tangents[0]),
        channel_norm.batch_norm.tangent,
    )
    x, results = operands["x"], train(call, replicas, operands)
    rstd, known = (
        results["rstd"],
        operands | _as_varying_as(x, {name: results[name] for name in STATISTICS[:3]}),
    )
    residuals = {name: known[name] for name in channel_norm.keep(call, known)}

    # How the mean and the logarithm of the standard deviation move, in units of the normalised x.
    shift = stretch = jnp.zeros_like(rstd)
    affine = {name: widen(given.pop(name)) for name in ("dscale", "dbias") if name in given}
    terms = []
    if given:
        sums = tuple(Slot(name, rstd.dtype, call.axes) for name in ("shift", "stretch"))
        local = tangent(call.replace(results=(*call.results, *sums)), x, residuals, given)
        terms.append(local["y"])
    if "dx" in given:
        size = Rows(x.shape, call.axes).size(rstd.dtype) * replicas.count()
        shift, stretch = replicas.total(
            jnp.stack([local["shift"], local["stretch"]])
        ) / jnp.maximum(size, 1)
        factor = call.options.scale_offset + widen(operands["scale"]) if "scale" in operands else 1
        for name, moved in _as_varying_as(x, {"dbias": shift, "dscale": stretch}).items():
            affine[name] = affine[name] - factor * moved if name in affine else -factor * moved
    if affine:
        terms.append(tangent(call, x, residuals, affine)["y"])
    return results, {
        "y": sum(terms[1:], terms[0]),
        "mean": shift / rstd,
        "correction": jnp.zeros_like(rstd),
        "rstd": -stretch * rstd,
        "var": 2 * stretch / rstd / rstd,
    }


train.defjvp(_train_jvp, symbolic_zeros=True)
