"""Group, instance and batch norm of groups that are split among devices.

Each direction takes one kernel for this device's sums, and another with given statistics.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from ...primitives.axes import Rows, arithmetic_type, widen
from ...primitives.call import Arrays, Call, Signature, Slot, size_one_axes
from ...primitives.ffi import dispatch
from ..moments.reference import STATISTICS, pool
from ..norm.reference import SAVED, plus_statistics

_PARAMETERS = ("dscale", "dbias")


def _launch(signature: Signature, call: Call, slots: Any, operands: Arrays) -> Arrays:
    """On this device's values alone, without a collective."""
    call = call.replace(operands=(*operands,), results=(*slots,))
    rows = Rows(operands["x"].shape, call.axes)
    return dispatch.launch(signature, call, rows, operands) if call.results else {}


def pooled(measuring: Signature, rows: Rows, call: Call, x: Any) -> Arrays:
    """The `STATISTICS` of whole groups."""
    slots = (Slot(name, arithmetic_type(x.dtype), call.axes) for name in STATISTICS)
    plain = call.replace(options=call.options._replace(activation=None))
    parts = _launch(measuring, plain, slots, {"x": x})
    return pool(parts, call.options.epsilon, rows.sum_over_shards, rows.shards_in_row())


def forward(
    measuring: Signature, given: Signature, rows: Rows, call: Call, operands: Arrays
) -> Arrays:
    stats = pooled(measuring, rows, call, operands["x"])
    slots = (slot for slot in call.results if slot.name == "y")
    found = stats | _launch(given, call, slots, operands | {name: stats[name] for name in SAVED})
    return {slot.name: found[slot.name] for slot in call.results}


def plane_of(call: Call, operands: Mapping[str, Any]) -> tuple[int, ...]:
    """The normalised axes along which no parameter varies. Operands may be mere types."""
    alike = [size_one_axes(operands[name].shape) for name in ("scale", "bias") if name in operands]
    alike += [slot.reduced_axes for slot in call.results if slot.name in _PARAMETERS]
    return tuple(sorted(set(call.axes).intersection(*alike)))


def backward(
    given: Signature, joins_sums: bool, rows: Rows, call: Call, operands: Arrays
) -> Arrays:
    """`joins_sums` is for batch norm, where dx needs the very sums that dscale and dbias are."""
    arrays = {name: array for name, array in operands.items() if name not in ("dmean", "dvar")}
    rstd, scale = operands["rstd"], operands.get("scale")
    plane = plane_of(call, operands)
    sums = _launch(given, call, (Slot(name, rstd.dtype, plane) for name in _PARAMETERS), arrays)

    factor = 1 if scale is None else call.options.scale_offset + widen(scale)
    both = jnp.stack([sums[name] for name in _PARAMETERS])
    if joins_sums:
        both = rows.sum_over_shards(both)
        sums = dict(zip(_PARAMETERS, both, strict=True))
    moves = jnp.stack([-factor * own for own in both]).sum(call.axes, keepdims=True)
    size = rows.size(rstd.dtype)
    stretch, shift = (moves if joins_sums else rows.sum_over_shards(moves)) / size
    slots = (slot for slot in call.results if slot.name not in _PARAMETERS)
    found = _launch(given, call, slots, arrays | {"dshift": shift, "dstretch": stretch})
    if "dx" in found:
        found["dx"] = plus_statistics(rows, found["dx"], **operands)
    return given.fit(call, sums | found)
