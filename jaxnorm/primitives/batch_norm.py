"""Batch norm in training: moments, a collective, and normalising with the result.

Its tangent is two linear primitives with the collective between them, so JAX's own rules serve
every kind of mapped axis. Transposed, the second reads x and dy for each channel's two sums, and
the first reads them again to write dx: the five passes that any implementation needs.
"""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..reference.moments import pool
from ..reference.rows import Rows, widen
from . import channel_norm
from .call import Arrays, Call, Slot
from .moments import moments
from .partitioning import align
from .tangent import without_zeros


class Replicas(NamedTuple):
    """The mapped instances that share statistics."""

    axis_name: Hashable | None = None
    groups: tuple[tuple[int, ...], ...] | None = None

    def size(self) -> int:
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


def train(call: Call, replicas: Replicas, operands: Arrays) -> Arrays:
    """`y` and the statistics."""
    stats = moments(call, operands["x"])
    if replicas.axis_name is not None:
        stats = pool(stats, call.options.epsilon, replicas.total, replicas.size())
    used = {name: stats[name] for name in ("mean", "correction", "rstd")}
    return stats | {"y": _normalise(call, replicas, align(operands | used))}


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _normalise(call: Call, replicas: Replicas, operands: Arrays) -> Array:
    """With x's own statistics. The rule below follows them from x, and ignores their tangents."""
    return channel_norm.batch_norm(call, **operands)["y"]


def _normalise_jvp(
    call: Call, replicas: Replicas, primals: tuple[Arrays], tangents: tuple[Mapping[str, Any]]
) -> tuple[Array, Array]:
    (operands,), given, tangent = (
        primals,
        without_zeros(tangents[0]),
        channel_norm.batch_norm.tangent,
    )
    x, real = operands["x"], operands["rstd"].dtype
    residuals = {name: operands[name] for name in channel_norm.keep(call, operands)}
    whole: Arrays = {name: given[name] for name in ("dx", "dshortcut") if name in given}
    affine: Arrays = {name: widen(given[name]) for name in ("dscale", "dbias") if name in given}
    terms = []
    if whole:
        sums = (Slot(name, real, call.axes) for name in ("shift", "stretch"))
        local = tangent(call.replace(results=(*call.results, *sums)), x, residuals, whole)
        terms.append(local["y"])
    if "dx" in whole:
        # How far the mean and the standard deviation move, in units of the latter.
        size = jnp.maximum(Rows(x.shape, call.axes).size(real) * replicas.size(), 1)
        shift, stretch = replicas.total(jnp.stack([local["shift"], local["stretch"]])) / size
        moves = align({"x": x, "dbias": shift, "dscale": stretch})
        factor = call.options.scale_offset + widen(operands["scale"]) if "scale" in operands else 1
        for name in ("dbias", "dscale"):
            moved = -factor * moves[name]
            affine[name] = affine[name] + moved if name in affine else moved
    if affine:
        terms.append(tangent(call, x, residuals, affine)["y"])
    return _normalise(call, replicas, operands), sum(terms[1:], terms[0])


_normalise.defjvp(_normalise_jvp, symbolic_zeros=True)
