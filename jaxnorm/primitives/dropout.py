"""Dropout and its fusions: one pair of targets, under the name of each public function."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ..reference import dropout as reference
from ..reference.activation import ACTIVATIONS
from ..reference.dropout import DropoutOptions
from .call import Arrays, Call, Role, Signature, with_derivatives
from .differentiation import Operation
from .kernel import Backward, Kernel

ROLES = {
    **dict.fromkeys(("total", "x", "residual"), Role.FULL),
    **dict.fromkeys(("x_bias", "gate", "key", "rate"), Role.PARAM),
}


def attributes(options: DropoutOptions) -> dict[str, Any]:
    return {
        "fixed_rate": np.float64(options.fixed_rate),
        "upscale": options.upscale,
        "x_activation": np.int64([*ACTIVATIONS].index(options.activation)),
    }


def keep(options: DropoutOptions, operands: Collection[str], varying: Collection[str]) -> list[str]:
    names = ["gate", "key", "rate"] if set(varying) & {"x", "x_bias", "gate"} else []
    if options.activation or "gate" in varying:
        names += ["x", "x_bias"]
    return [name for name in names if name in operands]


def is_identity(options: DropoutOptions, operands: Collection[str]) -> bool:
    """Whether x gets the total's gradient as it is."""
    return options.upscale and not options.activation and not {"gate", "key"} & set(operands)


def _passed(call: Call, operands: Arrays) -> tuple[str, ...]:
    return ("dresidual", "dx") if is_identity(call.options, operands) else ("dresidual",)


def _keep(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    return keep(call.options, operands, varying)


def _declare(name: str) -> Operation:
    forward = Signature(name, "jaxnorm_dropout_forward_v1", ROLES, reference.forward, attributes)
    backward = Signature(
        f"{name}_backward",
        "jaxnorm_dropout_backward_v1",
        with_derivatives(ROLES),
        reference.backward,
        attributes,
    )
    return Operation(Kernel(forward), Backward(backward, "dtotal", _passed), _keep)


dropout = _declare("dropout")
dropout_add = _declare("dropout_add")
bias_act_dropout = _declare("bias_act_dropout")
