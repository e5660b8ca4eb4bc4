"""`-(labels * log_softmax(x)).sum(-1)`, for labels that are not one-hot."""

from jax import Array

import jaxnorm

from ..algebra import scaled
from ..matching import attempt, first, need
from ..node import FLOATS, Node, encloses, reaches
from ..site import Reader, Search, Site, nodes_of
from ..views import View
from .cross_entropy import without_cap
from .exponentials import log_probabilities
from .labels import class_sum, rows_of


def soft_cross_entropy(search: Search, node: Node) -> Site:
    like = node.inputs[0]
    rows, (outer, product, row_weights, others) = rows_of(like), class_sum(node)

    def parts(given: View, other: View) -> tuple[float, View, View]:
        (of_labels, labels), (of_values, values) = scaled(given), scaled(other)
        capped, own_rows = log_probabilities(values)
        need(own_rows == rows and labels.is_full and labels.dtype in FLOATS)
        # If anything else needs the log-probabilities, weighing them costs nothing.
        need(encloses(node, values.node) and not reaches(values.node, labels.node))
        return -outer * of_labels * of_values, labels, capped

    factor, labels, capped = first(attempt(parts, *pair) for pair in product.orders("mul"))
    logits, cap = without_cap(search, capped, node)

    def build(read: Reader) -> dict[Node, Array]:
        losses, total = jaxnorm.cross_entropy(
            read(logits, like),
            read(labels, like),
            soft_cap=cap,
            return_logsumexp=True,
            implementation=read.implementation,
        )
        value = factor * losses * (read(row_weights, like)[..., 0] if row_weights else 1)
        return {node: value.sum(others)} | dict.fromkeys(site.extras, total)

    site = Site(
        op="cross_entropy",
        anchor=node,
        x=logits,
        width=like.shape[-1],
        operands=nodes_of(logits, labels, row_weights),
        results=[node],
        build=build,
    )
    search.losses[capped.node] = site
    return site
