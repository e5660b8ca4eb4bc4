"""Layer norm and RMS norm."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ..reference import norm
from ..reference.activation import ACTIVATIONS
from .call import Call, Role, Signature
from .differentiation import Operation
from .kernel import Kernel

_ROLES = {
    **dict.fromkeys(("x", "y"), Role.FULL),
    **dict.fromkeys(("scale", "bias"), Role.PARAM),
    **dict.fromkeys(("mean", "correction", "rstd", "var"), Role.ROW),
}


def _attributes(options: norm.NormOptions) -> dict[str, Any]:
    return {
        "epsilon": np.float64(options.epsilon),
        "scale_offset": np.float64(options.scale_offset),
        "activation": np.int64([*ACTIVATIONS].index(options.activation)),
    }


def _keep(call: Call, varying: Collection[str]) -> list[str]:
    statistics = ("mean", "correction", "rstd") if call.options.centered else ("rstd",)
    parameters = ("scale", "bias") if call.options.activation else ("scale",)
    return ["x", *statistics, *(name for name in parameters if name in call.operands)]


def _declare(name: str) -> Operation:
    forward = Signature(name, f"jaxnorm_{name}_forward_v1", _ROLES, norm.forward, _attributes)
    backward = Signature(
        f"{name}_backward",
        f"jaxnorm_{name}_backward_v1",
        _ROLES | {f"d{array}": role for array, role in _ROLES.items()},
        norm.backward,
        _attributes,
    )
    return Operation(Kernel(forward), Kernel(backward), _keep)


layer_norm = _declare("layer_norm")
rms_norm = _declare("rms_norm")
