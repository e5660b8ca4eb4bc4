"""Everything that leans on JAX's unstable interfaces, but for the rules in interpreters.py.

Where one has changed, the cost is speed and not correctness: dead results are still computed, or a
call on a mesh takes its plain definition and `explain` says so.
"""

import contextlib
import enum
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jax._src import custom_partitioning
from jax._src.interpreters import mlir as _mlir
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxlib.mlir import ir

from .sharding.tilings import Tiling

if TYPE_CHECKING:
    from jax.extend.core import Primitive
else:  # The same class. jax.extend loads Pallas, which would nearly double jaxnorm's import time.
    Primitive = next(cls for cls in type(jax.lax.add_p).__mro__ if cls.__name__ == "Primitive")

_JITTED: Any = type(jax.jit(lambda: None))

Context = Any  # An mlir.LoweringRuleContext, whose fields have wider types than they ever hold.


class Placement(enum.Enum):
    """What the arrays of a call that is being lowered are."""

    LOCAL = enum.auto()  # One device's.
    EXPLICIT = enum.auto()  # Sharded as their types say.
    AUTO = enum.auto()  # Sharded as XLA will decide.


def register_lowering(primitive: Primitive, rule: Callable[..., Any], platform: str) -> None:
    with contextlib.suppress(NotImplementedError):  # This JAX does not know the platform.
        mlir.register_lowering(primitive, rule, platform=platform)


def register_uncached_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """A cached rule is lowered into a function of its own, and sees only that one's arguments."""
    mlir.register_lowering(primitive, rule, cacheable=False)


def register_dce(primitive: Primitive, prune: Callable[..., dict[str, Any]]) -> None:
    """`prune(used, **params)` gives the parameters that compute only the `used` results."""

    def rule(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
        eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
        if not any(used):
            return [False] * len(eqn.invars), None
        outvars = [*compress(eqn.outvars, used)]
        pruned = eqn.replace(params=prune(used, **eqn.params), outvars=outvars)
        return [True] * len(eqn.invars), pruned

    getattr(partial_eval, "dce_rules", {})[primitive] = rule


def source_of(function: Any) -> Any:
    """What a function has in common with its copies: its code, and that of its derivative."""
    if isinstance(function, jax.custom_jvp):
        # `defjvps` keeps its rules in a closure.
        cells = [cell.cell_contents for cell in getattr(function.jvp, "__closure__", None) or ()]
        rules = [rule for cell in cells if isinstance(cell, tuple) for rule in cell]
        return [*map(source_of, (function.fun, function.jvp, *rules))]
    if type(function) is _JITTED:
        return source_of(function.__getstate__().get("fun", id(function)))
    return getattr(function, "__code__", function)


def weakly_typed(array: Array) -> Array:
    convert = jax.lax.convert_element_type_p  # The public function cannot ask for a weak type.
    return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def is_callers_buffer(value: Any) -> bool:
    """Whether a value is an argument of the whole program, and has not been donated."""
    while not isinstance(value.owner, ir.Block):
        operation = value.owner.operation
        if operation.name not in ("stablehlo.reshape", "stablehlo.optimization_barrier"):
            return False
        value = operation.operands[ir.OpResult(value).result_number]
    attributes = value.owner.owner.operation.attributes
    if "sym_name" not in attributes or attributes["sym_name"].value != "main":
        return False
    own = (
        attributes["arg_attrs"][ir.BlockArgument(value).arg_number]
        if "arg_attrs" in attributes
        else ()
    )
    return not any(name in own for name in ("tf.aliasing_output", "jax.buffer_donor"))


def mapped_axis_in_front(operand: Array, dim: int | None, axis: Any) -> Array:
    return batching.bdim_at_front(operand, dim, size=axis.size, mesh_axis=axis.explicit_mesh_axis)


def placement(ctx: Context) -> Placement:
    if ctx.avals_in[0].sharding.mesh.explicit_axes and not _automatic_axes(ctx.avals_in[0]):
        return Placement.EXPLICIT
    return Placement.LOCAL if free_device_count(ctx) == 1 else Placement.AUTO


def _automatic_axes(aval: Any) -> list[Any]:
    mesh = aval.sharding.mesh
    return [name for name in mesh.auto_axes if mesh.shape[name] > 1]


def why_not_partitioned(aval: Any) -> str:
    """What is known of `why_unreachable` while tracing."""
    return _why_no_partitioner() if _automatic_axes(aval) else ""


def _why_no_partitioner() -> str:
    has_shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
    return "" if has_shardy else "the Shardy partitioner is turned off"


def why_unreachable(ctx: Context) -> str:
    """Why JAX leaves no way to run a kernel on each device's shard; empty if it does."""
    try:
        return _why_unreachable(ctx)
    except (AttributeError, TypeError) as error:
        return f"jaxnorm does not know how JAX {jax.__version__} places arrays ({error})"


def _why_unreachable(ctx: Context) -> str:
    if placement(ctx) is Placement.EXPLICIT:
        if any(map(jax.export.is_symbolic_dim, ctx.avals_in[0].shape)):
            return "JAX cannot call an exported shard_map with symbolic shapes"
    elif placement(ctx) is Placement.AUTO:
        if ctx.module_context.lowering_parameters.for_export:
            return "a custom partitioning rule cannot be exported"
        # These raise if JAX has changed what the lowering relies on.
        _ = _mlir.lower_with_sharding_in_types, _mlir.wrap_with_sharding_op
        tiling_of(NamedSharding(AbstractMesh((2,), ("i",)), PartitionSpec("i")), 1, 2)
        return _why_no_partitioner()
    return ""


def mesh_and_free_axes(ctx: Context) -> tuple[dict[Any, int], dict[Any, int]]:
    """In a `shard_map`, its whole mesh, and the axes of that which are not manual. With sizes."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return {}, {}
    whole = dict(context.mesh.shape)
    return whole, {name: size for name, size in whole.items() if name not in context.manual_axes}


def free_device_count(ctx: Context) -> int:
    whole, free = mesh_and_free_axes(ctx)
    return math.prod(free.values()) if whole else ctx.module_context.axis_context.num_devices


def with_probe(
    ctx: Context, values: Sequence[Any], free: dict[Any, int]
) -> tuple[Context, list[Any]]:
    """Adds an operand with one value for each device along the `free` axes."""
    aval = jax.core.ShapedArray((*free.values(),), np.dtype(np.int32))
    sharding = NamedSharding(ctx.avals_in[0].sharding.mesh, PartitionSpec(*free))
    zeros = mlir.ir_constant(np.zeros(aval.shape, aval.dtype))
    probe = _mlir.wrap_with_sharding_op(ctx, zeros, aval, sharding._to_sdy_sharding(aval.ndim))
    return ctx.replace(avals_in=[*ctx.avals_in, aval]), [*values, probe]


def lower_partitioned(
    ctx: Context, partitioned: Callable[..., Any], label: str, values: Any
) -> Any:
    """Lowers a `custom_partitioning` function, whatever kinds of axes the mesh has.

    Functions with one `label` must be alike.
    """
    module, count = ctx.module_context, free_device_count(ctx)
    # It asks for devices, which a lowering rule lacks. It only counts them.
    context = mlir.ShardingContext(count, (jax.devices()[0],) * count, None)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        ins, outs = (
            [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        plain = ctx.replace(
            module_context=module.replace(axis_context=context), avals_in=ins, avals_out=outs
        )
        results = mlir.lower_fun(partitioned)(plain, *values)
    described = f"{label} {ins} {outs} {count}".encode()
    name, operation = hashlib.sha256(described + _source_digest()).hexdigest(), results[0].owner
    # One of JAX's flags leaves the callback's name out of the cache's key. This stays in it.
    operation.attributes["jaxnorm.name"] = ir.StringAttr.get(name)
    with contextlib.suppress(AttributeError, KeyError):
        _name_callback(module, operation, name)
    pairs = zip(results, ctx.avals_out, strict=True)
    return [_mlir.lower_with_sharding_in_types(ctx, result, aval) for result, aval in pairs]


def _name_callback(module: Any, operation: Any, name: str) -> None:
    """JAX names it by its address, which makes each process miss the persistent cache."""
    callbacks = custom_partitioning._sharding_callbacks
    own = callbacks[operation.attributes["backend_config"].value.encode()]
    module.add_keepalive(callbacks.setdefault(name.encode(), own))
    operation.attributes["backend_config"] = ir.StringAttr.get(name)


@functools.cache
def _source_digest() -> bytes:
    """The cache's key is taken before a callback runs, so it must change with jaxnorm."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def tiling_of(sharding: Any, rank: int, count: int) -> Tiling:
    """Of a sharding over `count` devices."""
    tiles = sharding._to_xla_hlo_sharding(rank)
    if not tiles.is_tiled():
        return Tiling((1,) * rank, range(count))
    return Tiling(tiles.tile_assignment_dimensions()[:rank], tiles.tile_assignment_devices())
