"""`-log_softmax(x)[label]` and `logsumexp(x) - x[label]`, with smoothing, a cap and a z-loss.

A label out of range, as padding is, keeps the value and the derivative that the program gave it.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

import jaxnorm

from ..algebra import difference
from ..matching import attempt, need
from ..node import Node, encloses, interior
from ..site import Reader, Search, Site, nodes_of
from ..spans import span_of
from ..views import View, same, view
from .exponentials import log_probabilities, log_sum_exp, uncapped, unshifted
from .labels import Pick, pick_at


class _Loss(NamedTuple):
    """factor * cross_entropy(logits, labels, smoothing)."""

    logits: View
    pick: Pick
    factor: float
    smoothing: float = 0.0
    picks_logits: bool = False  # Otherwise it picks log-probabilities.


def cross_entropy(search: Search, node: Node) -> Site:
    loss = (_of_logits if node.op in ("sub", "add") else _of_log_probabilities)(search, node)
    pick, like = loss.pick, loss.pick.like
    need(loss.logits.is_full)
    logits, scale, cap = uncapped(search, loss.logits, node)
    if scale != 1 or not logits.is_full:
        logits, cap = loss.logits, None

    def build(read: Reader) -> dict[Node, Array]:
        x, given = read(logits, like), read.values[pick.labels.held].reshape(like.aval.shape[:-1])
        labels = jnp.clip(given, 0, min(like.shape[-1] - 1, jnp.iinfo(given.dtype).max))
        losses, total = jaxnorm.cross_entropy(
            x,
            labels,
            label_smoothing=loss.smoothing,
            soft_cap=cap,
            return_logsumexp=True,
            implementation=read.implementation,
        )
        value, is_valid = loss.factor * losses, given == labels
        if pick.spread:  # Without its one, a row of smoothed labels still has the rest.
            picked = jnp.take_along_axis(x, labels[..., None], -1)[..., 0].astype(total.dtype)
            picked = cap * jnp.tanh(picked / cap) if cap else picked
            value = jnp.where(is_valid, value, value - pick.weight * (picked - total))
        elif pick.outside != "nearest":
            value = jnp.where(is_valid, value, _outside(loss, is_valid, losses, total))
        if pick.row_weights:
            value *= read(pick.row_weights, like)[..., 0]
        return {node: value.sum(pick.others)} | dict.fromkeys(site.extras, total)

    site = Site(
        op="cross_entropy",
        anchor=node,
        x=logits,
        width=like.shape[-1],
        operands=[logits.held, pick.labels.held, *nodes_of(pick.row_weights)],
        results=[node],
        build=build,
    )
    search.losses[loss.logits.node] = site
    return site


def _outside(loss: _Loss, is_valid: Array, losses: Array, total: Array) -> Array | float:
    """The value for a label out of range."""
    filler = loss.pick.outside
    if not loss.picks_logits:
        return lax.stop_gradient(loss.factor * losses) if isinstance(filler, str) else filler
    picked = lax.stop_gradient(total - losses) if isinstance(filler, str) else filler
    # Arithmetic on a filler of NaN would alarm `checkify` and `jax_debug_nans` for every label.
    return loss.factor * (total - jnp.where(is_valid, 0, picked))


def _of_log_probabilities(search: Search, node: Node) -> _Loss:
    pick = pick_at(search, node)
    sign, values = (-1, pick.values.args()[0]) if pick.values.op == "neg" else (1, pick.values)
    pick = pick._replace(weight=sign * pick.weight, spread=sign * pick.spread)
    logits, rows = log_probabilities(values)
    # If anything else needs the log-probabilities, picking from them costs nothing.
    need(rows == pick.rows and encloses(node, values.node))
    spread = pick.spread * pick.like.shape[-1]
    total = need(pick.weight + spread)
    need(0 <= spread / total <= 1)
    return _Loss(logits, pick, -total, spread / total)


def _of_logits(search: Search, node: Node) -> _Loss:
    a, b = difference(view(node))
    is_reversed = a.op in ("gather", "reduce_sum")
    picked, normalizer = (a, b) if is_reversed else (b, a)
    pick = pick_at(search, picked.node)
    need((pick.weight, pick.spread, pick.others, pick.row_weights) == (1, 0, (), None))
    need(picked.is_full and normalizer.is_full)
    x, rows = log_sum_exp(view(normalizer.node, pick.rows, pick.values.size))
    need(rows == pick.rows and same(pick.values, x))
    # A shift cancels, unless a label out of range picks something that does not move with it.
    logits, shift = unshifted(pick.values, rows)
    moves = isinstance(pick.outside, str) or math.isnan(pick.outside)
    if not (shift and shift.op == "stop_gradient" and moves):
        logits = pick.values
    return _Loss(logits, pick, -1.0 if is_reversed else 1.0, picks_logits=True)


def z_loss(search: Search, node: Node) -> None:
    """Any logsumexp of a loss's logits comes from the loss's kernel."""
    for logits, site in search.losses.items():
        if node.size * site.width != site.x.size or node in site.operands:
            continue
        rows = span_of((node.size, site.width), [0])
        found = attempt(log_sum_exp, view(node, rows, site.x.size))
        is_same = found and found[0].node is logits and found[0].is_full and found[1] == rows
        if is_same and node not in interior(site.results, site.operands):
            site.extras.append(node)
            search.add(site)
            return
