"""Calls on a mesh with automatic axes, whose shardings are known only when XLA asks for a shard.

Inside a `shard_map` over some of the axes, XLA numbers the devices along the others anew for each
call. Collectives need the real numbers. So such a call has one more operand, the *probe*, which is
split along each of those axes, and whose sharding therefore shows the new order.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding

from .. import compat
from ..compat import Context
from .exchange import with_exchanges
from .partitioner import Partitioner
from .specs import Placed
from .tilings import name_tilings


def lower(ctx: Context, partitioner: Partitioner, label: str, values: Sequence[Any]) -> Any:
    x64, (outer, free) = jax.enable_x64.value, compat.mesh_and_free_axes(ctx)
    ins, outs = partitioner.factors()
    count, operand_count = compat.free_device_count(ctx), len(ins)
    if outer:
        ctx, values = compat.with_probe(ctx, values, free)
        ins = [*ins, [f"probe{axis}" for axis in range(len(free))]]

    def split(_: Any, operands: Any, results: Any) -> Any:
        arrays = [*operands[operand_count:], *operands[:operand_count], *results]
        mesh, specs = name_tilings([compat.tiling_of(a.sharding, a.ndim, count) for a in arrays])
        placed = [Placed(a.shape, spec) for a, spec in zip(arrays, specs, strict=True)]
        probe, given, wanted = (
            placed[: bool(outer)],
            placed[bool(outer) : len(ins)],
            placed[len(ins) :],
        )
        chosen = partitioner.split(mesh, given, wanted)
        program, in_specs, out_specs = with_exchanges(*chosen, given, wanted, mesh.shape)

        def on_shard(*shards: Array) -> Sequence[Array]:
            # XLA may trace it on a thread of its own, which lacks the caller's `enable_x64`. On the
            # caller's, a mesh with explicit axes would add shardings to one device's program.
            with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return program(*shards[:operand_count])

        sides = out_specs, (*in_specs, *(own.spec for own in probe))
        whole = (
            _whole_mesh(outer, dict(zip(free, probe[0].splits(), strict=True)), mesh)
            if outer
            else mesh
        )
        return whole, on_shard, *jax.tree.map(partial(NamedSharding, mesh), sides)

    # On several devices, JAX takes only the types from this function.
    types = [(aval.shape, aval.dtype) for aval in ctx.avals_out]
    partitioned = custom_partitioning(lambda *_: [jnp.zeros(*own) for own in types])
    rule = " -> ".join(", ".join(map(" ".join, side)) for side in (ins, outs))
    partitioned.def_partition(split, decode_shardings=False, sharding_rule=rule)
    return compat.lower_partitioned(ctx, partitioned, f"{label} {x64} {outer} {free}", values)


def _whole_mesh(
    outer: Mapping[Any, int], parts: Mapping[Any, Any], own: AbstractMesh
) -> AbstractMesh:
    """The `shard_map`'s mesh, with each free axis replaced by its `parts`, which are `own` axes."""
    names = [part for name in outer for part in parts.get(name, [name])]
    if not {*own.axis_names} <= {*names}:
        raise NotImplementedError("XLA has changed the probe's sharding")
    sizes = {**outer, **own.shape}
    return AbstractMesh(tuple(sizes[name] for name in names), tuple(names))
