"""Meshes: the types of a call's arrays, and the way from whole arrays to each device's shard."""

import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from .. import compat, record
from ..call import Arrays, Program, Slot
from ..compat import Context, Placement
from . import automatic
from .partitioner import Partitioner
from .specs import Placed, common_spec, spec_for, splits_of, unsplit


def result_type(first: Any, slot: Slot) -> Any:
    """The abstract value of a result, from that of the call's first operand."""
    shape = slot.shape_in(first.shape)
    sharding = first.sharding.update(spec=spec_for(shape, first.shape, first.sharding.spec))
    return first.update(shape=shape, dtype=slot.dtype, weak_type=False, sharding=sharding)


def _explicit_sharding(aval: Any) -> NamedSharding | None:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def broadcast_like(array: Array, aval: Any) -> Array:
    return jnp.broadcast_to(array, aval.shape, out_sharding=_explicit_sharding(aval))


def zeros_of(first: Any, dtype: np.dtype, reduced_axes: tuple[int, ...]) -> Array:
    aval = result_type(first, Slot("", dtype, reduced_axes))
    zeros = jnp.zeros(aval.shape, dtype, out_sharding=_explicit_sharding(aval))
    return lax.pcast(zeros, tuple(aval.manual_axis_type.varying), to="varying")


def explicit_mesh_of(types: Iterable[Any]) -> Any:
    """The first mesh among them that has explicit axes, or None."""
    return next((sharding.mesh for sharding in map(_explicit_sharding, types) if sharding), None)


def shard_alike(operands: Arrays) -> Arrays:
    """On an explicit mesh, gives all operands the call's sharding. The first has its shape."""
    first, *_ = types = [*map(jax.typeof, operands.values())]
    if (mesh := explicit_mesh_of(types)) is None:
        return operands
    spec = common_spec([Placed(aval.shape, aval.sharding.spec) for aval in types])
    return {
        name: jax.reshard(array, NamedSharding(mesh, spec_for(array.shape, first.shape, spec)))
        for name, array in operands.items()
    }


def vary_alike(operands: Arrays) -> Arrays:
    """Lets all operands vary over the same manual mesh axes."""
    own = {name: jax.typeof(array).manual_axis_type.varying for name, array in operands.items()}
    varying = frozenset().union(*own.values())
    return {
        name: lax.pcast(array, tuple(sorted(varying - own[name])), to="varying")
        for name, array in operands.items()
    }


def align(operands: Arrays) -> Arrays:
    return vary_alike(shard_alike(operands))


def shards_along(array: Array, axis: int) -> int:
    """Into how many parts the array's type says that an axis is split."""
    sharding = jax.typeof(array).sharding
    names = splits_of(sharding.spec, array.shape)[axis]
    return math.prod(sharding.mesh.shape[name] for name in names)


def along_whole_axis(function: Callable[[Array], Array], x: Array, axis: int) -> Array:
    """`function(x)`, sharded like `x`. It sees `axis` gathered, if an explicit mesh splits that."""
    if shards_along(x, axis) == 1:
        return function(x)
    sharding = jax.typeof(x).sharding
    whole = sharding.update(spec=unsplit(sharding.spec, x.shape, (axis,)))
    return jax.reshard(function(jax.reshard(x, whole)), sharding)


def with_automatic_axes(
    function: Callable[..., Any], like: Array, out_specs: Any
) -> Callable[..., Any]:
    """Leaves to XLA the shardings inside `function`, which `like`'s explicit mesh cannot name."""

    def automatic(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(jax.typeof(like).sharding.mesh):
            return jax.sharding.auto_axes(function, out_sharding=out_specs)(*arguments)

    return automatic


def lower(
    ctx: Context, partitioner: Partitioner, whole: Program, entry: record.Entry, values: Any
) -> Any:
    """Lowers what runs a call on each device's data. `whole` runs it on whole arrays."""
    placement = compat.placement(ctx)
    if placement is not Placement.AUTO:
        program = whole if placement is Placement.LOCAL else _by_shard_map(ctx, partitioner)
        return mlir.lower_fun(program)(ctx, *values)
    entry.is_provisional = True
    label = f"{partitioner.label} {entry.implementation}"
    if record.is_listening():  # A cached program would not be partitioned, nor its entry updated.
        label += f" {uuid.uuid4()}"
    return automatic.lower(ctx, partitioner, label, values)


def _by_shard_map(ctx: Context, partitioner: Partitioner) -> Program:
    mesh, results = ctx.avals_in[0].sharding.mesh, ctx.avals_out
    given = [Placed(aval.shape, aval.sharding.spec) for aval in ctx.avals_in]
    program, ins, outs = partitioner.split(mesh, given, ())
    mapped = jax.shard_map(
        program,
        mesh=mesh,
        in_specs=(*ins,),
        out_specs=outs,
        axis_names={*mesh.explicit_axes, *mesh.auto_axes},
        check_vma=False,
    )

    def placed(arrays: Sequence[Array], specs: Sequence[PartitionSpec]) -> list[Array]:
        return jax.reshard([*arrays], [NamedSharding(mesh, spec) for spec in specs])

    return lambda *operands: placed(
        mapped(*placed(operands, ins)), [aval.sharding.spec for aval in results]
    )
