"""Runs a check of `_checks.py` in every type, forward and backward, and measures its errors."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._checks import Check, Shape

# Those of `x` and of the parameters. Both ways of keeping 16-bit parameters have their own kernels.
_TYPES = [("float32", "float32"), ("bfloat16", "float32"), ("float16", "float16")]


class Outcome(NamedTuple):
    """The errors of one call, as shares of their bounds."""

    shape: Shape
    dtype: str
    result: float
    gradient: float

    @property
    def passed(self) -> bool:
        return self.result <= 1 and self.gradient <= 1


@functools.cache
def _noise() -> np.ndarray:
    """Exact in every type, so that one evaluation of a formula serves all. The size is a prime."""
    values = np.random.default_rng(0).normal(0.5, 1, 1_000_003)
    return (np.round(values * 1024) / 1024).astype(jnp.bfloat16).astype(np.float32)


def _draw(shape: Shape, seed: int) -> np.ndarray:
    return np.resize(np.roll(_noise(), 100_003 * seed), shape)


def draw_arguments(check: Check, shape: Shape) -> list[np.ndarray]:
    parameter = shape[check.axis], *(1 for _ in shape[check.axis :][1:])
    shapes = (shape if kind == "x" else parameter for kind in check.arguments)
    return [_draw(shape, seed) for seed, shape in enumerate(shapes)]


def _sum_to(shape: Shape, terms: np.ndarray) -> np.ndarray:
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)


def _error(got: np.ndarray, want: np.ndarray) -> float:
    """Against the largest value. Infinite where `got` has a NaN."""
    spacing = float(jnp.finfo(got.dtype).smallest_subnormal)
    error = max(np.abs(got.astype(np.float32) - want).max() - spacing, 0) / np.abs(want).max()
    return math.inf if math.isnan(error) else error


def _bounds(dtype: str) -> tuple[float, float]:
    """Those of docs/accuracy.md, for a result and a gradient."""
    epsilon = float(jnp.finfo(dtype).eps)
    return (2e-6, 2e-5) if dtype == "float32" else (epsilon, 2 * epsilon)


def _in_every_type(check: Check, args: list[np.ndarray]) -> list[list[np.ndarray]]:
    kinds = [kind == "p" for kind in check.arguments]
    return [
        [a.astype(types[kind]) for a, kind in zip(args, kinds, strict=True)] for types in _TYPES
    ]


def run(check: Check, shapes: list[Shape], implementation: str) -> Iterator[Outcome]:
    """All the calls are one program, because compiling takes longer than running."""
    function = functools.partial(check.function, implementation=implementation)

    def call(args: list[Any], dy: Any) -> tuple[Any, ...]:
        if check.step:
            return (function(*args),)
        y, pull_back = jax.vjp(function, *args)
        return y, *pull_back(dy.astype(y.dtype))

    inputs, wanted = [], []
    for shape in shapes:
        args = draw_arguments(check, shape)
        y, pull_back = check.formula(*(a.astype(np.float64) for a in args))
        dy = _draw(y.shape, len(args)) / 4  # So that its longest sum fits float16.
        terms = pull_back(dy.astype(np.float64))
        wanted.append([y, *(_sum_to(a.shape, t) for a, t in zip(args, terms, strict=True))])
        inputs.append([(typed, dy) for typed in _in_every_type(check, args)])

    program = jax.jit(lambda inputs: [[call(*one) for one in calls] for calls in inputs])
    for shape, calls, want in zip(shapes, jax.device_get(program(inputs)), wanted, strict=True):
        for (dtype, _), got in zip(_TYPES, calls, strict=True):
            result, *gradients = map(_error, got, want)
            result_bound, gradient_bound = _bounds(dtype)
            result = max(result - check.step / 2, 0)
            yield Outcome(
                shape, dtype, result / result_bound, max([0, *gradients]) / gradient_bound
            )
