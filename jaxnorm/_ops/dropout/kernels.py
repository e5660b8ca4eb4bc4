"""Dropout and its fusions: one pair of targets, under the name of each public function."""

from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...primitives.autodiff import Operation
from ...primitives.axes import widen
from ...primitives.call import Arrays, Call, Role, Signature, Slot, size_one_axes
from ...primitives.kernel import Backward, Kernel
from ..activation import ACTIVATION_NUMBERS
from . import reference
from .reference import DropoutOptions, upscaling

ROLES = {
    **dict.fromkeys(("total", "x", "residual"), Role.FULL),
    **dict.fromkeys(("x_bias", "gate", "key", "rate"), Role.PARAM),
}


def attributes(options: DropoutOptions) -> dict[str, Any]:
    return {
        "fixed_rate": np.float64(options.fixed_rate),
        "upscale": options.upscale,
        "x_activation": np.int64(ACTIVATION_NUMBERS[options.activation]),
    }


def residuals(
    options: DropoutOptions, operands: Collection[str], varying: Collection[str]
) -> list[str]:
    names = ["gate", "key", "rate"] if set(varying) & {"x", "x_bias", "gate", "rate"} else []
    if options.activation or "gate" in varying or "rate" in varying:
        names += ["x", "x_bias"]
    return [name for name in names if name in operands]


def is_identity(options: DropoutOptions, operands: Collection[str]) -> bool:
    """Whether x gets the total's gradient as it is."""
    return options.upscale and not options.activation and not {"gate", "key"} & set(operands)


def with_rate_gradient(
    backward: Callable[[Call, Arrays], Arrays], call: Call, operands: Arrays
) -> Arrays:
    """Adds `drate`, which no kernel computes.

    The rate and the gate are both factors of the same values, so it follows from `dgate`.
    """
    slots = {slot.name: slot for slot in call.results}
    if "drate" not in slots:
        return backward(call, operands)
    wanted = [slots.pop(name) for name in ("drate", "dgate") if name in slots]
    rate = operands["rate"]
    gate = widen(operands["gate"]) if "gate" in operands else jnp.ones_like(rate)
    if "key" in operands:
        factors = {"drate": gate * upscaling(rate), "dgate": jnp.ones_like(rate)}
    else:  # The factor 1 - rate may be 0, so it moves into the gate instead of being divided out.
        factors = {"drate": -gate, "dgate": 1 - rate}
        operands = operands | {"rate": jnp.zeros_like(rate), "gate": gate * (1 - rate)}
    reduced_axes = set(size_one_axes(gate.shape)).intersection(
        size_one_axes(rate.shape), *(s.reduced_axes for s in wanted)
    )
    slots["dgate"] = Slot("dgate", rate.dtype, tuple(sorted(reduced_axes)))
    gradients = backward(call.replace(results=tuple(slots.values())), operands)
    return gradients | {
        s.name: (gradients["dgate"] * factors[s.name])
        .sum(s.reduced_axes, keepdims=True)
        .astype(s.dtype)
        for s in wanted
    }


class _Backward(Backward):
    def __call__(self, call: Call, operands: Arrays) -> Arrays:
        return with_rate_gradient(super().__call__, call, operands)


def _passed(call: Call, operands: Arrays) -> tuple[str, ...]:
    return ("dresidual", "dx") if is_identity(call.options, operands) else ("dresidual",)


def _residuals(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    return residuals(call.options, operands, varying)


def _declare(name: str) -> Operation:
    forward = Signature(
        name=name,
        target="jaxnorm_dropout_forward",
        roles=ROLES,
        definition=reference.forward,
        attributes=attributes,
    )
    backward = _Backward(forward.backward(reference.backward), cotangent="dtotal", passed=_passed)
    return Operation(Kernel(forward), backward, _residuals)


dropout = _declare("dropout")
dropout_add = _declare("dropout_add")
bias_act_dropout = _declare("bias_act_dropout")
