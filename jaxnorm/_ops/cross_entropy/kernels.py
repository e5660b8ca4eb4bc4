"""The kernels of cross-entropy."""

from typing import Any

import numpy as np

from ...primitives.autodiff import Operation
from ...primitives.call import Role, Signature
from ...primitives.kernel import Kernel
from ..softmax.kernels import SAVED
from . import reference

_ROLES = {
    "logits": Role.FULL,
    **dict.fromkeys(("labels", "loss", "logsumexp"), Role.ROW),
    **SAVED,
}
_NO_LABEL = 2**32  # No int32 label equals it.


def _attributes(options: reference.LossOptions) -> dict[str, Any]:
    return {
        "smoothing": np.float64(options.smoothing),
        "ignore_index": np.int64(
            _NO_LABEL if options.ignore_index is None else options.ignore_index
        ),
        "soft_cap": np.float64(options.soft_cap or 0),
    }


_forward = Signature(
    name="cross_entropy",
    target="jaxnorm_cross_entropy_forward",
    roles=_ROLES,
    definition=reference.forward,
    attributes=_attributes,
)
cross_entropy = Operation(
    Kernel(_forward),
    Kernel(_forward.backward(reference.backward, overwrites="dlogits")),
    residuals=lambda call, operands, varying: [*operands, *SAVED],
)
