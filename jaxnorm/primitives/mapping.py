"""Fixes where `vmap` puts its axis, for a function whose derivative rule is another program.

JAX maps the function first and its rule later, and takes for granted that both give their results
the same mapped axes. If they differ, the results have wrong shapes or are silently transposed.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.interpreters import ad, batching, mlir

from . import interpreters
from .compat import Primitive, mapped_axis_in_front


def mapped_in_front(array: Array, *others: Any) -> Array:
    """Returns `array`. A `vmap` over it or over any of the others maps its first axis."""
    return _in_front.bind(array, *others)


def _batch(axis: Any, arrays: Sequence[Array], dims: Sequence[int | None]) -> Any:
    if all(dim is None for dim in dims):
        return mapped_in_front(*arrays), None
    return mapped_in_front(mapped_axis_in_front(arrays[0], dims[0], axis), *arrays[1:]), 0


_in_front = Primitive("jaxnorm_mapped_in_front")
_in_front.def_impl(lambda array, *_: array)
_in_front.def_abstract_eval(lambda aval, *_: aval)
# Once the rule has taken the function's place, there is only one program.
ad.primitive_jvps[_in_front] = lambda arrays, tangents: (arrays[0], tangents[0])
batching.fancy_primitive_batchers[_in_front] = _batch
mlir.register_lowering(_in_front, lambda _, value, *__: [value])
interpreters.register_linear(_in_front)
