"""Means and variances, in one pass or two."""

import math
from typing import NamedTuple

from ..algebra import close, difference, power, scaled
from ..matching import attempt, need
from ..node import FLOATS
from ..spans import is_static
from ..sums import Rows, summed
from ..views import View, same


class Variance(NamedTuple):
    """factor * var(x); or factor * mean(x * x), if it has no mean."""

    factor: float  # Not 1 for ddof=1, and for an L2 norm.
    x: View
    rows: Rows
    mean: View | None


def is_mean(v: View, x: View, rows: Rows) -> bool:
    total = attempt(summed, v)
    if not total or total.rows != rows:
        return False
    return same(total.term, x) and close(total.factor * rows.width, 1, v.node.dtype)


def centered(v: View, rows: Rows) -> tuple[View, View]:
    """v = x - mean, where that is x's own mean."""
    x, mean = difference(v)
    need(is_mean(mean, x, rows))
    return x, mean


def variance(v: View) -> Variance:
    v = next((u for zero, u in v.orders("max") if zero.const == 0), v)
    if v.op == "sub":
        squares, squared_mean = v.args()
        found, (mean, exponent) = _mean_square(squares), power(squared_mean)
        need(found.factor == 1 and exponent == 2 and is_mean(mean, found.x, found.rows))
        return found._replace(mean=mean)
    found = _mean_square(v)
    if pair := attempt(centered, found.x, found.rows):
        return found._replace(x=pair[0], mean=pair[1])
    return found


def _mean_square(v: View) -> Variance:
    total = summed(v)
    inner, square = scaled(total.term)
    x, exponent = power(square)
    need(exponent == 2 and x.dtype in FLOATS and is_static(total.rows.width))
    factor = total.factor * inner * total.rows.width
    need(0 < factor < math.inf)
    if x.op == "abs" and x.node.inputs[0].dtype in FLOATS:
        x = x.args()[0]
    return Variance(1.0 if close(factor, 1, v.node.dtype) else factor, x, total.rows, None)
