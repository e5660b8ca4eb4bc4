"""A barrier that keeps XLA from joining matrix products with the same input."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir.dialects import stablehlo

from . import compat, interpreters


def unshared(*arrays: Array) -> Sequence[Array]:
    """The same arrays, which XLA no longer knows for another product's."""
    return _primitive.bind(*arrays)


def _lower(ctx: compat.Context, *values: Any) -> Any:
    # Where XLA chooses the shardings, it would gather the input again for each product.
    if compat.why_unreachable(ctx) or compat.placement(ctx) is compat.Placement.AUTO:
        return values
    return stablehlo.OptimizationBarrierOp(values).results


_primitive = compat.Primitive("jaxnorm_unshared")
_primitive.multiple_results = True
_primitive.def_impl(lambda *arrays: arrays)
_primitive.def_abstract_eval(lambda *avals: avals)
ad.primitive_transposes[_primitive] = lambda cotangents, *_: cotangents
ad.primitive_jvps[_primitive] = lambda arrays, tangents: (unshared(*arrays), tangents)
batching.fancy_primitive_batchers[_primitive] = lambda _, arrays, dims: (unshared(*arrays), dims)
mlir.register_lowering(_primitive, _lower)
interpreters.register_linear(_primitive)
