"""The convention that all targets share, which common/ffi/call.h describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct

# The version in which each later operand, result or attribute first appeared. A call leaves out
# what it does not use, and names the lowest version that has the rest. So its export still runs on
# older libraries where it can, and elsewhere finds no target instead of being misread.
FIRST_VERSION = dict.fromkeys(("whole_width", "summary", "merged0", "merged1"), 2)


def custom_call(
    target: str,
    operands: Mapping[str, Array],
    results: Mapping[str, ShapeDtypeStruct],
    *,
    workspace: ShapeDtypeStruct,
    attributes: Mapping[str, Any],
    overwrites: str | None = None,
) -> Sequence[Array]:
    version = max(FIRST_VERSION.get(name, 1) for name in (*operands, *results, *attributes))
    target = f"{target}_v{version}"
    (first, *rest), aliases = operands.values(), {}
    if overwrites and overwrites in results:
        # Without the barrier, XLA's CPU back end computes the operand twice, into two buffers.
        first, aliases = jax.lax.optimization_barrier(first), {0: [*results].index(overwrites)}
    arrays, types = (first, *rest), [*results.values(), workspace]
    names = {"operands": ",".join(operands), "results": ",".join(results)}

    def call(layouts: Any = None) -> Sequence[Array]:
        bound = jax.ffi.ffi_call(target, types, input_layouts=layouts, input_output_aliases=aliases)
        return bound(*arrays, **names, **attributes)[:-1]

    if jax.__version_info__ < (0, 11) and not aliases:
        layouts = [*map(_reshaped_layout, arrays)]
        if any(layout != sorted(layout) for layout in layouts):
            return jax.lax.platform_dependent(cpu=lambda: call(layouts), default=call)
    return call()


def _reshaped_layout(array: Array) -> list[int]:
    """On the CPU, JAX 0.10 lays out a reshaped bfloat16 array with its axes of size 1 first.

    The bytes are those of the usual layout, but XLA would copy them to get there.
    """
    is_bfloat16 = array.dtype == jax.dtypes.bfloat16
    return sorted(range(array.ndim), key=lambda axis: is_bfloat16 and array.shape[axis] != 1)
