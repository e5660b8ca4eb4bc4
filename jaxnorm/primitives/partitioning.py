"""Meshes. Every array of a call is sharded like the first, on each axis that it shares with it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding, PartitionSpec

from . import compat
from .call import Arrays, Call, Signature, Slot
from .compat import Context, Placement
from .record import Entry
from .shard import ShardRows, run_on_shard, shared_axes, spec_for

Program = Callable[..., Sequence[Array]]


def result_type(first: Any, slot: Slot) -> Any:
    """The abstract value of a result, from that of the call's first operand."""
    shape = slot.shape_in(first.shape)
    sharding = first.sharding.update(spec=spec_for(shape, first.shape, first.sharding.spec))
    return first.update(shape=shape, dtype=slot.dtype, weak_type=False, sharding=sharding)


def _explicit_sharding(aval: Any) -> NamedSharding | None:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def broadcast_like(array: Array, aval: Any) -> Array:
    return jnp.broadcast_to(array, aval.shape, out_sharding=_explicit_sharding(aval))


def zeros_of(first: Any, dtype: np.dtype, flat: tuple[int, ...]) -> Array:
    aval = result_type(first, Slot("", dtype, flat))
    zeros = jnp.zeros(aval.shape, dtype, out_sharding=_explicit_sharding(aval))
    return lax.pcast(zeros, tuple(aval.manual_axis_type.varying), to="varying")


def align(operands: Arrays) -> Arrays:
    """Shards every operand like the first, and lets all vary over the same manual mesh axes."""
    first, *_ = types = [*map(jax.typeof, operands.values())]
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in types))
    meshes = (aval.sharding.mesh for aval in types if aval.sharding.mesh.explicit_axes)
    mesh = next(meshes, None)

    def aligned(array: Array) -> Array:
        if mesh is not None:
            spec = spec_for(array.shape, first.shape, first.sharding.spec)
            array = jax.reshard(array, NamedSharding(mesh, spec))
        missing = varying - jax.typeof(array).manual_axis_type.varying
        return lax.pcast(array, tuple(sorted(missing)), to="varying")

    return {name: aligned(array) for name, array in operands.items()}


def partition(
    ctx: Context, signature: Signature, call: Call, whole: Program, entry: Entry
) -> tuple[Context, Program]:
    """What runs the kernel on each device's data. `whole` runs it on whole arrays."""
    placement = compat.placement(ctx)
    if placement is Placement.LOCAL:
        return ctx, whole
    shape = ctx.avals_in[0].shape

    def on_mesh(mesh: Any, spec: PartitionSpec) -> tuple[Program, Any, Any]:
        rows = ShardRows(shape, call.axes, spec, mesh.shape)
        if reason := rows.why_plain(signature):
            entry.update("xla", reason)
        program = partial(run_on_shard, signature, call, rows, [a.shape for a in ctx.avals_in])
        ins = tuple(spec_for(aval.shape, shape, spec) for aval in ctx.avals_in)
        return program, ins, [spec_for(aval.shape, shape, spec) for aval in ctx.avals_out]

    if placement is Placement.EXPLICIT:
        return ctx, _by_shard_map(ctx.avals_in[0].sharding, on_mesh)
    entry.is_provisional = True
    # Without a label, the persistent cache could serve another call's program for this one.
    label = set_xla_metadata(jaxnorm=f"{signature.name} {signature.overwrites} {call}")
    return compat.with_stand_in_mesh(ctx), label(_by_custom_partitioning(ctx, whole, on_mesh))


def _by_shard_map(sharding: Any, on_mesh: Callable[..., Any]) -> Program:
    mesh = sharding.mesh
    program, ins, outs = on_mesh(mesh, sharding.spec)
    mapped = jax.shard_map(program, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)
    shardings = [NamedSharding(mesh, spec) for spec in ins]
    return lambda *operands: mapped(*map(jax.reshard, operands, shardings))


def _by_custom_partitioning(ctx: Context, whole: Program, on_mesh: Callable[..., Any]) -> Program:
    shape = ctx.avals_in[0].shape

    def split(mesh: Any, operands: Any, _: Any) -> Any:
        program, ins, outs = on_mesh(mesh, operands[0].sharding.spec)
        return mesh, program, *jax.tree.map(partial(NamedSharding, mesh), (outs, ins))

    def factors(avals: Sequence[Any], side: str) -> str:
        # Axes with one name are sharded together. One that is not shared has a name of its own.
        return ", ".join(
            " ".join(
                f"shared{i}"
                if i in shared_axes(aval.shape, shape) and size != 1
                else f"{side}{k}_{i}"
                for i, size in enumerate(aval.shape)
            )
            for k, aval in enumerate(avals)
        )

    rule = f"{factors(ctx.avals_in, 'in')} -> {factors(ctx.avals_out, 'out')}"
    partitioned = custom_partitioning(lambda *operands: whole(*operands))
    partitioned.def_partition(split, sharding_rule=rule)
    return partitioned
