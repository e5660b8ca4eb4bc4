"""The column engines' kernels: group norm, moments, and normalising with given statistics."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from ..reference import moments as reference
from ..reference import norm as norm_reference
from ..reference.moments import STATISTICS
from . import norm
from .call import Arrays, Call, ColumnTarget, Role, Shape, Signature, with_derivatives
from .differentiation import Operation
from .kernel import Backward, Kernel
from .shard import ShardRows

Launch = Callable[[Call, Arrays], Arrays]

_ROLES = norm.ROLES | {"shortcut": Role.FULL}
_GIVEN_ROLES = (
    _ROLES
    | dict.fromkeys(("mean", "correction", "rstd"), Role.PARAM)
    | dict.fromkeys(("shift", "stretch"), Role.ROW)
)
_SMALL_PLANE, _MANY_EXAMPLES = 256, 32
_LONGEST_ROW, _LONGEST_RAGGED_ROW = 4096, 65536


def _backward(signature: Signature) -> Kernel:
    """Without an activation, the shortcut's gradient is the cotangent, and is not written."""
    return Backward(
        signature, "dy", lambda call, _: () if call.options.activation else ("dshortcut",)
    )


def keep(call: Call, operands: Arrays, varying: Collection[str] = ()) -> list[str]:
    """The activation's input is computed again."""
    names = ("scale", "bias", "shortcut") if call.options.activation else ("scale",)
    return ["x", *(name for name in (*names, "mean", "correction", "rstd") if name in operands)]


def _signature(
    name: str, target: str, roles: Any, definition: Any, across_shards: Any = None
) -> Signature:
    return Signature(
        name,
        None,
        roles,
        definition,
        norm.attributes,
        ColumnTarget(f"jaxnorm_{target}_v1", measures=roles["mean"] is Role.ROW),
        across_shards,
    )


def _suits_rows(call: Call, shapes: Mapping[str, Shape]) -> bool:
    """Whether a call with its groups last, as in channels-first images, is faster as a layer norm.

    The column engines work out each channel's line apart, which a small plane does not pay for, and
    have no vectors for a ragged one. The row engines need the parameters expanded over the planes,
    which many examples pay for.
    """
    x, roles = shapes["x"], with_derivatives(norm.ROLES)
    every = {**shapes, **call.result_shapes(x)}
    if every.keys() - roles.keys() or any(map(jax.export.is_symbolic_dim, x)):
        return False
    parameters = [own for name, own in every.items() if roles[name] is Role.PARAM]
    alike = [axis for axis in range(-len(x), 0) if all(own[axis] == 1 for own in parameters)]
    plane = math.prod(x[axis] for axis in alike if axis in call.axes)
    examples = math.prod(x[axis] for axis in alike if axis not in call.axes)
    longest = _LONGEST_RAGGED_ROW if plane % 4 else _LONGEST_ROW if plane < _SMALL_PLANE else 0
    return examples >= _MANY_EXAMPLES and math.prod(x[axis] for axis in call.axes) <= longest


def _declare_measuring(name: str) -> Operation:
    def signature(label: str, direction: str, roles: Any, definition: Any) -> Signature:
        on_columns = _signature(label, f"group_norm_{direction}", roles, definition)
        return dataclasses.replace(
            on_columns, target=f"jaxnorm_layer_norm_{direction}_v1", suits_rows=_suits_rows
        )

    forward = signature(name, "forward", _ROLES, norm_reference.forward)
    backward = signature(
        f"{name}_backward", "backward", with_derivatives(_ROLES), norm_reference.backward
    )
    return Operation(
        Kernel(forward),
        _backward(backward),
        lambda call, operands, _: [*keep(call, operands), "mean", "correction", "rstd"],
    )


group_norm = _declare_measuring("group_norm")
instance_norm = _declare_measuring("instance_norm")


def _pooled_over_shards(launch: Launch, rows: ShardRows, call: Call, operands: Arrays) -> Arrays:
    slots = tuple(call.results[0]._replace(name=name) for name in STATISTICS)
    parts = launch(call.replace(results=slots), operands)
    return reference.pool(parts, call.options.epsilon, rows.sum_over_shards, rows.shards_in_row())


def _on_each_shard(launch: Launch, rows: ShardRows, call: Call, operands: Arrays) -> Arrays:
    return launch(call, operands)


moments = Kernel(
    _signature("moments", "group_norm_forward", _ROLES, reference.moments, _pooled_over_shards)
)


def declare_given_backward(name: str) -> Kernel:
    roles = with_derivatives(_GIVEN_ROLES)
    return _backward(
        _signature(
            f"{name}_backward",
            "standardize_backward",
            roles,
            reference.standardize_backward,
            _on_each_shard,
        )
    )


def _declare_given(name: str) -> Operation:
    """Its statistics must be constants."""
    forward = _signature(
        name, "standardize_forward", _GIVEN_ROLES, reference.standardize, _on_each_shard
    )
    return Operation(Kernel(forward), declare_given_backward(name), keep)


batch_norm = _declare_given("batch_norm")
instance_norm_with_stats = _declare_given("instance_norm_with_stats")
