"""Meshes: the types of a call's arrays, and the way from whole arrays to each device's shard."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding, PartitionSpec

from .. import compat, record
from ..call import Arrays, Call, Program, Shape, Signature, Slot
from ..compat import Context, Placement
from .exchange import with_exchanges
from .shard import ShardRows, run_on_shard
from .specs import Placed, cheapest_spec, common_spec, shared_axes, spec_for, splits_of, unsplit
from .tilings import name_tilings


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


def shard_alike(operands: Arrays) -> Arrays:
    """On an explicit mesh, gives all operands the call's sharding. The first has its shape."""
    first, *_ = types = [*map(jax.typeof, operands.values())]
    meshes = (aval.sharding.mesh for aval in types if aval.sharding.mesh.explicit_axes)
    if (mesh := next(meshes, None)) is None:
        return operands
    spec = common_spec([Placed(aval.shape, aval.sharding.spec) for aval in types])
    return {
        name: jax.reshard(array, NamedSharding(mesh, spec_for(array.shape, first.shape, spec)))
        for name, array in operands.items()
    }


def align(operands: Arrays) -> Arrays:
    """Shards all operands alike, and lets all vary over the same manual mesh axes."""
    own = {name: jax.typeof(array).manual_axis_type.varying for name, array in operands.items()}
    varying = frozenset().union(*own.values())
    return {
        name: lax.pcast(array, tuple(sorted(varying - own[name])), to="varying")
        for name, array in shard_alike(operands).items()
    }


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


def partition(
    ctx: Context, signature: Signature, call: Call, whole: Program, entry: record.Entry
) -> tuple[Context, Program]:
    """What runs the kernel on each device's data. `whole` runs it on whole arrays."""
    placement = compat.placement(ctx)
    if placement is Placement.LOCAL:
        return ctx, whole
    shape = ctx.avals_in[0].shape

    def on_mesh(mesh: Any, spec: PartitionSpec) -> tuple[Program, Any, Any]:
        spec = unsplit(spec, shape, signature.whole_axes)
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
    label = f"{signature.name} {signature.overwrites} {call}"
    if record.is_listening():  # A cached program would not be partitioned, nor its entry updated.
        label += f" {uuid.uuid4()}"
    partitioned = _by_custom_partitioning(ctx, call, whole, on_mesh)
    return compat.with_stand_in_devices(ctx), set_xla_metadata(jaxnorm=label)(partitioned)


def _by_shard_map(sharding: Any, on_mesh: Callable[..., Any]) -> Program:
    mesh = sharding.mesh
    program, ins, outs = on_mesh(mesh, sharding.spec)
    mapped = jax.shard_map(program, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)
    shardings = [NamedSharding(mesh, spec) for spec in ins]
    return lambda *operands: mapped(*map(jax.reshard, operands, shardings))


def _by_custom_partitioning(
    ctx: Context, call: Call, whole: Program, on_mesh: Callable[..., Any]
) -> Program:
    count, x64 = compat.device_count(ctx), jax.enable_x64.value

    def split(_: Any, operands: Any, results: Any) -> Any:
        arrays = [*operands, *results]
        mesh, specs = name_tilings([compat.tiling_of(a.sharding, a.ndim, count) for a in arrays])
        placed = [Placed(a.shape, spec) for a, spec in zip(arrays, specs, strict=True)]
        given, wanted = placed[: len(operands)], placed[len(operands) :]
        program, ins, outs = on_mesh(mesh, cheapest_spec(given, wanted, call.axes))
        program, ins, outs = with_exchanges(program, ins, outs, given, wanted, mesh.shape)
        # XLA may trace it on a thread of its own, which lacks the caller's `enable_x64`.
        program = jax.enable_x64(x64)(program)
        return mesh, program, *jax.tree.map(partial(NamedSharding, mesh), (outs, ins))

    partitioned = custom_partitioning(lambda *operands: whole(*operands))
    partitioned.def_partition(split, decode_shardings=False, sharding_rule=_rule(ctx, call))
    return partitioned


def _rule(ctx: Context, call: Call) -> str:
    """Shardy's rule for the call, in einsum notation: axes with one name are sharded together."""
    shape = ctx.avals_in[0].shape

    def factors(own: Shape, name: str, is_operand: bool) -> str:
        shared = [axis for axis in shared_axes(own, shape) if own[axis] != 1]
        # A sharded scale or bias is gathered. If its sharding spread to x's rows, no kernel could
        # take them.
        if is_operand and own != shape and len(shared) == 1 and shared[0] - len(shape) in call.axes:
            shared = []
        return " ".join(f"shared{i}" if i in shared else f"{name}_{i}" for i in range(len(own)))

    ins = (factors(aval.shape, f"in{k}", True) for k, aval in enumerate(ctx.avals_in))
    outs = (factors(aval.shape, f"out{k}", False) for k, aval in enumerate(ctx.avals_out))
    return f"{', '.join(ins)} -> {', '.join(outs)}"
