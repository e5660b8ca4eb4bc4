"""A *span* says how a value lies in a larger array, whatever the shape of either.

It lists the ranges of strides along which the value varies. In an array of the shape (2, 3, 8), row
means have the span ((8, 48),) and a scale ((1, 8),). Reshapes leave spans as they are, so comparing
them covers `keepdims`, `vmap` and the reshapes of a group norm at once.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterable
from typing import Any

from .matching import attempt, need

Shape = tuple[int, ...]
Span = tuple[tuple[int, int], ...]

# A symbolic size stands in as a prime above this: its products equal only what they always equal.
_SYMBOLIC = 2**40
_primes = (n for n in itertools.count(_SYMBOLIC + 1, 2) if pow(3, n - 1, n) == 1)


@functools.cache
def _prime_for(expression: str) -> int:
    return next(_primes)


def stand_in(size: Any) -> int:
    if isinstance(size, int):
        return size
    factors = [re.fullmatch(r"(\w+)(?:\^(\d+))?", factor) for factor in str(size).split("*")]
    if not all(factors):
        return _prime_for(str(size))
    powers = (factor.groups("1") for factor in factors if factor)
    return math.prod((int(b) if b.isdigit() else _prime_for(b)) ** int(p) for b, p in powers)


def is_static(size: int) -> bool:
    return size < _SYMBOLIC


def _merged(ranges: Iterable[tuple[int, int]]) -> Span:
    span: list[tuple[int, int]] = []
    for low, high in ranges:
        if low < high:
            span.append((span.pop()[0] if span and span[-1][1] == low else low, high))
    return tuple(span)


def whole(size: int) -> Span:
    return ((1, size),) if size > 1 else ()


def span_of(shape: Shape, axes: Iterable[int]) -> Span:
    inner_first = sorted(axes, reverse=True)
    return _merged((math.prod(shape[a + 1 :]), math.prod(shape[a:])) for a in inner_first)


def span_without(shape: Shape, axes: Iterable[int]) -> Span:
    return span_of(shape, set(range(len(shape))).difference(axes))


def count(span: Span) -> int:
    return math.prod(high // low for low, high in span)


def wide_axes(shape: Shape) -> set[int]:
    return {axis for axis, size in enumerate(shape) if size > 1}


@functools.lru_cache(1024)  # Each layer asks the same.
def axes_of(span: Span, shape: Shape) -> frozenset[int]:
    """The axes of `shape` that make up a span. There is no match if it cuts through one."""
    strides = {axis: math.prod(shape[axis + 1 :]) for axis in wide_axes(shape)}
    axes = {a for a, stride in strides.items() if any(low <= stride < high for low, high in span)}
    need(span_of(shape, axes) == span)
    return frozenset(axes)


@functools.lru_cache(1024)
def span_within(own: Shape, shape: Shape) -> Span:
    """That of a scalar, or an array of the rank of `shape`, which is broadcast to it."""
    return span_of(shape, wide_axes(own))


def fits(span: Span, shape: Shape) -> bool:
    return attempt(axes_of, span, shape) is not None


@functools.lru_cache(1024)
def compose(outer: Span, inner: Span) -> Span:
    """The span of what lies as `inner` in something that lies as `outer`."""
    ranges, start = [], 1
    for low, high in outer:
        end = start * high // low
        for a, b in ((max(a, start), min(b, end)) for a, b in inner):
            if a < b:
                need(a % start == b % a == end % b == 0)
                ranges.append((low * a // start, low * b // start))
        start = end
    return _merged(ranges)
