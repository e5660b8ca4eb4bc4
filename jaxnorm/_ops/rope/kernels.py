"""The kernels of RMS norm with a rotation."""

from typing import Any

import numpy as np

from ...primitives.autodiff import Operation
from ...primitives.call import Arrays, Call, Role, Signature
from ...primitives.kernel import Kernel
from ..norm import kernels as norm
from . import reference

WIDEST_ROW = 512  # As in common/rms_fusions.h.


def _attributes(options: reference.RopeOptions) -> dict[str, Any]:
    pairs, interleaved = options.pairing
    return norm.rms_attributes(options.norm) | {
        "pairs": np.int64(pairs),
        "interleaved": interleaved,
    }


class _Backward(Kernel):
    """The tables are seldom learned, so their gradients come from the definition."""

    def __call__(self, call: Call, operands: Arrays) -> Arrays:
        tables = tuple(slot for slot in call.results if slot.name in ("dcos", "dsin"))
        others = tuple(slot for slot in call.results if slot not in tables)
        gradients: Arrays = {}
        for part in (
            call.replace(results=tables, implementation="xla"),
            call.replace(results=others),
        ):
            gradients |= super().__call__(part, operands) if part.results else {}
        return gradients


_forward = Signature(
    name="rms_norm_rope",
    target="jaxnorm_rms_norm_rope_forward",
    roles=norm.ROLES | dict.fromkeys(("cos", "sin"), Role.PARAM),
    definition=reference.forward,
    attributes=_attributes,
    whole_axes=(-1,),
)
rms_norm_rope = Operation(
    Kernel(_forward),
    _Backward(_forward.backward(reference.backward)),
    residuals=lambda call, operands, varying: [*operands, "rstd"],
)
