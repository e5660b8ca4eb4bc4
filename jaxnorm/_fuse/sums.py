"""Finds a sum over rows, also one that takes several steps or joins several devices."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from . import compat
from .algebra import scaled
from .matching import need
from .node import Node
from .spans import Span, compose, count, span_without, whole
from .views import View, view


class Rows(NamedTuple):
    """Which values of an array are summed together."""

    span: Span  # That of the sums.
    axis_names: frozenset[Hashable]  # The named axes that they also run over.
    width: int  # The number of terms in each, along those axes too.


class Sum(NamedTuple):
    """factor * sum(term)."""

    factor: float
    term: View
    rows: Rows


class _Walk:
    """The state of a walk from a sum back to its terms."""

    def __init__(self, total: Node) -> None:
        self.factor, self.span = 1.0, whole(total.size)
        self.axis_sizes: dict[Hashable, int] = {}

    def step(self, node: Node) -> View:
        """To the input of a node that sums."""
        if node.op in ("slice", "result"):
            return self._unstack(*_piece(node))
        (source,) = node.inputs
        if node.op == "psum":
            self._join(node)
        else:
            self.span = compose(span_without(source.shape, node.params["axes"]), self.span)
        return view(source)

    def _join(self, psum: Node) -> None:
        for name in psum.params["axes"]:
            need(name not in self.axis_sizes)
            self.axis_sizes[name] = compat.axis_size(psum.aval, name)

    def _unstack(self, node: Node, axis: int, index: int) -> View:
        """Flax stacks its two means for one collective, and takes them apart afterwards."""
        while node.op not in ("stack", "concatenate"):
            source = need(node.inputs)[0]
            if node.op == "transpose":
                order = [*node.params["permutation"]]
                axis = order.pop(axis)
                need(order == sorted(order))
            elif node.op == "reduce_sum":
                summed = node.params["axes"]
                axis = [a for a in range(len(source.shape)) if a not in summed][axis]
                piece = (*source.shape[:axis], 1, *source.shape[axis + 1 :])
                self.span = compose(span_without(piece, summed), self.span)
            elif node.op == "psum":
                self._join(node)
            elif node.op == "div":
                self.factor /= need(node.inputs[1].const)
            else:
                need(node.source is source and node.shape == source.shape)
            node = source
        need(axis == node.params.get("axis", node.params.get("dimension")))
        need(isinstance(index, int) and len(node.inputs) == node.shape[axis])
        need(all(piece.size == node.inputs[0].size for piece in node.inputs))
        return view(node.inputs[index])


def _piece(cut: Node) -> tuple[Node, int, int]:
    """The array, the axis and the index along it that `cut` is."""
    (source,) = cut.inputs
    if cut.op == "result":
        need(source.op == "unstack")
        return source.inputs[0], source.params["axis"], cut.value
    axes = [axis for axis, size in enumerate(cut.shape) if size != source.shape[axis]]
    need(len(axes) == 1 and cut.shape[axes[0]] == 1)
    return source, axes[0], cut.params["start_indices"][axes[0]]


def summed(v: View) -> Sum:
    """v = factor * sum(term), if each sum returns to the very row that it came from."""
    factor, total = scaled(v)
    walk, term = _Walk(total.node), total
    while term is total or term.size < v.size:
        own, step = scaled(term)
        need(step.op in ("reduce_sum", "psum", "slice", "result"))
        need(term is total or step.is_full)
        factor, term = factor * own, walk.step(step.node)
    need(term.size == v.size and walk.span == total.span and count(walk.span) < v.size)
    width = v.size // count(walk.span) * math.prod(walk.axis_sizes.values())
    return Sum(factor * walk.factor, term, Rows(walk.span, frozenset(walk.axis_sizes), width))
