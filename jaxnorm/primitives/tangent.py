"""A linear primitive whose transpose is a backward kernel.

Under `grad` only the transpose runs. Forward mode takes the kernel's definition, transposed back.
The cotangent or gradient of `name` is called `dname`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from ..reference.rows import Rows, arithmetic_type
from . import lowering
from .call import Arrays, Call, Role, Slot, flat_axes
from .kernel import Kernel, define_primitive, in_order
from .partitioning import broadcast_like, zeros_of


def gradient_slots(tangents: Mapping[str, Any]) -> tuple[Slot, ...]:
    return tuple(Slot(name, t.dtype, flat_axes(t.shape)) for name, t in tangents.items())


def without_zeros(arrays: Mapping[str, Any]) -> Arrays:
    """The tangents or cotangents that are there, each under its `d` name."""
    zero = (SymbolicZero, ad.Zero)
    return {f"d{name}": array for name, array in arrays.items() if not isinstance(array, zero)}


class Tangent:
    def __init__(self, backward: Kernel) -> None:
        self._backward = backward
        name = backward.signature.name.replace("_backward", "_tangent")
        self._primitive = define_primitive(name, backward.roles, self._push_forward)
        ad.primitive_transposes[self._primitive] = self._transpose
        lowering.register_plain(self._primitive, name, self._push_forward, "forward mode")

    def __call__(self, call: Call, x: Array, residuals: Arrays, tangents: Arrays) -> Arrays:
        """The tangents of `call.results`, by those results' names. `x` has the call's shape."""
        linear = residuals | tangents
        first, *_ = names = in_order(self._backward.roles, linear)
        if self._backward.roles[first] is not Role.FULL:  # Nothing else would tell the shape.
            first = next(iter(tangents))
            linear[first] = broadcast_like(linear[first], jax.typeof(x))
            names = (first, *(name for name in names if name != first))
        slots = tuple(slot._replace(name=f"d{slot.name}") for slot in call.results)
        pushed = self._primitive.bind(
            *map(linear.__getitem__, names), call=call.replace(operands=names, results=slots)
        )
        return {slot.name: t for slot, t in zip(call.results, pushed, strict=True)}

    def _split(self, call: Call, operands: Sequence[Any]) -> tuple[Arrays, dict[str, Any]]:
        """The operands, as residuals and tangents."""
        named = dict(zip(call.operands, operands, strict=True))
        tangents = {n: a for n, a in named.items() if n[0] == "d" and n[1:] in self._backward.roles}
        return {name: a for name, a in named.items() if name not in tangents}, tangents

    def _push_forward(self, call: Call, *operands: Array) -> list[Array]:
        residuals, tangents = self._split(call, operands)
        first = jax.typeof(operands[0])
        real, rows = arithmetic_type(first.dtype), Rows(first.shape, call.axes)
        # In the arithmetic's type throughout, so that the result is rounded once.
        tangents = {name: tangent.astype(real) for name, tangent in tangents.items()}
        backward = call.replace(results=gradient_slots(tangents))

        def pull_back(cotangents: Arrays) -> Arrays:
            return self._backward.signature.evaluate(backward, rows, residuals | cotangents)

        # pull_back is linear, so its VJP at any point is its transpose.
        point = {slot.name: zeros_of(first, real, slot.flat) for slot in call.results}
        (pushed,) = jax.vjp(pull_back, point)[1](tangents)
        return [jnp.astype(pushed[slot.name], slot.dtype) for slot in call.results]

    def _transpose(self, cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
        residuals, tangents = self._split(call, operands)
        unknown = {name: t.aval for name, t in tangents.items() if ad.is_undefined_primal(t)}
        given = without_zeros(
            {s.name[1:]: c for s, c in zip(call.results, cotangents, strict=True)}
        )
        backward = call.replace(results=gradient_slots(unknown))
        gradients = self._backward(backward, residuals | given) if given else {}
        return [gradients.get(name) if name in unknown else None for name in call.operands]
