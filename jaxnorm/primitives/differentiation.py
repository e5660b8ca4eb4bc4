"""A forward and a backward kernel as one differentiable operation.

`jax.custom_vjp` binds the two, and a `jax.custom_jvp` around it adds forward mode. The tangent is a
linear primitive over the residuals, whose transpose is the backward kernel. The cotangent or
gradient of `name` is called `dname`.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from ..reference.rows import Rows, arithmetic_type
from . import lowering
from .call import Arrays, Call, Role, Slot, flat_axes
from .kernel import Kernel, define_primitive, in_order
from .partitioning import align, broadcast_like, zeros_of

# `keep(call, varying)` names the operands and results that the backward kernel needs for the
# gradients of the `varying` operands. A result that the call does not want is a statistic.
Keep = Callable[[Call, Collection[str]], Iterable[str]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    arrays: Arrays
    gradients: tuple[Slot, ...] = dataclasses.field(metadata={"static": True})


def _gradient_slots(tangents: Mapping[str, Any]) -> tuple[Slot, ...]:
    return tuple(Slot(name, t.dtype, flat_axes(t.shape)) for name, t in tangents.items())


def _without_zeros(arrays: Mapping[str, Any]) -> Arrays:
    """The tangents or cotangents that are there, each under its `d` name."""
    zero = (SymbolicZero, ad.Zero)
    return {f"d{name}": array for name, array in arrays.items() if not isinstance(array, zero)}


class Operation:
    def __init__(self, forward: Kernel, backward: Kernel, keep: Keep) -> None:
        self._forward, self._backward, self._keep = forward, backward, keep
        self._reverse = jax.custom_vjp(self._value, nondiff_argnums=(0,))
        self._reverse.defvjp(self._fwd, self._bwd, symbolic_zeros=True)
        self._any_mode = jax.custom_jvp(self._reverse, nondiff_argnums=(0,))
        self._any_mode.defjvp(self._jvp, symbolic_zeros=True)

        name = f"{forward.signature.name}_tangent"
        self._tangent = define_primitive(name, backward.roles, self._push_forward)
        ad.primitive_transposes[self._tangent] = self._transpose
        lowering.register_plain(self._tangent, name, self._push_forward, "forward mode")

    def __call__(self, call: Call, **operands: Array | None) -> Arrays:
        present = {name: array for name, array in operands.items() if array is not None}
        names = in_order(self._forward.roles, present)
        # Outside the custom rules, so that JAX's own transposes sum gradients over the mesh.
        aligned = align({name: present[name] for name in names})
        return self._any_mode(call.replace(operands=names), aligned)

    def _value(self, call: Call, operands: Arrays) -> Arrays:
        return self._forward(call, operands)

    def _fwd(self, call: Call, primals: Mapping[str, CustomVJPPrimal]) -> tuple[Arrays, _Residuals]:
        operands = {name: primal.value for name, primal in primals.items()}
        varying = [name for name in call.operands if primals[name].perturbed]
        kept = [*self._keep(call, varying)]
        wanted = [slot.name for slot in call.results]
        real = arithmetic_type(operands[call.operands[0]].dtype)
        statistics = (
            Slot(name, real, call.axes) for name in kept if name not in (*operands, *wanted)
        )
        arrays = operands | self._forward(
            call.replace(results=(*call.results, *statistics)), operands
        )
        gradients = _gradient_slots({f"d{name}": operands[name] for name in varying})
        residuals = _Residuals({name: arrays[name] for name in kept}, gradients)
        return {name: arrays[name] for name in wanted}, residuals

    def _bwd(self, call: Call, residuals: _Residuals, cotangents: Mapping[str, Any]) -> Any:
        given = _without_zeros(cotangents)
        backward = call.replace(results=residuals.gradients)
        gradients = self._backward(backward, residuals.arrays | given) if given else {}
        return ({name: gradients.get(f"d{name}") for name in call.operands},)

    # The two rules above are called directly from here on. Through JAX's own batching of
    # custom_vjp, grad(vmap(f)) would form a parameter's gradient for each example.

    def _jvp(self, call: Call, primals: tuple[Arrays], tangents: tuple[Mapping[str, Any]]) -> Any:
        (operands,), given = primals, _without_zeros(tangents[0])
        marked = {name: CustomVJPPrimal(a, f"d{name}" in given) for name, a in operands.items()}
        results, residuals = self._fwd(call, marked)

        linear = residuals.arrays | given
        first, *_ = names = in_order(self._backward.roles, linear)
        if self._backward.roles[first] is not Role.FULL:  # Nothing else would tell the shape.
            first = next(iter(given))
            linear[first] = broadcast_like(linear[first], jax.typeof(operands[call.operands[0]]))
            names = (first, *(name for name in names if name != first))
        slots = tuple(slot._replace(name=f"d{slot.name}") for slot in call.results)
        tangent_call = call.replace(operands=names, results=slots)
        pushed = self._tangent.bind(*map(linear.__getitem__, names), call=tangent_call)
        return results, {slot.name: t for slot, t in zip(call.results, pushed, strict=True)}

    def _split(self, call: Call, operands: Sequence[Any]) -> tuple[Arrays, dict[str, Any]]:
        """The tangent primitive's operands, as residuals and tangents."""
        named = dict(zip(call.operands, operands, strict=True))
        residuals = {name: a for name, a in named.items() if name in self._forward.roles}
        return residuals, {name: a for name, a in named.items() if name not in residuals}

    def _push_forward(self, call: Call, *operands: Array) -> list[Array]:
        residuals, tangents = self._split(call, operands)
        first = jax.typeof(operands[0])
        real, rows = arithmetic_type(first.dtype), Rows(first.shape, call.axes)
        # In the arithmetic's type throughout, so that the result is rounded once.
        tangents = {name: tangent.astype(real) for name, tangent in tangents.items()}
        backward = call.replace(results=_gradient_slots(tangents))

        def pull_back(cotangents: Arrays) -> Arrays:
            return self._backward.signature.evaluate(backward, rows, residuals | cotangents)

        # pull_back is linear, so its VJP at any point is its transpose.
        point = {slot.name: zeros_of(first, real, slot.flat) for slot in call.results}
        (pushed,) = jax.vjp(pull_back, point)[1](tangents)
        return [jnp.astype(pushed[slot.name], slot.dtype) for slot in call.results]

    def _transpose(self, cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
        arrays, tangents = self._split(call, operands)
        unknown = {name: t.aval for name, t in tangents.items() if ad.is_undefined_primal(t)}
        (gradients,) = self._bwd(
            call.replace(operands=tuple(name[1:] for name in unknown)),
            _Residuals(arrays, _gradient_slots(unknown)),
            {slot.name[1:]: c for slot, c in zip(call.results, cotangents, strict=True)},
        )
        return [gradients[name[1:]] if name in unknown else None for name in call.operands]
