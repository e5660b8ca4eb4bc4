"""The column engines' kernels: norms that measure, and normalising with given statistics."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax

from ...primitives.autodiff import Operation
from ...primitives.call import Arrays, Call, ColumnTarget, Role, Shape, Signature, with_derivatives
from ...primitives.ffi.rows import are_last
from ...primitives.kernel import Backward, Kernel
from .. import measured
from ..norm import kernels as norm
from ..norm import reference as norm_reference
from ..norm.reference import SAVED
from . import reference, relu, split

ROLES = norm.ROLES | {"shortcut": Role.FULL}
_GIVEN_ROLES = (
    ROLES | dict.fromkeys(SAVED, Role.PARAM) | dict.fromkeys(("shift", "stretch"), Role.ROW)
)
_SMALL_PLANE, _MANY_EXAMPLES = 256, 32
_LONGEST_ROW, _LONGEST_RAGGED_ROW = 4096, 65536
_FEW_VALUES = 2**22


def _backward(signature: Signature) -> Kernel:
    """Without an activation, the shortcut's gradient is the cotangent, and is not written."""
    return Backward(
        signature, "dy", passed=lambda call, _: () if call.options.activation else ("dshortcut",)
    )


def residuals(call: Call, operands: Arrays, varying: Collection[str] = ()) -> list[str]:
    """The backward pass recomputes the activation's input, and so needs all that went into it."""
    names = ("scale", "bias", "shortcut") if call.options.activation else ("scale",)
    return ["x", *(name for name in (*names, *SAVED) if name in operands)]


def _suits_rows(call: Call, shapes: Mapping[str, Shape]) -> bool:
    """Whether a call with its groups last, as in channels-first images, is faster as a layer norm.

    The column engines compute a scale and a shift for each channel of each example, which is wasted
    on a small plane, and cannot use vector loads on a plane whose size is no multiple of 4. The row
    engines need the parameters expanded to a whole row, which is cheap if many examples share them.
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


def _why_xla_wins(call: Call, types: Mapping[str, Any]) -> str:
    """Without vectors, the column engine keeps up only on large arrays of 4 or 8 bytes a value."""
    x, is_narrow = types["x"].shape, types["x"].dtype.itemsize == 2
    if not (call.across or any(map(jax.export.is_symbolic_dim, x))) and are_last(call.axes, x):
        plane = math.prod(x[axis] for axis in split.plane_of(call, types))
        shapes = {name: own.shape for name, own in types.items()}
        lacks_vectors = plane > 1 and plane % 4 and not _suits_rows(call, shapes)
        if lacks_vectors and (is_narrow or math.prod(x) <= _FEW_VALUES):
            return f"no kernel has vectors for runs of {plane} values"
    return measured.why_joined(call)


def _standardize(name: str) -> Signature:
    """Normalises with given statistics, which must be constants."""
    return Signature(
        name=name,
        columns=ColumnTarget("jaxnorm_standardize_forward", measures=False),
        roles=_GIVEN_ROLES,
        definition=reference.standardize,
        attributes=norm.attributes,
        why_xla_wins=lambda call, _: measured.why_joined(call),
    )


def _declare_measuring(name: str, is_over_batch: bool = False) -> Operation:
    given = _standardize(name)
    given_backward = given.backward(reference.standardize_backward)
    forward: Signature = Signature(
        name=name,
        target="jaxnorm_layer_norm_forward",
        columns=ColumnTarget("jaxnorm_group_norm_forward"),
        roles=ROLES,
        definition=norm_reference.forward,
        attributes=norm.attributes,
        suits_rows=_suits_rows,
        why_xla_wins=_why_xla_wins,
        for_xla=measured.forward,
        across_shards=lambda _, *arguments: split.forward(forward, given, *arguments),
    )
    backward = forward.backward(
        norm_reference.backward,
        across_shards=lambda _, *arguments: split.backward(
            given_backward, is_over_batch, *arguments
        ),
        joins_sums=is_over_batch,
        for_xla=measured.backward,
    )
    return Operation(
        Kernel(forward),
        _backward(backward),
        lambda call, operands, _: [*residuals(call, operands), *SAVED],
        partial(relu.differentiated, joins_neighbors=is_over_batch),
    )


group_norm = _declare_measuring("group_norm")
instance_norm = _declare_measuring("instance_norm")
batch_norm = _declare_measuring("batch_norm", is_over_batch=True)


def standardize_backward(name: str) -> Kernel:
    return _backward(_standardize(name).backward(reference.standardize_backward))


def _declare_given(name: str) -> Operation:
    return Operation(
        Kernel(_standardize(name)), standardize_backward(name), residuals, relu.differentiated
    )


batch_norm_with_stats = _declare_given("batch_norm")
instance_norm_with_stats = _declare_given("instance_norm_with_stats")
