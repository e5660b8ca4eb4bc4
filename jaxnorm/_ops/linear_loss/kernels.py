"""The kernel that gives a chunk's losses, and overwrites its logits with their gradient."""

import jax.numpy as jnp
from jax import Array

from ...primitives.axes import Rows, widen
from ...primitives.call import Arrays, Role, Signature
from ..cross_entropy import soft_reference, split
from ..cross_entropy.kernels import attributes
from ..cross_entropy.reference import LossOptions

LOSSES = ("loss", "logsumexp")
# The weights of a token's loss, logsumexp and logsumexp² in a sum, which are their cotangents.
WEIGHTS = ("dloss", "dlogsumexp", "dsquare")


def definition(
    rows: Rows,
    options: LossOptions,
    logits: Array,
    labels: Array,
    bias: Array | None = None,
    dloss: Array | None = None,
    dlogsumexp: Array | None = None,
    dsquare: Array | None = None,
) -> Arrays:
    """A label that is out of range stands for zeros."""
    logits = widen(logits) if bias is None else widen(logits) + widen(bias)
    hot = (rows.positions(logits, -1).astype(jnp.int32) == labels).astype(logits.dtype)
    found = soft_reference.forward(rows, options, logits, hot)
    if dsquare is not None:
        total = found["logsumexp"]
        slope = 2 * dsquare * jnp.where((dsquare == 0) & jnp.isnan(total), 0, total)
        dlogsumexp = slope if dlogsumexp is None else dlogsumexp + slope
    saved = found["maximum"], found["log_sum"], found["mass"]
    return found | soft_reference.backward(rows, options, logits, hot, *saved, dloss, dlogsumexp)


with_gradient = Signature(
    name="linear_cross_entropy",
    target="jaxnorm_cross_entropy_with_gradient",
    roles=dict.fromkeys(("logits", "dlogits"), Role.FULL)
    | dict.fromkeys(("labels", *LOSSES, *WEIGHTS), Role.ROW)
    | {"bias": Role.PARAM},
    definition=definition,
    attributes=attributes,
    merges=lambda call: [split.merge_with_label],
    finish=split.finish_one_hot,
    across_shards=split.with_own_labels,
    overwrites="dlogits",
)
