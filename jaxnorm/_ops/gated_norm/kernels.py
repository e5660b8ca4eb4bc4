"""The kernels of the gated RMS norm."""

from typing import Any

import numpy as np

from ...primitives.autodiff import Operation
from ...primitives.call import Role, Signature
from ...primitives.kernel import Kernel
from .. import summaries
from ..activation import ACTIVATION_NUMBERS
from ..norm import kernels as norm
from . import reference


def _attributes(options: reference.GatedNormOptions) -> dict[str, Any]:
    return norm.rms_attributes(options.norm) | {
        "activation": np.int64(ACTIVATION_NUMBERS[options.gate_activation]),
        "gate_first": options.gate_first,
    }


_forward = Signature(
    name="gated_rms_norm",
    target="jaxnorm_gated_rms_norm_forward",
    roles=norm.ROLES | {"gate": Role.FULL},
    definition=reference.forward,
    attributes=_attributes,
    merges=lambda call: [summaries.mean_square],
)
gated_rms_norm = Operation(
    Kernel(_forward),
    Kernel(_forward.backward(reference.backward, merges=lambda call: [summaries.square_sums])),
    residuals=lambda call, operands, varying: [*operands, "rstd"],
)
