"""A kernel as a JAX primitive."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from ..reference.rows import Rows
from . import compat, lowering, record
from .batching import register_batching
from .call import Arrays, Call, Role, Signature
from .compat import Primitive
from .partitioning import result_type


def define_primitive(
    name: str, roles: Mapping[str, Role], plain: Callable[..., Sequence[Array]]
) -> Primitive:
    """A primitive with the parameter `call`, which means `plain(call, *operands)`.

    It has every rule but its lowering.
    """
    primitive = Primitive(f"jaxnorm_{name}")
    primitive.multiple_results = True
    jitted = lru_cache(256)(lambda call: jax.jit(partial(primitive.bind, call=call)))

    def evaluate(*operands: Array, call: Call) -> Sequence[Array]:
        # On a NaN, JAX would evaluate the jitted function's primitives, and so come back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = jitted(call)(*operands)
        for slot, result in zip(call.results, results, strict=True):
            _report_invalid(result, f"{primitive.name}, in its result {slot.name}")
        return results

    def result_types(first: Any, *_: Any, call: Call) -> list[Any]:
        return [result_type(first, slot) for slot in call.results]

    def jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
        varies = [not isinstance(tangent, ad.Zero) for tangent in tangents]

        def of_varying(*varying: Array) -> Sequence[Array]:
            given = iter(varying)
            first, *rest = (next(given) if v else p for p, v in zip(primals, varies, strict=True))
            return plain(call, record.note(first, name, "a higher derivative"), *rest)

        return jax.jvp(of_varying, [*compress(primals, varies)], [*compress(tangents, varies)])

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(result_types)
    ad.primitive_jvps[primitive] = jvp
    register_batching(primitive, roles)
    compat.register_dce(primitive, _without_unused)
    return primitive


def _report_invalid(array: Array, place: str) -> None:
    """As `jax_debug_nans` and `jax_debug_infs` do for JAX's own primitives."""
    for kind, find in (("nan", jnp.isnan), ("inf", jnp.isinf)):
        if jax.config.values[f"jax_debug_{kind}s"] and find(array).any():
            raise FloatingPointError(f"invalid value ({kind}) encountered in {place}")


def _without_unused(used: Sequence[bool], *, call: Call) -> dict[str, Call]:
    return {"call": call.replace(results=tuple(compress(call.results, used)))}


class Kernel:
    def __init__(self, signature: Signature) -> None:
        self.signature, self.roles = signature, signature.roles
        self._primitive = define_primitive(signature.name, signature.roles, self._plain)
        lowering.register(self._primitive, signature)

    def __call__(self, call: Call, operands: Arrays) -> Arrays:
        """The call's results. `operands` may come in any order."""
        names = in_order(self.roles, operands)
        call = call.replace(operands=names)
        results = self._primitive.bind(*map(operands.__getitem__, names), call=call)
        return {slot.name: result for slot, result in zip(call.results, results, strict=True)}

    def _plain(self, call: Call, *operands: Array) -> list[Array]:
        named = dict(zip(call.operands, operands, strict=True))
        return [*self.signature.evaluate(call, Rows(operands[0].shape, call.axes), named).values()]


class Backward(Kernel):
    """A kernel that is not asked for the gradients that equal its cotangent.

    `passed(call, operands)` names them.
    """

    def __init__(
        self,
        signature: Signature,
        cotangent: str,
        passed: Callable[[Call, Arrays], Collection[str]],
    ) -> None:
        super().__init__(signature)
        self._cotangent, self._passed = cotangent, passed

    def __call__(self, call: Call, operands: Arrays) -> Arrays:
        names = self._passed(call, operands) if self._cotangent in operands else ()
        passed = {
            slot.name: operands[self._cotangent].astype(slot.dtype)
            for slot in call.results
            if slot.name in names
        }
        rest = tuple(slot for slot in call.results if slot.name not in passed)
        return passed | (super().__call__(call.replace(results=rest), operands) if rest else {})


def in_order(roles: Mapping[str, Role], operands: Arrays) -> tuple[str, ...]:
    """The operands' names in the order of `roles`, but with those of the call's shape first."""
    names = (name for name in roles if name in operands)
    return tuple(sorted(names, key=lambda name: roles[name] is not Role.FULL))
