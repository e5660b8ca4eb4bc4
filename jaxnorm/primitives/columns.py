"""One custom call to the column engines, on one device's data.

Every array is folded to the axes (outer, before, groups, members, after) of common/column_layout.h.
"""

import math
import re
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import max_dim, min_dim

from ..reference.rows import arithmetic_type
from .call import Arrays, Call, Role, Shape, Signature, Slot
from .custom_call import custom_call

# From common/column_layout.h.
_SUMMARY_SIZE = 5
_NARROWEST_ROW_SUM = 32
_PART_VALUES = 256  # Of a channel, unless the problem is small.
# What every engine's plans allow.
_SHORTEST_PLANE = 32
_SLAB_COLUMNS = 256

Runs = tuple[tuple[int, ...], ...]  # The axes that each of the five stands for.


def plan_folding(signature: Signature, call: Call, shapes: Mapping[str, Shape]) -> Runs | None:
    """None if the column engines cannot take the call."""
    if not signature.columns or not signature.columns.takes(call):
        return None
    shape = shapes[call.operands[0]]
    every = {**shapes, **call.result_shapes(shape)}
    parameters = [own for name, own in every.items() if signature.roles[name] is Role.PARAM]
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
    varying = {axis: tuple(own[axis] != 1 for own in parameters) for axis in axes}

    # A letter for each axis: kept or reduced, in capitals if a parameter varies along it.
    def letters(reduced: Collection[int]) -> str:
        return "".join(("kK", "rR")[axis in reduced][any(varying[axis])] for axis in axes)

    pattern = "([kK]*)([rR]+)(k+)()()" if signature.columns.by_row else "([kK]*)(r*)([kK]*)(R*)(r*)"
    match = re.fullmatch(pattern, letters(call.axes))
    if not signature.columns.measures:
        # Examples that share statistics and parameters are one batch, with one set of sums.
        small = [own for name, own in every.items() if signature.roles[name] is not Role.FULL]
        alike = [axis for axis in axes if all(own[axis] == 1 for own in small)]
        match = re.fullmatch(pattern, letters([*call.axes, *alike])) or match
    if not match:
        return None
    outer, before, groups, members, after = (axes[slice(*match.span(i))] for i in range(1, 6))
    if not groups and not members:
        before, after = [], before
    if not before:  # Kept axes then fit either place. Parameters are expanded over the groups.
        while outer and (not groups or varying[outer[-1]] == varying[groups[0]]):
            groups.insert(0, outer.pop())
    return tuple(map(tuple, (outer, before, groups, members, after)))


def _fits_one_slab(shape: Shape) -> bool:
    """Whether a group is short and narrow enough never to be summarised in parts."""
    _, before, _, members, after = shape
    if any(map(jax.export.is_symbolic_dim, (before, members, after))):
        return False
    if before * after > _PART_VALUES:
        return False
    planar = before == 1 and after >= _SHORTEST_PLANE
    columns = members if planar else math.lcm(members, 8) * after  # In whole vectors.
    return members == 1 or members * after <= 32 or columns <= _SLAB_COLUMNS


def _workspace_size(shape: Shape, row_sums: int) -> int:
    """In numbers of the arithmetic's type. It depends on shapes alone, because export fixes it."""
    outer, before, groups, members, after = shape
    channels, values, size = outer * groups * members, before * after, 0
    if jax.export.is_symbolic_dim(groups) or groups > _NARROWEST_ROW_SUM:
        size += row_sums * outer * before * (groups // _NARROWEST_ROW_SUM + 1)
    if not _fits_one_slab(shape):
        parts = max_dim((values - 1) // _PART_VALUES + 1, min_dim(values // 16, 2**17 // channels))
        size += channels * _SUMMARY_SIZE * (parts + 1)
    return size


def launch(signature: Signature, call: Call, runs: Runs, operands: Arrays) -> Arrays:
    """The call's results, from its kernel. `call.operands` gives the operands' order."""
    assert signature.columns
    first, by_row = operands[call.operands[0]], signature.columns.by_row
    shape, real = first.shape, arithmetic_type(first.dtype)
    outer, before, groups, members, after = runs

    def fold(own: Shape) -> Shape:
        return tuple(math.prod(own[axis] for axis in run) for run in runs)

    def folded(name: str, array: Array) -> Array:
        if signature.roles[name] is Role.PARAM:
            # A statistic has one value for each group, and its members share it.
            own = before if by_row else groups + (members if name in ("scale", "bias") else ())
            whole = own + (outer if any(array.shape[axis] != 1 for axis in outer) else ())
            array = jnp.broadcast_to(
                array, [shape[a] if a in whole else 1 for a in range(-len(shape), 0)]
            )
            array = array.astype(real) if by_row else array
        return array.reshape(fold(array.shape))

    # The kernel sums for each outer index. `fit` does the rest.
    sums = [slot for slot in call.results if signature.roles[slot.name] is Role.PARAM]
    summed = groups if by_row else before + after
    written = [Slot(slot.name, real, summed) if slot in sums else slot for slot in call.results]
    results = custom_call(
        signature.columns.name,
        {name: folded(name, operands[name]) for name in call.operands},
        {s.name: jax.ShapeDtypeStruct(fold(s.shape_in(shape)), s.dtype) for s in written},
        jax.ShapeDtypeStruct((_workspace_size(fold(shape), len(sums) * by_row),), real),
        signature.attributes(call.options),
    )
    pairs = zip(written, results, strict=True)
    return signature.fit(call, {s.name: result.reshape(s.shape_in(shape)) for s, result in pairs})
