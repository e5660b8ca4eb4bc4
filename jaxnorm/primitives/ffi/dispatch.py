"""Chooses the engine for a call on one device's data."""

from collections.abc import Mapping

import jax.numpy as jnp

from ..axes import Rows
from ..call import Arrays, Call, Shape, Signature
from . import columns, rows


def _takes_rows(signature: Signature, call: Call, shapes: Mapping[str, Shape]) -> bool:
    if not signature.target or not rows.are_last(call.axes, shapes[call.operands[0]]):
        return False
    suits = signature.suits_rows
    return not suits or (suits(call, shapes) and not rows.why_unfit(signature, call, shapes))


def _with_axes_last(call: Call, rank: int) -> tuple[Call, list[int]]:
    """The call after a transpose, and that transpose's order of axes."""
    order = sorted(range(-rank, 0), key=lambda axis: axis in call.axes)

    def moved(axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(order.index(axis) - rank for axis in axes))

    slots = tuple(slot._replace(reduced_axes=moved(slot.reduced_axes)) for slot in call.results)
    return call.replace(axes=moved(call.axes), results=slots), [axis + rank for axis in order]


def needs_transpose(signature: Signature, call: Call, shapes: Mapping[str, Shape]) -> bool:
    return not _takes_rows(signature, call, shapes) and not columns.plan_layout(
        signature, call, shapes
    )


def why_unfit(signature: Signature, call: Call, shapes: Mapping[str, Shape]) -> str:
    """Why no engine can take a call; empty if one can."""
    if needs_transpose(signature, call, shapes):
        call, order = _with_axes_last(call, len(shapes[call.operands[0]]))
        shapes = {name: tuple(shape[axis] for axis in order) for name, shape in shapes.items()}
        if needs_transpose(signature, call, shapes):
            return "the parameters vary along axes that are not neighbours"
    return rows.why_unfit(signature, call, shapes) if _takes_rows(signature, call, shapes) else ""


def launch(signature: Signature, call: Call, whole: Rows, operands: Arrays) -> Arrays:
    """The call's results, from its kernel. `call.operands` gives the operands' order."""
    shapes = {name: array.shape for name, array in operands.items()}
    merges = whole.are_split and signature.merges  # Only the row engines can stop for those.
    if _takes_rows(signature, call, shapes):
        return rows.launch(signature, call, whole, operands)
    if not merges and (runs := columns.plan_layout(signature, call, shapes)):
        return columns.launch(signature, call, runs, operands)
    call, order = _with_axes_last(call, len(whole.shape))
    moved = {name: jnp.transpose(array, order) for name, array in operands.items()}
    results = launch(
        signature, call, Rows(moved[call.operands[0]].shape, call.axes, whole.across), moved
    )
    back = [order.index(axis) for axis in range(len(order))]
    return {name: jnp.transpose(result, back) for name, result in results.items()}
