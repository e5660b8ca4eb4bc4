"""The kernels of the fused residual norms."""

from collections.abc import Collection, Mapping
from typing import Any

from jax.export import is_symbolic_dim

from ...primitives.autodiff import Operation
from ...primitives.call import Arrays, Call, Signature
from ...primitives.kernel import Kernel
from ...primitives.mapping import mapped_in_front
from ..dropout import kernels as dropout
from ..norm import kernels as norm
from . import reference
from .reference import AddNormOptions

_ROLES = dropout.ROLES | norm.ROLES
_SHORT_SPLIT_ROW = 512  # On each device.


def _attributes(options: AddNormOptions) -> dict[str, Any]:
    return dropout.attributes(options.dropout) | norm.attributes(options.norm)


def _residuals(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    return [
        "total",
        *norm.residuals_besides_input(call.options.norm, operands),
        *dropout.residuals(call.options.dropout, operands, varying),
    ]


class _Forward(Kernel):
    def __call__(self, call: Call, operands: Arrays) -> Arrays:
        """Without x, the total is the residual itself, and the plain norm's kernel reads that."""
        if "x" in operands:
            return super().__call__(call, operands)
        options, given = call.options.norm, {**operands, "x": operands["residual"]}
        total = mapped_in_front(given.pop("residual"), *operands.values())  # As its tangent is.
        slots = tuple(slot for slot in call.results if slot.name != "total")
        kernel = (norm.layer_norm if options.centered else norm.rms_norm).forward
        return kernel(call.replace(options=options, results=slots), given) | {"total": total}


class _Backward(Kernel):
    def __call__(self, call: Call, operands: Arrays) -> Arrays:
        return dropout.with_rate_gradient(self._sharing, call, operands)

    def _sharing(self, call: Call, operands: Arrays) -> Arrays:
        """Where x and the residual have the same gradient, it is written once."""
        slots = {slot.name: slot for slot in call.results}
        alike = "dx" in slots and slots["dx"].dtype == operands["total"].dtype
        if not (alike and dropout.is_identity(call.options.dropout, operands)):
            return super().__call__(call, operands)
        slots["dresidual"] = slots.pop("dx")._replace(name="dresidual")
        gradients = super().__call__(call.replace(results=tuple(slots.values())), operands)
        return gradients | {"dx": gradients["dresidual"]}


def _why_xla_wins(call: Call, types: Mapping[str, Any]) -> str:
    """benchmarks/split_rows.py measures the split rows."""
    first = types[call.operands[0]]
    options, width = call.options.norm, first.shape[-1]
    is_short = not is_symbolic_dim(width) and width <= _SHORT_SPLIT_ROW
    if call.across and norm.is_plain_rms(options) and is_short and "key" not in call.operands:
        return f"XLA is as fast on split rows of up to {_SHORT_SPLIT_ROW} values"
    return norm.why_xla_wins(options, call, first)


def _resume(call: Call, operands: Arrays, written: Arrays) -> Any:
    complete = {name: array for name, array in written.items() if name == "total"}
    return norm.resume_from_total(call.options.norm, call, operands, complete)


def _declare(name: str) -> Operation:
    forward = Signature(
        name=name,
        target=f"jaxnorm_{name}_forward",
        roles=_ROLES,
        definition=reference.forward,
        attributes=_attributes,
        why_xla_wins=_why_xla_wins,
        merges=lambda call: norm.merges(call.options.norm, call),
        resume=_resume,
    )
    backward = forward.backward(
        reference.backward,
        merges=lambda call: norm.backward_merges(call.options.norm, call),
        unsummarized=("dtotal",),
    )
    return Operation(_Forward(forward), _Backward(backward), _residuals)


add_layer_norm = _declare("add_layer_norm")
add_rms_norm = _declare("add_rms_norm")
