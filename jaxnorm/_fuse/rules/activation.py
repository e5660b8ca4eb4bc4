"""Knows an activation however it is spelled, by expanding it into a polynomial."""

import functools
import itertools
import math

from ..algebra import close, power
from ..matching import NoMatch, attempt, first, need
from ..node import FLOATS, Node, next_use
from ..views import view

# In the input y and one function f of it: {(the power of y, f or ""): the coefficient}.
Polynomial = dict[tuple[int, str], float]

_Y, _ONE = (1, ""), (0, "")
_ROOT = math.sqrt(2 / math.pi)
# The name, the result, and the argument of f.
_ACTIVATIONS: list[tuple[str, Polynomial, Polynomial]] = [
    ("sigmoid", {(0, "logistic"): 1}, {_Y: 1}),
    ("silu", {(1, "logistic"): 1}, {_Y: 1}),
    ("gelu", {_Y: 0.5, (1, "tanh"): 0.5}, {_Y: _ROOT, (3, ""): 0.044715 * _ROOT}),
    ("gelu_exact", {_Y: 0.5, (1, "erf"): 0.5}, {_Y: math.sqrt(0.5)}),
    ("gelu_exact", {(1, "erfc"): 0.5}, {_Y: -math.sqrt(0.5)}),
]
_FUNCTIONS = {f for _, result, _ in _ACTIVATIONS for _, f in result if f}
_MOST_STEPS = 24


def activation_after(y: Node) -> tuple[str, Node]:
    """The name and the result of the activation that is `y`'s only use.

    `maximum(y, 0)` is not relu: its slope at 0 is 1/2, and a scale that starts at zero gets there.
    """
    if (node := next_use(y)) and node.op == "relu":
        squared = next_use(node)
        if squared and squared.dtype in FLOATS and _is_square_of(node, squared):
            return "squared_relu", squared
        return "relu", node
    known: dict[Node, Polynomial] = {y: {_Y: 1.0}}
    argument: Polynomial = {}
    pending = set(y.users)
    while pending and len(known) < _MOST_STEPS:
        node = min(pending, key=lambda node: node.index)
        pending.remove(node)
        need(node.size == y.size and node.dtype in FLOATS)
        if node.op in _FUNCTIONS and not argument:
            argument, known[node] = known[node.inputs[0]], {(0, node.op): 1.0}
        else:
            known[node] = _expanded(node, known)
        for name, result, own_argument in _ACTIVATIONS if not pending else ():
            if _are_close(known[node], result, node) and _are_close(argument, own_argument, node):
                return name, node
        pending.update(node.users)
    raise NoMatch


def activation_around(anchor: Node) -> tuple[Node, str, Node]:
    """The input, the name and the result of the activation that `anchor` is a part of."""
    y = anchor
    for _ in range(_MOST_STEPS // 3):
        y = first(source for source in y.inputs if source.const is None)
        need(y.size == anchor.size)
        if found := attempt(activation_after, y):
            return y, *found
    raise NoMatch


def _is_square_of(node: Node, squared: Node) -> bool:
    base, exponent = power(view(squared))
    return base.node is node and exponent == 2


def _expanded(node: Node, known: dict[Node, Polynomial]) -> Polynomial:
    if node.source:
        return need(known.get(node.source))
    p, *rest = (known.get(arg) or {_ONE: need(arg.const)} for arg in node.inputs)
    if node.op == "add":
        return {term: p.get(term, 0) + rest[0].get(term, 0) for term in p | rest[0]}
    if node.op == "mul":
        return _times(p, rest[0])
    if node.op == "neg":
        return _times(p, {_ONE: -1})
    if node.op == "div":
        return _times(p, {_ONE: 1 / need(node.inputs[1].const)})
    exponent = power(view(node))[1]
    need(exponent in (2, 3))
    return functools.reduce(_times, [p] * int(exponent))


def _times(p: Polynomial, q: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for ((i, f), a), ((j, g), b) in itertools.product(p.items(), q.items()):
        need(not (f and g))
        product[i + j, f or g] = product.get((i + j, f or g), 0) + a * b
    return product


def _are_close(p: Polynomial, exact: Polynomial, node: Node) -> bool:
    return p.keys() == exact.keys() and all(close(p[t], exact[t], node.dtype) for t in exact)
