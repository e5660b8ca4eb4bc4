"""Gated activations: one pair of targets, for two inputs or for a packed one."""

from typing import Any

import numpy as np

from ...primitives.autodiff import Operation
from ...primitives.call import Role, Signature
from ...primitives.kernel import Kernel
from ..activation import ACTIVATION_NUMBERS
from . import reference

_BIASES = dict.fromkeys(("x_bias", "up_bias"), Role.PARAM)


def _attributes(options: reference.GateOptions) -> dict[str, Any]:
    activation = np.int64(ACTIVATION_NUMBERS[options.activation])
    return {"activation": activation, "up_first": options.up_first}


def _declare(backward: Any, **fields: Any) -> Operation:
    forward = Signature(
        name="gated_activation",
        target="jaxnorm_gated_activation_forward",
        attributes=_attributes,
        **fields,
    )
    return Operation(
        Kernel(forward), Kernel(forward.backward(backward)), lambda call, operands, _: operands
    )


two_inputs = _declare(
    reference.backward,
    definition=reference.forward,
    roles=dict.fromkeys(("x", "up", "y"), Role.FULL) | _BIASES,
)
# Its rows are the last two axes, (2, width), although nothing is reduced along them.
packed = _declare(
    reference.packed_backward,
    definition=reference.packed_forward,
    roles={"packed": Role.FULL, "y": Role.HALF} | _BIASES,
    whole_axes=(-2,),
)
