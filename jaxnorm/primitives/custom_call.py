"""The convention that all targets share, which common/ffi/call.h describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct


def custom_call(
    target: str,
    operands: Mapping[str, Array],
    results: Mapping[str, ShapeDtypeStruct],
    workspace: ShapeDtypeStruct,
    attributes: Mapping[str, Any],
    overwrites: str | None = None,
) -> Sequence[Array]:
    (first, *rest), aliases = operands.values(), {}
    if overwrites and overwrites in results:
        # Without the barrier, XLA's CPU back end computes the operand twice, into two buffers.
        first, aliases = jax.lax.optimization_barrier(first), {0: [*results].index(overwrites)}
    call = jax.ffi.ffi_call(target, [*results.values(), workspace], input_output_aliases=aliases)
    names = {"operands": ",".join(operands), "results": ",".join(results)}
    return call(first, *rest, **names, **attributes)[:-1]
