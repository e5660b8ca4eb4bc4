"""The identities behind softmax and cross-entropy. Each gives the logits and their rows' span."""

import math

from ..algebra import close, difference, factors, scalings, selection
from ..matching import attempt, first, need
from ..node import Node
from ..site import Search
from ..spans import Span
from ..sums import summed
from ..views import View, same
from .calls import Body


def unshifted(z: View, rows: Span) -> tuple[View, View | None]:
    """z = x - shift. Softmax ignores what is constant along a row, so a maximum needs no proof."""
    pair = attempt(difference, z)
    return (pair[0], pair[1]) if pair and pair[0].is_full and pair[1].span == rows else (z, None)


def _exp_sum(v: View) -> tuple[View, Span]:
    """v = sum(exp(z))."""
    factor, term, rows = summed(v.args()[0] if v.op == "abs" else v)
    masked = attempt(selection, term)
    term = masked.x if masked else term
    need(factor == 1 and term.op == "exp" and term.is_full and not rows.axis_names)
    z = term.args()[0]
    if masked:  # The mask may only drop what is -inf already.
        own = selection(unshifted(z, rows.span)[0])
        need(masked.filler == 0 and own.filler == -math.inf and own.has_mask_of(masked))
    return z, rows.span


def probabilities(v: View) -> tuple[View, Span]:
    """v = softmax(x)."""
    if v.op == "softmax":
        body = Body(v.node)
        x, rows = probabilities(body.result(v))
        return body.argument(x), rows
    found = [(exponent, u) for u, exponent in factors(v, lambda _: False, depth=3) if u.const != 1]
    parts = dict(found)
    need(len(found) == 2 and parts.keys() == {1, -1} and parts[1].op == "exp")
    z, rows = _exp_sum(parts[-1])
    need(same(z, parts[1].args()[0]))
    return unshifted(z, rows)[0], rows


def log_sum_exp(v: View) -> tuple[View, Span]:
    """v = log(sum(exp(x)))."""
    if v.op == "logsumexp":
        body = Body(v.node)
        x, rows = log_sum_exp(body.result(v))
        return body.argument(x), rows
    if v.op == "log":
        return _exp_sum(v.args()[0])
    log, added = first(pair for pair in v.orders("add") if pair[0].op == "log")
    z, rows = _exp_sum(log.args()[0])
    x, shift = unshifted(z, rows)
    need(same(need(shift), added))
    return x, rows


def log_probabilities(v: View) -> tuple[View, Span]:
    """v = log_softmax(x)."""
    a, b = difference(v)
    z, rows = log_sum_exp(b)
    need(v.is_full and same(a, z))
    return unshifted(z, rows)[0], rows


def uncapped(search: Search, x: View, root: Node) -> tuple[View, float, float | None]:
    """x = cap * tanh(scale * t / cap), or scale * t without a cap. Gives (t, scale, cap)."""

    def peeled(v: View) -> tuple[float, View]:
        steps = [*scalings(v)]
        return next((step for step in steps[:-1] if not search.is_free(step[1], root)), steps[-1])

    outer, t = peeled(x)
    if t.op != "tanh" or outer <= 0 or not search.is_free(t, root):
        return t, outer, None
    inner, u = peeled(t.args()[0])
    return u, 1.0 if close(inner * outer, 1, t.node.dtype) else inner * outer, outer
