"""Sees a value through its casts, broadcasts, reshapes and markers."""

from typing import Any, NamedTuple

import numpy as np

from .matching import need
from .node import BF16, F16, F32, FLOATS, MARKERS, Node
from .spans import Shape, Span, compose, count, span_of, span_within, whole, wide_axes

_PURE = {"add", "sub", "mul", "div", "max", "exp", "select_n", "stop_gradient"}


class View(NamedTuple):
    """A node as it lies in an array of `size` elements."""

    node: Node
    span: Span
    size: int
    dtype: np.dtype  # The narrowest on the way.
    held: Node  # What to read for its values: the last marker on the way, or else the node.
    is_named: bool  # A checkpoint may save it, so that what computes it does not run again.

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def const(self) -> Any:
        return self.node.const

    @property
    def is_full(self) -> bool:
        """Whether it is an array of the whole size, neither broadcast nor constant."""
        return self.node.const is None and count(self.span) == self.size

    def args(self) -> list["View"]:
        """Those of an elementwise operation."""
        return [broadcast(arg, self.node.shape, self.span, self.size) for arg in self.node.inputs]

    def orders(self, op: str) -> list[list["View"]]:
        """Both orders of a commutative operation's arguments; none for another operation."""
        return [args := self.args(), args[::-1]] if self.node.op == op else []


def view(node: Node, span: Span | None = None, size: int | None = None) -> View:
    """By default, the node as it lies in itself."""
    need(node.size)
    span, size = whole(node.size) if span is None else span, size or node.size
    dtype, marker, is_named = node.dtype, None, False
    while node.const is None and (source := node.source):
        if {dtype, source.dtype} == {BF16, F16}:
            break
        if node.op in MARKERS:
            marker, is_named = marker or node, is_named or node.op == "name"
        if source.size != node.size:
            axes = node.params["broadcast_dimensions"]
            span = compose(span, span_of(node.shape, [axes[a] for a in wide_axes(source.shape)]))
            marker = None
        node, dtype = source, source.dtype if dtype == F32 else dtype
    return View(node, span, size, dtype, marker or node, is_named)


def broadcast(node: Node, shape: Shape, span: Span, size: int) -> View:
    """A scalar or an array of the rank of `shape`, which itself lies as `span`."""
    if node.shape != shape:
        span = compose(span, span_within(node.shape, shape))
    return view(node, span, size)


def same(a: View, b: View, depth: int = 4) -> bool:
    """Whether two views hold the same values and derivatives, up to rounding."""
    if a.const is not None:
        return a.const == b.const
    if (a.op, a.span, a.size) != (b.op, b.span, b.size):
        return False
    if a.node is b.node or not depth:
        return a.node is b.node
    if a.node.dtype not in FLOATS or b.node.dtype not in FLOATS:
        return False
    if a.op in ("reduce_sum", "reduce_max"):
        (s,), (t,) = a.node.inputs, b.node.inputs
        alike = s.shape == t.shape and a.node.params["axes"] == b.node.params["axes"]
        return alike and same(view(s), view(t), depth - 1)
    if a.op not in _PURE or len(a.node.inputs) != len(b.node.inputs):
        return False
    return all(same(s, t, depth - 1) for s, t in zip(a.args(), b.args(), strict=True))
