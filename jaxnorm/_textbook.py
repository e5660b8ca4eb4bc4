"""The formulas that `python -m jaxnorm` trusts, in NumPy, so that they need no compilation.

Each gives its result and a pullback, whose gradients are not yet summed over broadcast axes.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

Axes = int | tuple[int, ...]
Formula = tuple[ndarray, Callable[[ndarray], tuple[ndarray, ...]]]


def norm(
    x: ndarray,
    scale: ndarray,
    bias: ndarray | None = None,
    *,
    axes: Axes = -1,
    view: tuple[int, ...] | None = None,
) -> Formula:
    """RMS norm if there is no `bias`. `axes` are those of `x` reshaped to `view`."""

    def mean(values: ndarray) -> ndarray:
        return values.mean(axes, keepdims=True)

    def center(values: ndarray) -> ndarray:
        viewed = values.reshape(view or x.shape)
        return viewed if bias is None else viewed - mean(viewed)

    centered = center(x)
    deviation = np.sqrt(mean(centered * centered) + 1e-5)
    unit = centered / deviation

    def pull_back(dy: ndarray) -> tuple[ndarray, ...]:
        scaled = center(dy * scale)
        dx = (scaled - unit * mean(scaled * unit)) / deviation
        return dx.reshape(x.shape), dy * unit.reshape(x.shape), *([] if bias is None else [dy])

    y = unit.reshape(x.shape) * scale
    return y if bias is None else y + bias, pull_back


def masked_sum(factors: ndarray | float, x: ndarray, *residual: ndarray) -> Formula:
    return sum(residual, x * factors), lambda dy: (dy * factors, *(dy for _ in residual))


def silu(x: ndarray) -> Formula:
    gate = 1 / (1 + np.exp(-x))
    return x * gate, lambda dy: (dy * gate * (1 + x * (1 - gate)),)


def gelu(x: ndarray) -> Formula:
    root, cubic = np.sqrt(2 / np.pi), 0.044715 * x * x
    gate = (1 + np.tanh(root * x * (1 + cubic))) / 2
    return x * gate, lambda dy: (dy * gate * (1 + 2 * x * (1 - gate) * root * (1 + 3 * cubic)),)


def times(x: ndarray, other: ndarray) -> Formula:
    return x * other, lambda dy: (dy * other, dy * x)


def packed_swiglu(x: ndarray) -> Formula:
    gate, up = np.split(x, 2, -1)
    y, pull_back = chain(silu(gate), times, up)
    return y, lambda dy: (np.concatenate(pull_back(dy), -1),)


def rotation(x: ndarray, angles: ndarray) -> Formula:
    def rotated(values: ndarray, sign: int) -> ndarray:
        a, b, rest = np.split(values, [len(angles), 2 * len(angles)], -1)
        turned = (a + 1j * b) * np.exp(sign * 1j * angles)
        return np.concatenate([turned.real, turned.imag, rest], -1)

    return rotated(x, 1), lambda dy: (rotated(dy, -1),)


def softmax(x: ndarray, axis: int = -1, where: ndarray | bool = True) -> Formula:
    weights = np.exp(x) * where
    y = weights / weights.sum(axis, keepdims=True)
    return y, lambda dy: (y * (dy - (y * dy).sum(axis, keepdims=True)),)


def log_softmax(x: ndarray, axis: int = -1) -> Formula:
    y, _ = softmax(x, axis)
    return np.log(y), lambda dy: (dy - y * dy.sum(axis, keepdims=True),)


def cross_entropy(x: ndarray, labels: ndarray) -> Formula:
    (y, _), chosen = softmax(x), np.arange(x.shape[-1]) == labels[:, None]
    return -np.log(y[chosen]), lambda dy: (dy[:, None] * (y - chosen),)


def moments(x: ndarray, axes: Axes, *, of_var: float = 0, of_mean: float = 0) -> Formula:
    """A weighted sum of the variance and the mean."""
    mean = x.mean(axes, keepdims=True)
    slope = (2 * of_var * (x - mean) + of_mean) * (mean.size / x.size)
    y = of_var * x.var(axes) + of_mean * mean.squeeze(axes)
    return y, lambda dy: (np.expand_dims(dy, axes) * slope,)


def sqrt(x: ndarray) -> Formula:
    return np.sqrt(x), lambda dy: (dy / (2 * np.sqrt(x)),)


def chain(inner: Formula, outer: Callable[..., Formula], *others: ndarray) -> Formula:
    """`outer(inner, *others)`."""
    y, pull_outer = outer(inner[0], *others)

    def pull_back(dy: ndarray) -> tuple[ndarray, ...]:
        d_inner, *d_others = pull_outer(dy)
        return *inner[1](d_inner), *d_others

    return y, pull_back
