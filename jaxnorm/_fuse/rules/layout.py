"""Chooses the function, and the shape for `x`, with which a kernel takes a norm in place."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..matching import attempt, first, need
from ..node import Node
from ..spans import axes_of, count, fits, is_static, span_of, wide_axes
from .normalized import Norm


class Layout(NamedTuple):
    rank: float  # The lowest is taken.
    op: str
    like: Node  # It has the shape.
    keywords: dict[str, Any]
    covered: tuple[int, ...]  # The axes along which a parameter must have the whole size.
    is_per_token: bool = False  # Whether the parameters are as large as x.

    @property
    def is_last_axis(self) -> bool:
        return "axis" in self.keywords and self.covered[-1] == len(self.like.shape) - 1


def best_layout(norm: Norm) -> Layout:
    found: list[Layout] = []
    spans = [step.value.span for step in norm.steps if step.value.const is None]
    for like in {like.shape: like for like in norm.likes}.values():
        if all(fits(span, like.shape) for span in spans):
            varying = set().union(*(axes_of(span, like.shape) for span in spans))
            found += _of_rows(norm, like, varying)
            found += _of_channels(norm, like, varying) if norm.is_centered else ()
    return min(need(found), key=lambda layout: layout.rank)


def any_layout(norm: Norm) -> Layout:
    """The row norms take any axes and parameters, if need be through a transpose."""
    if best := attempt(best_layout, norm):
        return best
    spans = [norm.rows.span, *(step.value.span for step in norm.steps if step.value.const is None)]
    like = first(like for like in norm.likes if all(fits(span, like.shape) for span in spans))
    return _row_layout(norm, like, 0)


def _row_layout(norm: Norm, like: Node, rank: float) -> Layout:
    axes = tuple(need(sorted(wide_axes(like.shape) - axes_of(norm.rows.span, like.shape))))
    return Layout(
        rank, "layer_norm" if norm.is_centered else "rms_norm", like, {"axis": axes}, axes
    )


def _of_rows(norm: Norm, like: Node, varying: set[int]) -> Iterator[Layout]:
    layout = attempt(_row_layout, norm, like, 0)
    if not layout or norm.shortcut:
        return
    axes, wide = layout.covered, wide_axes(like.shape)
    are_adjacent = all(axis in axes for axis in wide if axes[0] < axis < axes[-1])
    are_last = axes[-1] == max(wide)
    if not are_adjacent or (varying and not varying.issuperset(axes)):
        return
    if norm.rows.axis_names and not are_last:
        return
    if varying != wide or not norm.rows.span:
        yield layout._replace(rank=0 if varying or are_last else 2)
    elif are_last and any(step.value.is_full for step in norm.steps):
        yield layout._replace(rank=3, is_per_token=True)


def _of_channels(norm: Norm, like: Node, varying: set[int]) -> Iterator[Layout]:
    shape, rows = like.shape, norm.rows.span
    if varying == wide_axes(shape) and rows:
        return
    for channel, channels in enumerate(shape):
        if rows == span_of(shape, [channel]) and varying <= {channel}:
            keywords: dict[str, Any] = {"channel_axis": channel}
            if norm.rows.axis_names:
                keywords["axis_name"] = tuple(sorted(norm.rows.axis_names, key=str))
            if channel or norm.rows.axis_names:
                yield Layout(1, "batch_norm", like, keywords, (channel,))
        if norm.rows.axis_names or (varying and channel not in varying):
            continue
        for batch in range(channel + 1):
            groups, rest = divmod(count(rows), math.prod(shape[:batch]))
            if rest or channels % groups or not is_static(channels):
                continue
            split = (*shape[:channel], groups, channels // groups, *shape[channel + 1 :])
            is_row_norm = groups == 1 and math.prod(shape[batch:]) == channels
            matches = rows == span_of(split, [*range(batch), channel])
            if matches and varying <= {*range(batch), channel} and not is_row_norm:
                keywords = {"channel_axis": channel, "num_groups": groups, "batch_dims": batch}
                yield Layout(1.5 + 0.1 * abs(batch - 1), "group_norm", like, keywords, (channel,))
