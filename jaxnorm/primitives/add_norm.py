"""The fused residual norms."""

from collections.abc import Collection
from typing import Any

from ..reference.dropout import AddNormOptions, add_norm_backward, add_norm_forward
from . import dropout, norm
from .call import Arrays, Call, Signature, with_derivatives
from .differentiation import Operation
from .kernel import Kernel

_ROLES = dropout.ROLES | norm.ROLES


def _attributes(options: AddNormOptions) -> dict[str, Any]:
    return dropout.attributes(options.dropout) | norm.attributes(options.norm)


def _keep(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    return [
        "total",
        *norm.kept_besides_input(call.options.norm, operands),
        *dropout.keep(call.options.dropout, operands, varying),
    ]


class _Backward(Kernel):
    """Where x and the residual have the same gradient, it is written once."""

    def __call__(self, call: Call, operands: Arrays) -> Arrays:
        slots = {slot.name: slot for slot in call.results}
        alike = "dx" in slots and slots["dx"].dtype == operands["total"].dtype
        if not (alike and dropout.is_identity(call.options.dropout, operands)):
            return super().__call__(call, operands)
        slots["dresidual"] = slots.pop("dx")._replace(name="dresidual")
        gradients = super().__call__(call.replace(results=tuple(slots.values())), operands)
        return gradients | {"dx": gradients["dresidual"]}


def _declare(name: str) -> Operation:
    forward = Signature(
        name,
        f"jaxnorm_{name}_forward_v1",
        _ROLES,
        add_norm_forward,
        _attributes,
        why_xla_wins=lambda call, x: norm.why_xla_wins(call.options.norm, call, x),
    )
    backward = Signature(
        f"{name}_backward",
        f"jaxnorm_{name}_backward_v1",
        with_derivatives(_ROLES),
        add_norm_backward,
        _attributes,
    )
    return Operation(Kernel(forward), _Backward(backward), _keep)


add_layer_norm = _declare("add_layer_norm")
add_rms_norm = _declare("add_rms_norm")
