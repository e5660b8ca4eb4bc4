"""One custom call to the row engines, on one device's data.

Neighbouring axes are folded into one wherever the same arrays vary along them, so a kernel sees few
axes and no parameter is expanded over rows. common/ffi/row_call.h is the other side.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim

from ..reference.philox import Wide, strides_of
from ..reference.rows import Rows, arithmetic_type
from .call import Arrays, Call, Role, Shape, Signature, Slot
from .custom_call import custom_call

# From common/row_layout.h and common/row_workspace.h.
_MAX_GROUP_AXES = 6
_NARROWEST_TILE, _NARROWEST_TILE_BYTES = 2048, 16384
_MAX_SUMMARIES = 2
_SUMMARY_SIZE = 8
# Room for the parts of each of two column sums: one for each block that a large GPU runs at once.
_PART_VALUES = 7 << 18
_LONG_ROW = 512


@dataclasses.dataclass(frozen=True)
class _Folding:
    runs: tuple[tuple[int, ...], ...]  # The axes that each folded axis stands for. Last, the row's.
    walk_axis: int

    def fold(self, shape: Shape) -> Shape:
        return tuple(math.prod(shape[axis] for axis in run) for run in self.runs)


def _plan_folding(
    signature: Signature, call: Call, rows: Rows, shapes: Mapping[str, Shape]
) -> _Folding:
    shape = shapes[call.operands[0]]
    every = {name: own[: len(shape)] for name, own in shapes.items()}
    every |= call.result_shapes(shape)
    broadcasting = [own for name, own in every.items() if signature.roles[name] is Role.PARAM]

    def varying(axis: int) -> tuple[bool, ...]:
        return tuple(other[axis] != 1 for other in broadcasting)

    def kind(axis: int) -> Hashable:
        if "key" not in shapes:
            return varying(axis)
        # A mask's numbering jumps between an axis and a sharded one inside it.
        jumps = sum(rows.shards(inner) > 1 for inner in call.numbered if inner > axis)
        return varying(axis), axis in call.numbered, jumps

    def length(run: Sequence[int]) -> float:
        size = math.prod(shape[axis] for axis in run)
        return math.inf if jax.export.is_symbolic_dim(size) else size

    leading = (a for a in range(-len(shape), call.axes[0] if call.axes else 0) if shape[a] != 1)
    runs = [tuple(run) for _, run in itertools.groupby(leading, kind)]
    if call.axes:
        row = tuple(range(call.axes[0], 0))
    else:  # A pointwise operation takes as few axes as make a long row.
        last = runs.pop() if runs else (-1,)
        split = max((i for i in range(len(last)) if length(last[i:]) >= _LONG_ROW), default=0)
        runs, row = [*runs, *filter(None, [last[:split]])], last[split:]

    walkable = [run for run in runs if not any(varying(run[0]))]
    if not walkable:
        runs, walkable = [(), *runs], [()]
    return _Folding((*runs, row), runs.index(max(reversed(walkable), key=length)))


def are_last(axes: tuple[int, ...], shape: Shape) -> bool:
    return all(axis in axes or shape[axis] == 1 for axis in range(axes[0] if axes else 0, 0))


def why_unfit(signature: Signature, call: Call, shapes: Mapping[str, Shape]) -> str:
    """Why the row engines cannot take a call whose axes are last; empty if they can."""
    folding = _plan_folding(signature, call, Rows(shapes[call.operands[0]], call.axes), shapes)
    if len(folding.runs) - 2 > _MAX_GROUP_AXES:
        return f"the parameters broadcast in more than {_MAX_GROUP_AXES + 1} runs of axes"
    return ""


def _numbering(call: Call, rows: Rows, folding: _Folding, shape: Shape) -> Array:
    """Where a shard's elements lie in the whole mask. common/dropout.h gives the order."""
    whole = strides_of([rows.shape[axis] for axis in call.numbered])
    strides, origin = dict(zip(call.numbered, whole, strict=True)), Wide.of(0)
    for axis, stride in strides.items():
        if rows.shards(axis) > 1:
            origin = origin.plus(stride.times(rows.start(axis)))
    *leading, row = folding.runs
    walked = leading.pop(folding.walk_axis)
    innermost = (
        max((a for a in run if shape[a] != 1), default=0) for run in (row, walked, *leading[::-1])
    )
    numbers = [origin, *(strides.get(axis, Wide.of(0)) for axis in innermost)]
    # From scalars: custom_partitioning refuses a program with an array constant.
    words = [lax.broadcast(word, (1,)) for number in numbers for word in number]
    return lax.concatenate(words, 0).reshape(*[1] * len(leading), 1, -1)


def _workspace_size(shape: Shape, walk_axis: int, sums: int, stream_bytes: int) -> int:
    """In numbers of the arithmetic's type. It depends on shapes alone, because export fixes it."""
    rows, width, steps = math.prod(shape[:-1]), shape[-1], shape[walk_axis]
    size, tile = 0, min(_NARROWEST_TILE, _NARROWEST_TILE_BYTES // stream_bytes)
    if jax.export.is_symbolic_dim(width) or width + 7 > tile:
        size += rows * (width // tile + 2 + _MAX_SUMMARIES) * _SUMMARY_SIZE
    if sums and steps != 1:
        part = math.prod(shape[:walk_axis]) * math.prod(shape[walk_axis + 1 :])
        # A part covers at most 256 rows, for accuracy, and at least 4 unless rows are few.
        worthwhile = max_dim(min_dim(steps, 64), steps // 4)
        room = _PART_VALUES * 2 // max(sums, 2)
        parts = min_dim(worthwhile, max_dim(room // part, steps // 256 + 1))
        size += 0 if parts == 1 else sums * part * parts
    return size


def launch(signature: Signature, call: Call, rows: Rows, operands: Arrays) -> Arrays:
    """The call's results, from its kernel. `call.operands` gives the operands' order."""
    assert signature.target
    first = operands[call.operands[0]]
    shape, real = first.shape, arithmetic_type(first.dtype)
    folding = _plan_folding(signature, call, rows, {name: a.shape for name, a in operands.items()})
    row, walked = folding.runs[-1], folding.runs[folding.walk_axis]

    def folded(array: Array) -> Array:
        if array.ndim > len(shape):  # A key's words take the row's place.
            return array.reshape(*folding.fold(array.shape[:-1])[:-1], array.shape[-1])
        # A kernel takes one value for each column, or one for the whole row.
        if any(array.shape[axis] != 1 for axis in row):
            array = jnp.broadcast_to(array, (*array.shape[: row[0]], *shape[row[0] :]))
        return array.reshape(folding.fold(array.shape))

    given = {name: folded(operands[name]) for name in call.operands}
    if "key" in given:
        given["numbering"] = _numbering(call, rows, folding, shape)
    # The kernel sums along the walked axis only. `fit` does the rest.
    sums = [slot for slot in call.results if signature.roles[slot.name] is Role.PARAM]
    written = [Slot(slot.name, real, walked) if slot in sums else slot for slot in call.results]
    types = [jax.ShapeDtypeStruct(folding.fold(s.shape_in(shape)), s.dtype) for s in written]
    streams = (a.dtype.itemsize for n, a in operands.items() if signature.roles[n] is Role.FULL)
    workspace = _workspace_size(folding.fold(shape), folding.walk_axis, len(sums), sum(streams))
    results = custom_call(
        signature.target,
        given,
        dict(zip((slot.name for slot in written), types, strict=True)),
        jax.ShapeDtypeStruct((workspace,), real),
        {"walk_axis": np.int64(folding.walk_axis), **signature.attributes(call.options)},
        signature.overwrites,
    )
    pairs = zip(written, results, strict=True)
    return signature.fit(call, {s.name: result.reshape(s.shape_in(shape)) for s, result in pairs})
