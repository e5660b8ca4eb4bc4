"""Cross-entropy over classes that are split among devices."""

import jax.numpy as jnp
from jax import Array

from ...primitives.axes import Rows, widen
from ...primitives.call import Arrays, Call, Launch, Summary
from .. import summaries
from ..softmax.reference import capped
from .reference import log_of_sum

_UNKNOWN, _IGNORED = -1, -2


def with_own_labels(launch: Launch, rows: Rows, call: Call, operands: Arrays) -> Arrays:
    """Counts labels from this device's first class. One past its last stands for the others'."""
    labels, width = operands["labels"], operands["logits"].shape[-1]
    own = labels - jnp.asarray(rows.start(-1), labels.dtype)
    own = jnp.where((own >= 0) & (own < width), own, width)
    own = jnp.where((labels >= 0) & (labels < rows.width()), own, _UNKNOWN)
    if call.options.ignore_index is not None:
        own = jnp.where(labels == call.options.ignore_index, _IGNORED, own)
        call = call.replace(options=call.options._replace(ignore_index=_IGNORED))
    return launch(call, operands | {"labels": own})


def merge_with_label(rows: Rows, own: Summary, call: Call, operands: Arrays) -> Summary:
    """`ClassSums`, and then half the gap of the label's logit."""
    labels, logits = operands["labels"], operands["logits"]
    column = jnp.clip(labels, 0, logits.shape[-1] - 1)
    logit = widen(jnp.take_along_axis(logits, column, -1, mode="promise_in_bounds"))
    if "bias" in operands:
        logit += widen(operands["bias"].ravel()[column])
    logit = capped(logit, call.options.soft_cap)[0]
    maximum, total, _, mean = summaries.rebased(rows, own)
    terms = [total, jnp.where(column == labels, maximum / 2 - logit / 2, 0), mean]
    total, gap, *mean_gap = rows.sum_over_shards(
        jnp.stack(terms[: 2 + bool(call.options.smoothing)])
    )
    return [maximum, total, jnp.ones_like(total), *(mean_gap or [jnp.zeros_like(total)]), gap]


def _statistics(summary: Summary) -> Arrays:
    maximum, total = summary[:2]
    log_sum = log_of_sum(total)
    return {"maximum": maximum, "log_sum": log_sum, "logsumexp": maximum + log_sum}


def finish_soft(rows: Rows, summary: Summary, call: Call, operands: Arrays) -> Arrays:
    found, (mass, half_gap) = _statistics(summary), summary[2:4]
    return found | {"loss": mass * found["log_sum"] + 2 * half_gap, "mass": mass}


def finish_one_hot(rows: Rows, summary: Summary, call: Call, operands: Arrays) -> Arrays:
    """A label out of range stands for zeros."""
    found, smoothing, (mean, own) = _statistics(summary), call.options.smoothing, summary[3:5]
    mass = jnp.where(operands["labels"] >= 0, jnp.ones_like(own), smoothing)
    half_gap: Array = (1 - smoothing) * own + smoothing * mean if smoothing else own
    return found | {"loss": mass * found["log_sum"] + 2 * half_gap}


def finish(rows: Rows, summary: Summary, call: Call, operands: Arrays) -> Arrays:
    found, labels = finish_one_hot(rows, summary, call, operands), operands["labels"]
    loss = jnp.where(labels == _UNKNOWN, jnp.nan, found["loss"])
    return found | {"loss": jnp.where(labels == _IGNORED, 0, loss)}
