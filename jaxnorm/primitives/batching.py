"""vmap: the mapped axis becomes one more leading axis of a single call."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array, lax
from jax.interpreters import batching

from . import compat
from .call import Call, Role
from .compat import Primitive


def register_batching(primitive: Primitive, roles: Mapping[str, Role]) -> None:
    def rule(
        axis: Any, operands: Sequence[Array], dims: Sequence[int | None], *, call: Call
    ) -> Any:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, call=call), [None] * len(call.results)
        # A shared parameter is not expanded. No slot names the new axis as flat, so each example
        # still gets its own gradient.
        batched = [
            lax.expand_dims(operand, [0])
            if dim is None and roles[name] not in (Role.FULL, Role.ROW)
            else compat.mapped_axis_in_front(operand, dim, axis)
            for name, operand, dim in zip(call.operands, operands, dims, strict=True)
        ]
        return primitive.bind(*batched, call=call), [0] * len(call.results)

    batching.fancy_primitive_batchers[primitive] = rule
