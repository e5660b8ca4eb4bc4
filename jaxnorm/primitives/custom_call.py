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
    aliases = {0: [*results].index(overwrites)} if overwrites in results else {}
    call = jax.ffi.ffi_call(target, [*results.values(), workspace], input_output_aliases=aliases)
    return call(
        *operands.values(), operands=",".join(operands), results=",".join(results), **attributes
    )[:-1]
