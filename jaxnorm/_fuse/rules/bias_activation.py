"""`dropout(activation(x @ w + bias))`, with or without the dropout."""

from jax import Array

import jaxnorm

from ..matching import first, need
from ..node import Node, encloses, interior, next_use, uses_of
from ..site import Dropout, Reader, Search, Site, nodes_of
from ..spans import axes_of
from ..views import view
from .activation import activation_after
from .dropout import widened


def bias_activation(search: Search, node: Node) -> Site:
    x, bias = first(pair for pair in view(node).orders("add") if pair[0].op == "dot_general")
    need(x.is_full and bias.const is None and not bias.is_full)
    need(len(node.shape) - 1 in axes_of(bias.span, node.shape))
    activation, activated = activation_after(node)
    need(activated not in search.taken)
    dropout = _dropout_after(search, activated, node)
    result, operands = activated, nodes_of(x, bias)
    if dropout:
        result, operands = dropout.result, [*operands, dropout.key]
    # A checkpoint that saves the biased product would have to repeat it for the kernel's `x`.
    need(all(step.op != "name" for step in interior([result], operands)))
    if dropout:
        del search.dropouts[result]

    def build(read: Reader) -> dict[Node, Array]:
        y = jaxnorm.bias_act_dropout(
            widened(read(x, node), result),
            read.parameter(bias, node),
            activation=activation,
            implementation=read.implementation,
            **(dropout.keywords(read) if dropout else {}),
        )
        return {result: y}

    return Site(
        op="bias_act_dropout",
        anchor=activated,
        x=x,
        operands=operands,
        results=[result],
        build=build,
        draws_mask=bool(dropout),
        why_slow="" if dropout else _why_slow(activation, activated),
        simpler=search.sites.get(result),
    )


def _dropout_after(search: Search, activated: Node, like: Node) -> Dropout | None:
    node = activated
    for _ in range(3):  # A scaling, a product with the mask, and another scaling.
        if not (use := next_use(node)):
            break
        node, dropout = use, search.dropouts.get(use)
        if dropout and dropout.x.node is activated and node.shape == like.shape:
            return dropout if encloses(node, activated) else None
    return None


def _why_slow(activation: str, activated: Node) -> str:
    if activation == "relu":
        return "XLA joins a bias and relu with the matrix product"
    if any(use.op != "dot_general" for use in uses_of(activated)):
        return "XLA joins the activation with what follows it"
    return ""
