"""Softmax, log-softmax and cross-entropy."""

import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from ..reference import softmax as reference
from .call import Arrays, Call, ColumnTarget, Role, Signature, with_derivatives
from .differentiation import Operation
from .kernel import Kernel

_SAVED = dict.fromkeys(("maximum", "log_sum"), Role.ROW)
_ROLES = {
    **dict.fromkeys(("x", "y"), Role.FULL),
    **dict.fromkeys(("scale", "bias", "where", "last_key"), Role.PARAM),
    **_SAVED,
}
_LOSS_ROLES = {
    "logits": Role.FULL,
    **dict.fromkeys(("labels", "loss", "logsumexp"), Role.ROW),
    **_SAVED,
}
_NO_LABEL = 2**32


def _attributes(options: reference.SoftmaxOptions) -> dict[str, Any]:
    return {
        "fixed_scale": np.float64(options.fixed_scale),
        "soft_cap": np.float64(options.soft_cap or 0),
    }


def _may_underflow(call: Call, operands: Arrays) -> bool:
    """Whether all of a row's probabilities may be subnormal, and so too coarse for a gradient."""
    (y,), sizes = call.results, [operands["x"].shape[axis] for axis in call.axes]
    return y.dtype.name == "float16" and (
        any(map(jax.export.is_symbolic_dim, sizes)) or math.prod(sizes) > 2**14
    )


def _keep(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    """The result where it is enough, since attention keeps that anyway."""
    options = call.options
    if options.log or options.soft_cap or "scale" in varying or _may_underflow(call, operands):
        return [*operands, *_SAVED]
    return ["y", *(name for name in ("scale", "last_key") if name in operands)]


def _is_bare(call: Call) -> bool:
    """The kernels for an inner axis take a fixed scale, and nothing else."""
    names = (*call.operands, *(slot.name.removeprefix("d") for slot in call.results))
    return not call.options.soft_cap and all(_ROLES.get(name) is not Role.PARAM for name in names)


def _declare(name: str) -> Operation:
    def signature(label: str, direction: str, roles: dict[str, Role], definition: Any) -> Signature:
        inner = ColumnTarget(f"jaxnorm_inner_{name}_{direction}_v1", True, _is_bare)
        return Signature(
            label, f"jaxnorm_{name}_{direction}_v1", roles, definition, _attributes, inner
        )

    forward = signature(name, "forward", _ROLES, reference.forward)
    backward = signature(
        f"{name}_backward", "backward", with_derivatives(_ROLES), reference.backward
    )
    return Operation(Kernel(forward), Kernel(backward), _keep)


softmax = _declare("softmax")
log_softmax = _declare("log_softmax")


def _loss_attributes(options: reference.LossOptions) -> dict[str, Any]:
    return {
        "smoothing": np.float64(options.smoothing),
        "ignore_index": np.int64(
            _NO_LABEL if options.ignore_index is None else options.ignore_index
        ),
        "soft_cap": np.float64(options.soft_cap or 0),
    }


cross_entropy = Operation(
    Kernel(
        Signature(
            "cross_entropy",
            "jaxnorm_cross_entropy_forward_v1",
            _LOSS_ROLES,
            reference.loss_forward,
            _loss_attributes,
        )
    ),
    Kernel(
        Signature(
            "cross_entropy_backward",
            "jaxnorm_cross_entropy_backward_v1",
            with_derivatives(_LOSS_ROLES),
            reference.loss_backward,
            _loss_attributes,
            overwrites="dlogits",
        )
    ),
    lambda call, operands, varying: [*operands, *_SAVED],
)
