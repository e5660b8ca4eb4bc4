"""The kernels of cross-entropy."""

from typing import Any

import numpy as np

from ...primitives.autodiff import Operation
from ...primitives.call import Role, Signature
from ...primitives.kernel import Kernel
from .. import summaries
from ..softmax.kernels import SAVED
from . import reference, soft_reference, split

_ROLES = {
    "logits": Role.FULL,
    **dict.fromkeys(("labels", "loss", "logsumexp"), Role.ROW),
    **SAVED,
}
_NO_LABEL = 2**32  # No int32 label equals it.


def attributes(options: reference.LossOptions) -> dict[str, Any]:
    return {
        "smoothing": np.float64(options.smoothing),
        "soft_cap": np.float64(options.soft_cap or 0),
    }


def _with_ignore_index(options: reference.LossOptions) -> dict[str, Any]:
    ignored = _NO_LABEL if options.ignore_index is None else options.ignore_index
    return attributes(options) | {"ignore_index": np.int64(ignored)}


_forward = Signature(
    name="cross_entropy",
    target="jaxnorm_cross_entropy_forward",
    roles=_ROLES,
    definition=reference.forward,
    attributes=_with_ignore_index,
    merges=lambda call: [split.merge_with_label],
    finish=split.finish,
    across_shards=split.with_own_labels,
)
cross_entropy = Operation(
    Kernel(_forward),
    Kernel(_forward.backward(reference.backward, overwrites="dlogits")),
    residuals=lambda call, operands, varying: [*operands, *SAVED],
    differentiated=lambda call, _: call.replace(
        results=tuple(slot for slot in call.results if slot.name not in SAVED)
    ),
)

_soft_forward = Signature(
    name="cross_entropy",
    target="jaxnorm_soft_cross_entropy_forward",
    roles=_ROLES | {"labels": Role.FULL, "mass": Role.ROW},
    definition=soft_reference.forward,
    attributes=attributes,
    merges=lambda call: [summaries.class_sums],
    finish=split.finish_soft,
)
soft_cross_entropy = Operation(
    Kernel(_soft_forward),
    Kernel(_soft_forward.backward(soft_reference.backward, overwrites="dlogits")),
    residuals=lambda call, operands, varying: [*operands, *SAVED, "mass"],
)
