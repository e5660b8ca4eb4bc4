"""Layer norm and RMS norm."""

import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from ..reference import norm
from ..reference.activation import ACTIVATIONS
from ..reference.quantize import ROUNDINGS
from .call import Arrays, Call, ColumnTarget, Role, Signature, with_derivatives
from .differentiation import Operation
from .kernel import Kernel

_DECODE_ROWS, _DECODE_WIDTHS = 64, range(1024, 8193)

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


def why_xla_wins(options: norm.NormOptions, call: Call, x: Any) -> str:
    """A CUDA graph takes a microsecond longer over a custom call than over a kernel of XLA's own.

    That matters in calls of a few microseconds. benchmarks/steps.py measures it.
    """
    plain = not (options.centered or options.activation or options.quantize)
    inference = {slot.name for slot in call.results} <= {"y", "total"}
    if not (plain and inference and call.axes == (-1,) and "key" not in call.operands):
        return ""
    *leading, width = x.shape
    if any(map(jax.export.is_symbolic_dim, x.shape)) or x.dtype != jax.dtypes.bfloat16:
        return ""
    decodes = 0 < math.prod(leading) <= _DECODE_ROWS and width in _DECODE_WIDTHS
    return f"XLA is faster on up to {_DECODE_ROWS} rows" if decodes else ""


def _keep(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    return ["x", *kept_besides_input(call.options, operands)]


def _declare(name: str) -> Operation:
    def signature(label: str, direction: str, roles: dict[str, Role], definition: Any) -> Signature:
        inner = ColumnTarget(
            f"jaxnorm_inner_{name}_{direction}_v1", True, lambda call: not call.options.quantize
        )
        return Signature(
            label,
            f"jaxnorm_{name}_{direction}_v1",
            roles,
            definition,
            attributes,
            inner,
            why_xla_wins=lambda call, x: why_xla_wins(call.options, call, x),
        )

    forward = signature(name, "forward", ROLES, norm.forward)
    backward = signature(f"{name}_backward", "backward", with_derivatives(ROLES), norm.backward)
    return Operation(Kernel(forward), Kernel(backward), _keep)


layer_norm = _declare("layer_norm")
rms_norm = _declare("rms_norm")
