"""Everything that leans on JAX's unstable interfaces, but for the rules in interpreters.py.

Where one has changed, the cost is speed and not correctness: dead results are still computed, or a
call on a mesh takes its plain definition and `explain` says so.
"""

import contextlib
import enum
from collections.abc import Callable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import jax
from jax import Array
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
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # Inside shard_map or pmap.
        return Placement.LOCAL
    if ctx.avals_in[0].sharding.mesh.explicit_axes:
        return Placement.EXPLICIT
    return Placement.LOCAL if context.num_devices == 1 else Placement.AUTO


def why_unreachable(ctx: Context) -> str:
    """Why JAX leaves no way to run a kernel on each device's shard; empty if it does."""
    try:
        return _why_unreachable(ctx)
    except (AttributeError, TypeError) as error:
        return f"jaxnorm does not know how JAX {jax.__version__} places arrays ({error})"


def _why_unreachable(ctx: Context) -> str:
    module, first = ctx.module_context, ctx.avals_in[0]
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        automatic = set(context.mesh.axis_names) - context.manual_axes
        return "shard_map leaves some mesh axes automatic" if automatic else ""
    if placement(ctx) is Placement.EXPLICIT:
        if not first.sharding.mesh.are_all_axes_explicit:
            return "the mesh mixes explicit and automatic axes"
        if any(map(jax.export.is_symbolic_dim, first.shape)):
            return "JAX cannot call an exported shard_map with symbolic shapes"
    elif placement(ctx) is Placement.AUTO:
        if module.lowering_parameters.for_export:
            return "a custom partitioning rule cannot be exported"
        if not jax.config.values.get("jax_use_shardy_partitioner", True):
            return "the Shardy partitioner is turned off"
        # Raises if JAX has changed what it relies on.
        tiling_of(NamedSharding(AbstractMesh((2,), ("i",)), PartitionSpec("i")), 1, 2)
    return ""


def device_count(ctx: Context) -> int:
    return ctx.module_context.axis_context.num_devices


def with_stand_in_devices(ctx: Context) -> Context:
    """custom_partitioning asks for devices, which a lowering rule lacks. It only counts them."""
    module, count = ctx.module_context, device_count(ctx)
    context = mlir.ShardingContext(count, (jax.devices()[0],) * count, None)
    return ctx.replace(module_context=module.replace(axis_context=context))


def tiling_of(sharding: Any, rank: int, count: int) -> Tiling:
    """Of a sharding over `count` devices."""
    tiles = sharding._to_xla_hlo_sharding(rank)
    if not tiles.is_tiled():
        return Tiling((1,) * rank, range(count))
    return Tiling(tiles.tile_assignment_dimensions()[:rank], tiles.tile_assignment_devices())
