"""Cross-entropy with integer labels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import _arguments as check
from ._arguments import Implementation
from .primitives import softmax as primitives
from .primitives.call import Call, Slot
from .reference.rows import arithmetic_type
from .reference.softmax import LossOptions

_INT32 = np.iinfo(np.int32)


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    soft_cap: float | None = None,
    return_logsumexp: bool = False,
    implementation: Implementation = None,
) -> Any:
    """One loss for each row of `logits`, in float32 (float64 for float64).

    The logits are read once, and no probabilities are formed. Their gradient takes their buffer, so
    XLA copies logits that something else still needs by then.

    Args:
        logits: With the classes on the last axis.
        labels: Integers, in the shape of the other axes. One that is out of range gives NaN.
        label_smoothing: The weight of the uniform distribution over all classes, as in Optax.
        ignore_index: A label whose rows have the loss 0 and the gradient 0.
        soft_cap: As in `softmax`.
        return_logsumexp: Whether to return `(loss, logsumexp)`. Both are differentiable.
        implementation: As in `layer_norm`.

    Examples:
        >>> losses = jaxnorm.cross_entropy(jnp.zeros((2, 2)), jnp.array([0, -1]), ignore_index=-1)
        >>> [round(loss, 3) for loss in losses.tolist()]
        [0.693, 0.0]
    """
    ignored = None if ignore_index is None else check.integer("ignore_index", ignore_index)
    options = LossOptions(
        check.number("label_smoothing", label_smoothing, 0, 1), ignored, check.soft_cap(soft_cap)
    )
    # Inside a function of its own, the lowering could not see whose buffer the logits are.
    bind = _bind if isinstance(logits, jax.core.Tracer) else _jitted_bind
    loss, logsumexp = bind(
        logits,
        labels,
        options,
        check.flag("return_logsumexp", return_logsumexp),
        check.chosen_implementation(implementation),
    )
    return (loss, logsumexp) if return_logsumexp else loss


def _int32_labels(labels: Array, ignored: int | None) -> tuple[Array, int | None]:
    """Labels that int32 cannot hold stay ignored, or out of range."""
    kind = jnp.iinfo(labels.dtype)
    if ignored is not None and not kind.min <= ignored <= kind.max:
        ignored = None
    if kind.max <= _INT32.max:
        return labels.astype(jnp.int32), ignored
    narrow = jnp.where((labels >= 0) & (labels <= _INT32.max), labels.astype(jnp.int32), -2)
    if ignored is None:
        return narrow, None
    return jnp.where(labels == labels.dtype.type(ignored), -1, narrow), -1


def _bind(
    logits: Any,
    labels: Any,
    options: LossOptions,
    return_logsumexp: bool,
    implementation: Implementation,
) -> tuple[Array, Array | None]:
    logits, labels = check.floats("logits", logits), check.real_array("labels", labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must hold integers, not {labels.dtype}")
    if not logits.ndim or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"labels has the shape {labels.shape}, but must have that of the logits, "
            f"{logits.shape}, without its last axis"
        )
    labels, ignored = _int32_labels(labels, options.ignore_index)
    names = ("loss", "logsumexp")[: 1 + return_logsumexp]
    call = Call(
        results=tuple(Slot(name, arithmetic_type(logits.dtype), (-1,)) for name in names),
        axes=(-1,),
        options=options._replace(ignore_index=ignored),
        implementation=implementation,
    )
    results = primitives.cross_entropy(call, logits=logits, labels=labels[..., None])
    rows = {name: result.squeeze(-1) for name, result in results.items()}
    return rows["loss"], rows.get("logsumexp")


_jitted_bind = jax.jit(_bind, static_argnums=(2, 3, 4))
