"""Layer norm and RMS norm."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ..reference import norm
from ..reference.activation import ACTIVATIONS
from ..reference.quantize import ROUNDINGS
from .call import Arrays, Call, ColumnTarget, Role, Signature, with_derivatives
from .differentiation import Operation
from .kernel import Kernel

ROLES = {
    **dict.fromkeys(("x", "y", "quantized"), Role.FULL),
    **dict.fromkeys(("scale", "bias", "given_scale"), Role.PARAM),
    **dict.fromkeys(("mean", "correction", "rstd", "var", "row_scale"), Role.ROW),
}


def attributes(options: norm.NormOptions) -> dict[str, Any]:
    usual = {
        "epsilon": np.float64(options.epsilon),
        "scale_offset": np.float64(options.scale_offset),
        "activation": np.int64([*ACTIVATIONS].index(options.activation)),
    }
    if not (quantize := options.quantize):
        return usual
    return usual | {
        "rounding": np.int64([*ROUNDINGS].index(quantize.rounding)),
        "lowest": np.float64(quantize.lowest),
        "highest": np.float64(quantize.highest),
    }


def kept_besides_input(options: norm.NormOptions, operands: Collection[str]) -> list[str]:
    statistics = ("mean", "correction", "rstd") if options.centered else ("rstd",)
    parameters = ("scale", "bias") if options.activation else ("scale",)
    return [*statistics, *(name for name in parameters if name in operands)]


def _keep(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    return ["x", *kept_besides_input(call.options, operands)]


def _declare(name: str) -> Operation:
    def signature(label: str, direction: str, roles: dict[str, Role], definition: Any) -> Signature:
        inner = ColumnTarget(
            f"jaxnorm_inner_{name}_{direction}_v1", True, lambda call: not call.options.quantize
        )
        return Signature(
            label, f"jaxnorm_{name}_{direction}_v1", roles, definition, attributes, inner
        )

    forward = signature(name, "forward", ROLES, norm.forward)
    backward = signature(f"{name}_backward", "backward", with_derivatives(ROLES), norm.backward)
    return Operation(Kernel(forward), Kernel(backward), _keep)


layer_norm = _declare("layer_norm")
rms_norm = _declare("rms_norm")
