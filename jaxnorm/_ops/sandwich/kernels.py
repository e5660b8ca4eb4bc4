"""The kernels of RMS norm, residual and RMS norm."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from ...primitives.autodiff import Operation
from ...primitives.call import Arrays, Call, Role, Signature
from ...primitives.kernel import Kernel
from .. import summaries
from ..norm.kernels import resume_from_total, rms_attributes
from . import reference

_ROLES = {
    **dict.fromkeys(("x", "residual", "total", "y"), Role.FULL),
    **dict.fromkeys(("x_scale", "scale"), Role.PARAM),
    **dict.fromkeys(("x_rstd", "rstd"), Role.ROW),
}


def _attributes(options: reference.SandwichOptions) -> dict[str, Any]:
    return rms_attributes(options.inner, "x_") | rms_attributes(options.outer)


def _residuals(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    return ["total", "x_rstd", "rstd", *(name for name in operands if name != "residual")]


def _resume(call: Call, operands: Arrays, written: Arrays) -> Any:
    """The total needs the first norm's summary."""
    complete: Arrays = {name: written[name] for name in ("total", "x_rstd") if name in written}
    is_known = "merged0" in operands
    return resume_from_total(call.options.outer, call, operands, complete) if is_known else None


class _Backward(Kernel):
    def __call__(self, call: Call, operands: Arrays) -> Arrays:
        """A y without a cotangent is too rare for the kernel to test for."""
        zeros = {} if "dy" in operands else {"dy": jnp.zeros_like(operands["dtotal"])}
        return super().__call__(call, operands | zeros)


_forward = Signature(
    name="sandwich_rms_norm",
    target="jaxnorm_sandwich_rms_norm_forward",
    roles=_ROLES,
    definition=reference.forward,
    attributes=_attributes,
    merges=lambda call: [summaries.mean_square] * 2,
    resume=_resume,
)
_backward = _forward.backward(reference.backward, merges=lambda call: [summaries.square_sums] * 2)
sandwich = Operation(Kernel(_forward), _Backward(_backward), _residuals)
