"""One custom call to the row engines, on one device's data.

Neighbouring axes are folded into one wherever the same arrays vary along them, so a kernel sees few
axes and no parameter is expanded over rows. common/ffi/call.h describes the call from its side.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim, min_dim

from ..reference.rows import Rows, arithmetic_type
from .call import Arrays, Call, Role, Shape, Signature, Slot

# From common/row_layout.h and common/row_workspace.h.
_MAX_GROUP_AXES = 6
_NARROWEST_TILE = 2048
_MAX_SUMMARIES = 2
_SUMMARY_SIZE = 8
# Room for a column sum's parts: one for each block that a large GPU runs at once.
_PART_VALUES = 7 << 18


@dataclasses.dataclass(frozen=True)
class _Folding:
    runs: tuple[tuple[int, ...], ...]  # The axes that each folded axis stands for. Last, the row's.
    walk_axis: int

    def fold(self, shape: Shape) -> Shape:
        return tuple(math.prod(shape[axis] for axis in run) for run in self.runs)


def _plan_folding(signature: Signature, call: Call, shapes: Mapping[str, Shape]) -> _Folding:
    shape = shapes[call.operands[0]]
    every = {**shapes, **{slot.name: slot.shape_in(shape) for slot in call.results}}
    broadcasting = [s for name, s in every.items() if signature.roles[name] is Role.PARAM]

    def varying(axis: int) -> tuple[bool, ...]:
        return tuple(other[axis] != 1 for other in broadcasting)

    leading = (axis for axis in range(-len(shape), call.axes[0]) if shape[axis] != 1)
    runs = [tuple(run) for _, run in itertools.groupby(leading, varying)]
    walkable = [run for run in runs if not any(varying(run[0]))]
    if not walkable:
        runs, walkable = [(), *runs], [()]

    def length(run: tuple[int, ...]) -> float:
        size = math.prod(shape[axis] for axis in run)
        return math.inf if jax.export.is_symbolic_dim(size) else size

    row = tuple(range(call.axes[0], 0))
    return _Folding((*runs, row), runs.index(max(reversed(walkable), key=length)))


def why_unfit(signature: Signature, call: Call, shapes: Mapping[str, Shape]) -> str:
    """Why the row engines cannot take a call; empty if they can."""
    shape = shapes[call.operands[0]]
    if any(axis not in call.axes and shape[axis] != 1 for axis in range(call.axes[0], 0)):
        return "the normalised axes are not the last ones"
    if len(_plan_folding(signature, call, shapes).runs) - 2 > _MAX_GROUP_AXES:
        return f"the parameters broadcast in more than {_MAX_GROUP_AXES + 1} runs of axes"
    return ""


def _workspace_size(shape: Shape, walk_axis: int, sums: int) -> int:
    """In numbers of the arithmetic's type. It depends on shapes alone, because export fixes it."""
    rows, width, steps = math.prod(shape[:-1]), shape[-1], shape[walk_axis]
    size = 0
    if jax.export.is_symbolic_dim(width) or width + 7 > _NARROWEST_TILE:
        size += rows * (width // _NARROWEST_TILE + 2 + _MAX_SUMMARIES) * _SUMMARY_SIZE
    if sums and steps != 1:
        part = math.prod(shape[:walk_axis]) * math.prod(shape[walk_axis + 1 :])
        # A part covers at most 256 rows, for accuracy, and at least 4 unless rows are very few.
        worthwhile = max_dim(min_dim(steps, 8), steps // 4)
        size += sums * part * min_dim(worthwhile, max_dim(_PART_VALUES // part, steps // 256 + 1))
    return size


def launch(signature: Signature, call: Call, rows: Rows, operands: Arrays) -> Arrays:
    """The call's results, from its kernel. `call.operands` gives the operands' order."""
    first = operands[call.operands[0]]
    shape, real = first.shape, arithmetic_type(first.dtype)
    folding = _plan_folding(signature, call, {name: a.shape for name, a in operands.items()})
    row, walked = folding.runs[-1], folding.runs[folding.walk_axis]

    def folded(array: Array) -> Array:
        # A kernel takes one value for each column, or one for the whole row.
        if any(array.shape[axis] != 1 for axis in row):
            array = jnp.broadcast_to(array, (*array.shape[: row[0]], *shape[row[0] :]))
        return array.reshape(folding.fold(array.shape))

    # The kernel sums along the walked axis only. `fit` does the rest.
    sums = [slot for slot in call.results if signature.roles[slot.name] is Role.PARAM]
    written = [Slot(slot.name, real, walked) if slot in sums else slot for slot in call.results]
    types = [jax.ShapeDtypeStruct(folding.fold(s.shape_in(shape)), s.dtype) for s in written]
    workspace = _workspace_size(folding.fold(shape), folding.walk_axis, len(sums))
    *results, _ = jax.ffi.ffi_call(
        signature.target, [*types, jax.ShapeDtypeStruct((workspace,), real)]
    )(
        *(folded(operands[name]) for name in call.operands),
        operands=",".join(call.operands),
        results=",".join(slot.name for slot in written),
        walk_axis=np.int64(folding.walk_axis),
        **signature.attributes(call.options),
    )
    pairs = zip(written, results, strict=True)
    return signature.fit(call, {s.name: result.reshape(s.shape_in(shape)) for s, result in pairs})
