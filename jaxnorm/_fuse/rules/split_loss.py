"""A cross-entropy whose classes lie on several devices, as written inside `shard_map`.

One kernel gives what the program computes on its own classes: their maximum, their sum of
exponentials and the label's logit. The collectives, and all around them, stay the program's.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._ops.cross_entropy import kernels
from ..._ops.cross_entropy.reference import LossOptions
from ...primitives.axes import arithmetic_type
from ...primitives.call import Call, Slot
from ..algebra import difference
from ..matching import attempt, first, need
from ..node import Node, interior, reaches, uses_of
from ..site import Reader, Search, Site, conformed, nodes_of
from ..spans import Span
from ..views import View, same, view
from .cross_entropy import without_cap
from .labels import Pick, pick_at, rows_of

_RESULTS = ("loss", "logsumexp", "maximum", "log_sum")


class _Shifted(NamedTuple):
    """x - sum(shifts), where each shift is constant along a row."""

    x: View
    shifts: list[View]


def _shifted(v: View, rows: Span) -> _Shifted:
    shifts: list[View] = []
    while (pair := attempt(difference, v)) and pair[0].is_full and pair[1].span == rows:
        v, shifts = pair[0], [pair[1], *shifts]
    return _Shifted(v, shifts)


def _reductions(node: Node, depth: int = 5) -> Iterator[Node]:
    """The first operations after `node` that do not keep its size."""
    for use in uses_of(node):
        if use.size != node.size:
            yield use
        elif depth:
            yield from _reductions(use, depth - 1)


def _between(sources: list[Node], targets: list[Node]) -> list[Node]:
    """What leads from any source to any target, without the sources. In program order."""
    found, stack = set[Node](), [*targets]
    while stack:
        node = stack.pop()
        if node not in found and node not in sources and any(reaches(s, node) for s in sources):
            found.add(node)
            stack += node.inputs
    return sorted(found, key=lambda node: node.index)


def _picked(pick: Pick, logit: Array, is_valid: Array) -> Array:
    if pick.outside == "nearest":
        return logit
    return jnp.where(
        is_valid,
        logit,
        lax.stop_gradient(logit) if pick.outside == "stopped" else float(pick.outside),
    )


def split_cross_entropy(search: Search, total: Node) -> Site:
    """The anchor is this device's sum of exponentials."""
    like, exps = total.inputs[0], view(total.inputs[0])
    need(exps.op == "exp" and exps.is_full and any(use.op == "psum" for use in uses_of(total)))
    need([*total.params["axes"]] == [len(like.shape) - 1])
    rows = rows_of(like)
    summed = _shifted(exps.args()[0], rows)
    others = [n for n in dict.fromkeys(_reductions(summed.x.node)) if n is not total]

    def as_pick(node: Node) -> tuple[Node, Pick, _Shifted]:
        pick = pick_at(search, node)
        picked = _shifted(pick.values, rows)
        need(pick.rows == rows and same(picked.x, summed.x) and node not in search.taken)
        need(not (pick.spread or pick.others or pick.row_weights))
        return node, pick, picked

    node, pick, picked = first(attempt(as_pick, other) for other in others)
    shifts = nodes_of(*summed.shifts, *picked.shifts)
    # The maximum has no derivative if only a `pmax` leads on from it, since that has none.
    maxima = [n for n in others if _is_maximum(n, summed.x) and _ends_in_pmax(n)]
    steps = _between([*maxima, total], shifts)
    need(all(step.size <= total.size and step.eqn for step in steps))
    logits, cap = without_cap(search, summed.x, max(node, total, key=lambda n: n.index).users[0])
    read_besides = [n for step in steps for n in step.inputs] + shifts
    operands = [logits.held, pick.labels.held, *nodes_of(pick.start)]
    operands += [n for n in read_besides if n not in (*steps, *maxima, total)]
    results = [total, node, *maxima, *steps]
    need(summed.x.node in operands or summed.x.node in interior(results, operands))
    need(exps.node in interior(results, operands))

    def build(read: Reader) -> dict[Node, Array]:
        x, given = (
            read(logits, like),
            read.values[pick.labels.held].reshape(*like.aval.shape[:-1], 1),
        )
        given -= read(pick.start, like) if pick.start else 0
        labels = jnp.clip(given, 0, min(like.shape[-1] - 1, jnp.iinfo(given.dtype).max))
        real = arithmetic_type(x.dtype)
        call = Call(
            results=tuple(Slot(name, real, (-1,)) for name in _RESULTS),
            axes=(-1,),
            options=LossOptions(0.0, None, cap),
            implementation=read.implementation,
        )
        found = kernels.cross_entropy(call, logits=x, labels=labels.astype(jnp.int32))
        loss, logsumexp, maximum, log_sum = (found[name] for name in _RESULTS)
        is_masked = maximum == jnp.finfo(real).min  # All of this device's logits are -inf.
        # The logsumexp gives the derivative. Its two parts are exact beside a large maximum.
        log_sum = jnp.where(
            is_masked, -math.inf, log_sum + (logsumexp - lax.stop_gradient(logsumexp))
        )
        values: dict[Node, Any] = dict(read.values)

        def give(node: Node, value: Array) -> None:
            values[node] = conformed(value, node.dtype, node.aval.shape)

        def below(shifted: _Shifted) -> Array:
            for step in _between([*maxima, total], nodes_of(*shifted.shifts)):
                values[step] = values[step] if step in values else step.bind(values)
            own = Reader(values, read.implementation)
            gap = maximum
            for shift in shifted.shifts:
                gap -= own(shift, like).astype(real)
            return gap + log_sum

        for own in maxima:
            give(own, jnp.where(is_masked, -math.inf, maximum))
        give(total, jnp.exp(below(summed)))
        logit = below(picked) - jnp.where(is_masked, 0, loss)
        give(node, pick.weight * _picked(pick, logit, given == labels))
        return {result: values[result] for result in results}

    return Site(
        op="cross_entropy",
        anchor=total,
        x=logits,
        width=like.shape[-1],
        operands=operands,
        results=results,
        build=build,
    )


def _is_maximum(node: Node, x: View) -> bool:
    if node.op != "reduce_max" or [*node.params["axes"]] != [len(node.inputs[0].shape) - 1]:
        return False
    own = view(node.inputs[0])
    own = own.args()[0] if own.op == "stop_gradient" else own
    return same(own, x) and node.inputs[0].shape[-1] == x.node.shape[-1]


def _ends_in_pmax(node: Node) -> bool:
    uses = uses_of(node)
    return all(
        use.op == "pmax" or (use.op in ("stop_gradient", "max") and _ends_in_pmax(use))
        for use in uses
    )
