"""A forward and a backward kernel as one differentiable operation.

`jax.custom_vjp` binds the two, and a `jax.custom_jvp` around it adds forward mode. The cotangent or
gradient of `name` is called `dname`.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal

from ..reference.rows import arithmetic_type
from .call import Arrays, Call, Slot
from .kernel import Kernel, in_order
from .partitioning import align
from .tangent import Tangent, gradient_slots, without_zeros

# `keep(call, operands, varying)` names the operands and results that the backward kernel needs for
# the gradients of the `varying` operands. A result that the call does not want is a statistic.
Keep = Callable[[Call, Arrays, Collection[str]], Iterable[str]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    arrays: Arrays
    gradients: tuple[Slot, ...] = dataclasses.field(metadata={"static": True})


class Operation:
    def __init__(self, forward: Kernel, backward: Kernel, keep: Keep) -> None:
        self._forward, self._backward, self._keep = forward, backward, keep
        self._reverse = jax.custom_vjp(self._value, nondiff_argnums=(0,))
        self._reverse.defvjp(self._fwd, self._bwd, symbolic_zeros=True)
        self._any_mode = jax.custom_jvp(self._reverse, nondiff_argnums=(0,))
        self._any_mode.defjvp(self._jvp, symbolic_zeros=True)
        self.tangent = Tangent(backward)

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
        kept = [*self._keep(call, operands, varying)]
        wanted = [slot.name for slot in call.results]
        real = arithmetic_type(operands[call.operands[0]].dtype)
        statistics = (
            Slot(name, real, call.axes) for name in kept if name not in (*operands, *wanted)
        )
        arrays = operands | self._forward(
            call.replace(results=(*call.results, *statistics)), operands
        )
        gradients = gradient_slots({f"d{name}": operands[name] for name in varying})
        residuals = _Residuals({name: arrays[name] for name in kept}, gradients)
        return {name: arrays[name] for name in wanted}, residuals

    def _bwd(self, call: Call, residuals: _Residuals, cotangents: Mapping[str, Any]) -> Any:
        given = without_zeros(cotangents)
        backward = call.replace(results=residuals.gradients)
        gradients = self._backward(backward, residuals.arrays | given) if given else {}
        return ({name: gradients.get(f"d{name}") for name in call.operands},)

    # The rules above are called directly. Through JAX's own batching of
    # custom_vjp, grad(vmap(f)) would form a parameter's gradient for each example.

    def _jvp(self, call: Call, primals: tuple[Arrays], tangents: tuple[Mapping[str, Any]]) -> Any:
        (operands,), given = primals, without_zeros(tangents[0])
        marked = {name: CustomVJPPrimal(a, f"d{name}" in given) for name, a in operands.items()}
        results, residuals = self._fwd(call, marked)
        return results, self.tangent(call, operands[call.operands[0]], residuals.arrays, given)
