"""`residual + gate * dropout(x + x_bias)`, alone or as the input of a norm."""

from typing import Any, NamedTuple

from jax import Array

import jaxnorm

from ..matching import need
from ..node import Node, encloses
from ..site import Dropout, Reader, Search, Site, nodes_of
from ..spans import Shape, axes_of, fits
from ..views import View, view


class Residual(NamedTuple):
    x: View
    residual: View
    gate: View | None
    x_bias: View | None
    dropout: Dropout | None

    def operands(self) -> list[Node]:
        key = [self.dropout.key] if self.dropout else []
        return [*nodes_of(self.x, self.residual, self.gate, self.x_bias), *key]

    def keywords(self, read: Reader, like: Node) -> dict[str, Any]:
        arrays = {"x": read(self.x, like), "residual": read(self.residual, like)}
        parameters = {"gate": self.gate, "x_bias": self.x_bias}
        arrays |= {name: read.parameter(v, like) for name, v in parameters.items() if v}
        return arrays | (self.dropout.keywords(read) if self.dropout else {})

    def take(self, search: Search) -> None:
        if self.dropout:
            del search.dropouts[self.dropout.result]


def peeled(search: Search, v: View, op: str, root: Node, shape: Shape) -> tuple[View, View | None]:
    """v = op(x, parameter), if the site that ends in `root` may take that in; or else v alone."""
    for x, small in v.orders(op):
        is_parameter = small.const is None and not small.is_full and fits(small.span, shape)
        along_rows = is_parameter and len(shape) - 1 in axes_of(small.span, shape)
        if x.is_full and along_rows and search.is_free(v, root):
            return x, small
    return v, None


def residual_of(search: Search, total: Node, shape: Shape) -> Residual:
    """Of the sum's two sides, the branch is the one with more to take in, or else the later."""

    def with_branch(branch: View, residual: View) -> Residual:
        x, gate = peeled(search, branch, "mul", total, shape)
        dropout = search.dropouts.get(x.node)
        if dropout and x.node.shape == shape and not x.is_named and encloses(total, x.node):
            x = dropout.x
        else:
            dropout = None
        x, x_bias = peeled(search, x, "add", total, shape)
        return Residual(x, residual, gate, x_bias, dropout)

    need(total not in search.taken)
    found = [
        with_branch(branch, residual)
        for branch, residual in view(total).orders("add")
        if branch.is_full and residual.is_full and residual.dtype == total.dtype
    ]
    return max(need(found), key=lambda r: (bool(r.dropout), len(r.operands()), r.x.node.index))


def dropout_add(search: Search, node: Node) -> Site:
    """Without dropout, XLA's own kernel for a residual is as fast."""
    need(search.dropouts)
    found = residual_of(search, node, node.shape)
    need(found.dropout)
    found.take(search)

    def build(read: Reader) -> dict[Node, Array]:
        keywords = found.keywords(read, node)
        return {node: jaxnorm.dropout_add(**keywords, implementation=read.implementation)}

    return Site(
        op="dropout_add",
        anchor=node,
        x=found.x,
        operands=found.operands(),
        results=[node],
        build=build,
        draws_mask=True,
        is_listed=False,  # The dropout is a site too.
    )
