"""One custom call to the row engines, on one device's data.

Neighbouring axes are collapsed into one wherever the same arrays vary along them, so a kernel sees
few axes and no parameter is expanded over rows. common/ffi/row_call.h is the other side.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..axes import Rows, arithmetic_type
from ..call import Arrays, Call, Role, Shape, Signature, Slot
from ..uint64 import Wide, strides_of
from . import split_rows, workspace
from .custom_call import custom_call

_MAX_GROUP_AXES = 6  # As in common/row_layout.h.
_LONG_ROW = 512


@dataclasses.dataclass(frozen=True)
class _Layout:
    # The call's axes that make up each of the kernel's. The last is the row.
    runs: tuple[tuple[int, ...], ...]
    # The longest axis along which no parameter varies. A kernel loops over it with the parameters
    # loaded once, and sums their gradients along it.
    walk_axis: int

    def collapse(self, shape: Shape) -> Shape:
        return tuple(math.prod(shape[axis] for axis in run) for run in self.runs)


def _plan_layout(
    signature: Signature, call: Call, rows: Rows, shapes: Mapping[str, Shape]
) -> _Layout:
    shape = shapes[call.operands[0]]
    every = {name: own[: len(shape)] for name, own in shapes.items()}
    every |= call.result_shapes(shape)
    broadcasting = [own for name, own in every.items() if signature.roles[name] is Role.PARAM]

    def varying(axis: int) -> tuple[bool, ...]:
        return tuple(other[axis] != 1 for other in broadcasting)

    def kind(axis: int) -> Hashable:
        if "key" not in shapes:
            return varying(axis)
        # The mask is indexed by position in the whole array. That index is not contiguous across an
        # axis with a sharded one inside it, so such axes must stay apart.
        jumps = sum(rows.shards(inner) > 1 for inner in call.numbered if inner > axis)
        return varying(axis), axis in call.numbered, jumps

    def length(run: Sequence[int]) -> float:
        size = math.prod(shape[axis] for axis in run)
        return math.inf if jax.export.is_symbolic_dim(size) else size

    leading = (a for a in range(-len(shape), call.axes[0] if call.axes else 0) if shape[a] != 1)
    runs = [tuple(run) for _, run in itertools.groupby(leading, kind)]
    if call.axes:
        row = tuple(range(call.axes[0], 0))
    else:  # A pointwise operation's row is the fewest last axes that reach _LONG_ROW values.
        last = runs.pop() if runs else (-1,)
        split = max((i for i in range(len(last)) if length(last[i:]) >= _LONG_ROW), default=0)
        runs, row = [*runs, *filter(None, [last[:split]])], last[split:]

    walkable = [run for run in runs if not any(varying(run[0]))]
    if not walkable:
        runs, walkable = [(), *runs], [()]
    return _Layout((*runs, row), runs.index(max(reversed(walkable), key=length)))


def are_last(axes: tuple[int, ...], shape: Shape) -> bool:
    return all(axis in axes or shape[axis] == 1 for axis in range(axes[0] if axes else 0, 0))


def why_unfit(signature: Signature, call: Call, shapes: Mapping[str, Shape]) -> str:
    """Why the row engines cannot take a call whose axes are last; empty if they can."""
    layout = _plan_layout(signature, call, Rows(shapes[call.operands[0]], call.axes), shapes)
    if len(layout.runs) - 2 > _MAX_GROUP_AXES:
        return f"the parameters broadcast in more than {_MAX_GROUP_AXES + 1} runs of axes"
    return ""


def _numbering(call: Call, rows: Rows, layout: _Layout, shape: Shape) -> Array:
    """The shard's first index in the whole mask, and the strides, for common/dropout.h."""
    whole = strides_of([rows.shape[axis] for axis in call.numbered])
    strides, origin = dict(zip(call.numbered, whole, strict=True)), Wide.of(0)
    for axis, stride in strides.items():
        if rows.shards(axis) > 1:
            origin = origin.plus(stride.times(rows.start(axis)))
    *leading, row = layout.runs
    walked = leading.pop(layout.walk_axis)
    innermost = (
        max((a for a in run if shape[a] != 1), default=0) for run in (row, walked, *leading[::-1])
    )
    numbers = [origin, *(strides.get(axis, Wide.of(0)) for axis in innermost)]
    # From scalars: custom_partitioning refuses a program with an array constant.
    words = [lax.broadcast(word, (1,)) for number in numbers for word in number]
    return lax.concatenate(words, 0).reshape(*[1] * len(leading), 1, -1)


def launch(signature: Signature, call: Call, rows: Rows, operands: Arrays) -> Arrays:
    """The call's results, from its kernel. `call.operands` gives the operands' order."""
    first = operands[call.operands[0]]
    shape, real = first.shape, arithmetic_type(first.dtype)
    layout = _plan_layout(signature, call, rows, {name: a.shape for name, a in operands.items()})
    row, walked = layout.runs[-1], layout.runs[layout.walk_axis]
    halves = (-2,) if Role.HALF in signature.roles.values() else ()  # Each has its own parameters.
    columns = [1 if axis in halves else shape[axis] for axis in row]

    def collapsed(name: str, array: Array) -> Array:
        if array.ndim > len(shape):  # A key's words take the row's place.
            return array.reshape(*layout.collapse(array.shape[:-1])[:-1], array.shape[-1])
        # A kernel takes one value for each column, or one for the whole row.
        if signature.roles[name] is Role.PARAM and any(array.shape[axis] != 1 for axis in row):
            array = jnp.broadcast_to(array, (*array.shape[: row[0]], *columns))
        return array.reshape(layout.collapse(array.shape))

    given = {name: collapsed(name, operands[name]) for name in call.operands}
    if "key" in given:
        given["numbering"] = _numbering(call, rows, layout, shape)
    # The kernel sums a parameter's gradient along `walk_axis`, and `fit` along the other axes.
    sums = [slot for slot in call.results if signature.roles[slot.name] is Role.PARAM]
    written = [Slot(s.name, real, walked + halves) if s in sums else s for s in call.results]
    types = [jax.ShapeDtypeStruct(layout.collapse(s.shape_in(shape)), s.dtype) for s in written]
    inputs = (a.dtype.itemsize for n, a in operands.items() if signature.roles[n] is Role.FULL)
    size = workspace.for_rows(
        layout.collapse(shape), walk_axis=layout.walk_axis, sums=len(sums), input_bytes=sum(inputs)
    )
    wanted = dict(zip((slot.name for slot in written), types, strict=True))

    def run(signature: Signature, call: Call, given: Arrays, wanted: Any, **more: Any) -> Arrays:
        assert signature.target
        attributes = {"walk_axis": np.int64(layout.walk_axis), **signature.attributes(call.options)}
        results = custom_call(
            signature.target,
            given,
            wanted,
            workspace=jax.ShapeDtypeStruct((size,), real),
            attributes=attributes | more,
            overwrites=signature.overwrites,
        )
        return dict(zip(wanted, results, strict=True))

    if rows.are_split and signature.merges:
        results = split_rows.launch(run, signature, call, rows, given, wanted)
    else:
        results = run(signature, call, given, wanted)
    return signature.fit(
        call, {s.name: results[s.name].reshape(s.shape_in(shape)) for s in written}
    )
