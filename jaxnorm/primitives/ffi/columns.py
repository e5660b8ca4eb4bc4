"""One custom call to the column engines, on one device's data.

Every array is reshaped to the five axes of common/column_layout.h: (outer, before, groups, members,
after). Each (outer, group) has its own statistics, and a channel is one member of one group.
"""

import math
import re
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from ..axes import arithmetic_type
from ..call import Arrays, Call, Role, Shape, Signature, Slot
from . import workspace
from .custom_call import custom_call

Runs = tuple[tuple[int, ...], ...]  # The call's axes that make up each of the five.


def plan_layout(signature: Signature, call: Call, shapes: Mapping[str, Shape]) -> Runs | None:
    """None if the column engines cannot take the call."""
    if not signature.columns or not signature.columns.takes(call):
        return None
    shape = shapes[call.operands[0]]
    every = {**shapes, **call.result_shapes(shape)}
    parameters = [own for name, own in every.items() if signature.roles[name] is Role.PARAM]
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
    varying = {axis: tuple(own[axis] != 1 for own in parameters) for axis in axes}

    # Each axis becomes a letter: k if it is kept, r if it is reduced, in capitals if a parameter
    # varies along it. The five groups of the pattern below are then the kernel's five axes.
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
    # Kept axes can then be outer or groups. As groups, parameters are expanded over them.
    if not before:
        while outer and (not groups or varying[outer[-1]] == varying[groups[0]]):
            groups.insert(0, outer.pop())
    return tuple(map(tuple, (outer, before, groups, members, after)))


def launch(signature: Signature, call: Call, runs: Runs, operands: Arrays) -> Arrays:
    """The call's results, from its kernel. `call.operands` gives the operands' order."""
    assert signature.columns
    first, by_row = operands[call.operands[0]], signature.columns.by_row
    shape, real = first.shape, arithmetic_type(first.dtype)
    outer, before, groups, members, after = runs

    def collapse(own: Shape) -> Shape:
        return tuple(math.prod(own[axis] for axis in run) for run in runs)

    def collapsed(name: str, array: Array) -> Array:
        if signature.roles[name] is Role.PARAM:
            # A statistic has one value for each group, and its members share it.
            own = before if by_row else groups + (members if name in ("scale", "bias") else ())
            whole = own + (outer if any(array.shape[axis] != 1 for axis in outer) else ())
            array = jnp.broadcast_to(
                array, [shape[a] if a in whole else 1 for a in range(-len(shape), 0)]
            )
            array = array.astype(real) if by_row else array
        return array.reshape(collapse(array.shape))

    # The kernel gives a parameter's gradient for each outer index, and `fit` sums those.
    sums = [slot for slot in call.results if signature.roles[slot.name] is Role.PARAM]
    summed = groups if by_row else before + after
    written = [Slot(slot.name, real, summed) if slot in sums else slot for slot in call.results]
    size = workspace.for_columns(collapse(shape), row_sums=len(sums) * by_row)
    results = custom_call(
        signature.columns.name,
        {name: collapsed(name, operands[name]) for name in call.operands},
        {s.name: jax.ShapeDtypeStruct(collapse(s.shape_in(shape)), s.dtype) for s in written},
        workspace=jax.ShapeDtypeStruct((size,), real),
        attributes=signature.attributes(call.options),
    )
    pairs = zip(written, results, strict=True)
    return signature.fit(call, {s.name: result.reshape(s.shape_in(shape)) for s, result in pairs})
