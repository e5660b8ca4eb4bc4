"""A value computed by one formula, and transposed by another that JAX knows to be linear."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.interpreters import ad, batching, mlir

from . import compat, interpreters
from .compat import Primitive


def transposed_as(value: Array, linear: Array) -> Array:
    """Returns `value`, which must equal `linear`. Only `jax.linear_transpose` looks at that."""
    return _primitive.bind(value, linear)


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[int | None]) -> Any:
    if all(dim is None for dim in dims):
        return transposed_as(*operands), None
    pairs = zip(operands, dims, strict=True)
    return transposed_as(
        *(compat.mapped_axis_in_front(array, dim, axis) for array, dim in pairs)
    ), 0


_primitive = Primitive("jaxnorm_transposed_as")
_primitive.def_impl(lambda value, _: value)
_primitive.def_abstract_eval(lambda value, _: value)
ad.primitive_jvps[_primitive] = lambda primals, tangents: (primals[0], tangents[0])
ad.primitive_transposes[_primitive] = lambda cotangent, *_: [None, cotangent]
batching.fancy_primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, lambda ctx, value, _: [value])
interpreters.register_linear(_primitive)
