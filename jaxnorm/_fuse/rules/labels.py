"""The ways to pick each row's labelled entry: a gather, or a sum with one-hot weights."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..algebra import offset, scaled, selection
from ..matching import attempt, first, need
from ..node import FLOATS, Node
from ..site import Search
from ..spans import Span, axes_of, compose, count, fits, is_static, span_of, whole
from ..views import View, view


class Pick(NamedTuple):
    """`weight * values[..., labels] + spread * values.sum(-1)`, summed over the axes `others`."""

    values: View
    like: Node  # It has the shape, with the classes last.
    labels: View
    weight: float = 1.0
    spread: float = 0.0  # Label smoothing.
    # What a label out of range picks: a filler; the nearest entry; or that, without a derivative.
    outside: float | str = 0.0
    others: tuple[int, ...] = ()
    row_weights: View | None = None  # A factor inside that sum, such as a mask for padding.
    start: View | None = None  # The first class's label, where a device has only some classes.

    @property
    def rows(self) -> Span:
        return self.labels.span


def rows_of(like: Node) -> Span:
    """Of an array with the classes last."""
    need(like.size and like.shape and like.shape[-1] > 1 and is_static(like.shape[-1]))
    return span_of(like.shape, range(len(like.shape) - 1))


def pick_at(search: Search, node: Node) -> Pick:
    need(node.op in ("gather", "reduce_sum"))
    rows = rows_of(node.inputs[0])
    return _gathered(search, node, rows) if node.op == "gather" else _weighted(node, rows)


def _gathered(search: Search, node: Node, rows: Span) -> Pick:
    (like, index), numbers = node.inputs, node.params["dimension_numbers"]
    need(set(node.params["slice_sizes"]) == {1} and node.size == count(rows))
    if numbers.start_index_map == (0, 1) == tuple(range(len(like.shape))):  # x[arange(n), labels]
        need(index.op == "concatenate" and index.shape == (like.shape[0], 2))
        need(index.params["dimension"] == 1 and len(index.inputs) == 2)
        positions, index = search.known.get(index.inputs[0]), index.inputs[1]
        need(positions is not None and (positions.ravel() == np.arange(like.shape[0])).all())
    else:
        need(numbers.start_index_map == (len(like.shape) - 1,) and index.size == node.size)
        need({*numbers.operand_batching_dims} >= axes_of(rows, like.shape))
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        order = [own for _, own in sorted(pairs)]
        need(order == sorted(order))
    outside = {
        lax.GatherScatterMode.FILL_OR_DROP: node.params["fill_value"],
        lax.GatherScatterMode.CLIP: "nearest",
        lax.GatherScatterMode.PROMISE_IN_BOUNDS: "stopped",
    }.get(node.params["mode"])
    need(outside is not None)
    labels = View(index, rows, like.size, index.dtype, index, False)
    return Pick(view(like), like, labels, outside=outside)  # type: ignore[arg-type]


class ClassSum(NamedTuple):
    """`factor * (row_weights * terms).sum((*others, -1))`."""

    factor: float
    terms: View
    row_weights: View | None
    others: tuple[int, ...]


def class_sum(node: Node) -> ClassSum:
    like, axes = node.inputs[0], node.params["axes"]
    last = len(like.shape) - 1
    need(last in axes)
    (outer, product), row_weights = scaled(view(like)), None
    for terms, weights in product.orders("mul"):
        is_small = terms.is_full and fits(weights.span, like.shape)
        if is_small and last not in axes_of(weights.span, like.shape):
            (inner, product), row_weights = scaled(terms), weights
            outer *= inner
    return ClassSum(outer, product, row_weights, tuple(axis for axis in axes if axis != last))


def _weighted(node: Node, rows: Span) -> Pick:
    like, (outer, product, row_weights, others) = node.inputs[0], class_sum(node)

    def with_weights(hot: View, on: float, off: float, values: View) -> Pick:
        pairs = ((a, attempt(_first_class, b, like.shape[-1])) for a, b in hot.orders("eq"))
        labels, start = first((a, found[0]) for a, found in pairs if found)
        need(labels.span == rows and labels.dtype.kind in "iu")
        need(like.shape[-1] - 1 <= jnp.iinfo(labels.dtype).max)
        return Pick(
            values, like, labels, outer * (on - off), outer * off, 0.0, others, row_weights, start
        )

    if chosen := attempt(selection, product):
        need(chosen.filler == 0 and not chosen.is_negated)
        return with_weights(chosen.mask, 1, 0, chosen.x)
    pairs = ((attempt(_two_valued, weights), values) for weights, values in product.orders("mul"))
    return first(attempt(with_weights, *weights, values) for weights, values in pairs if weights)


def _two_valued(v: View, depth: int = 3) -> tuple[View, float, float]:
    """v = where(hot, on, off), with constants."""
    factor, v = scaled(v)
    need(depth and v.node.dtype in FLOATS)
    if v.op == "convert_element_type":
        return v.args()[0], factor, 0.0
    if v.op == "select_n":
        need(len(v.node.inputs) == 3)
        hot, off, on = v.args()
        need(on.const is not None and off.const is not None)
        return hot, factor * on.const, factor * off.const
    constant, rest = offset(v)
    hot, high, low = _two_valued(rest, depth - 1)
    return hot, factor * (high + constant), factor * (low + constant)


def _first_class(v: View, classes: int) -> list[View | None]:
    """v = start + arange(classes), where the start is one number, or absent."""
    if _counts_classes(v, classes):
        return [None]
    return [first(b for a, b in v.orders("add") if _counts_classes(a, classes) and not b.span)]


def _counts_classes(v: View, classes: int) -> bool:
    if v.op != "iota":
        return False
    along = span_of(v.node.shape, [v.node.params["dimension"]])
    return compose(v.span, along) == whole(classes)
