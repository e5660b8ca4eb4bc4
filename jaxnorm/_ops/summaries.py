"""Merges the kernels' summaries of a row over the devices that share it.

A merge is named after the struct in common/ whose fields it takes, in their order.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ..primitives.axes import Rows
from ..primitives.call import Merge, Summary
from .moments.reference import pool_moments


def sums(count: int) -> Merge:
    """`Sum` and `NormGradientSums`."""
    return lambda rows, own, *_: [*rows.sum_over_shards(jnp.stack(own[:count]))]


def square_sums(rows: Rows, own: Summary, *_: Any) -> Summary:
    """`NormGradientSums` of an RMS norm, whose first is 0."""
    return [own[0], rows.sum_over_shards(own[1])]


def magnitude(rows: Rows, own: Summary, *_: Any) -> Summary:
    largest = rows.max_over_shards(jnp.stack([own[0], jnp.isnan(own[0]).astype(own[0].dtype)]))
    return [jnp.where(largest[1] > 0, jnp.nan, largest[0])]


def _variances(own: Summary) -> tuple[Array, Array, float]:
    """Of the values, and of the values times the third result, `kShrink`."""
    variance, is_plain = own[3], own[4] == 1
    shrink = 2.0**-600 if variance.dtype == jnp.float64 else 2.0**-80
    small = jnp.where(is_plain, jnp.where(is_plain, variance * shrink, 0) * shrink, variance)
    return jnp.where(is_plain, variance, jnp.inf), small, shrink


def moments(rows: Rows, own: Summary, *_: Any) -> Summary:
    (count, mean, correction), (whole, small, shrink) = own[:3], _variances(own)
    shards = rows.shards_in_row()
    *pooled, is_huge = pool_moments(
        (mean, correction, whole, small), shrink, rows.sum_over_shards, shards
    )
    return [count * shards, *pooled, jnp.where(is_huge, shrink, jnp.ones_like(count))]


def mean_square(rows: Rows, own: Summary, *_: Any) -> Summary:
    """`Moments` of an RMS norm, whose mean is 0."""
    (whole, small, shrink), shards = _variances(own), rows.shards_in_row()
    whole, small = rows.sum_over_shards(jnp.stack([whole, small]) / shards)
    is_huge = jnp.isinf(whole)
    unit = jnp.where(is_huge, shrink, jnp.ones_like(whole))
    return [own[0] * shards, own[1], own[2], jnp.where(is_huge, small, whole), unit]


def exp_sum(rows: Rows, own: Summary, *_: Any) -> Summary:
    maximum = rows.max_over_shards(own[0])
    return [maximum, rows.sum_over_shards(own[1] * jnp.exp(own[0] - maximum))]


def rebased(rows: Rows, own: Summary) -> Summary:
    """This device's `ClassSums`, measured from the whole row's maximum."""
    (own_maximum, total, mass, half_gap), maximum = own[:4], rows.max_over_shards(own[0])
    half_gap += mass * (maximum / 2 - own_maximum / 2)
    return [maximum, total * jnp.exp(own_maximum - maximum), mass, half_gap]


def class_sums(rows: Rows, own: Summary, *_: Any) -> Summary:
    maximum, *terms = rebased(rows, own)
    return [maximum, *rows.sum_over_shards(jnp.stack(terms))]
