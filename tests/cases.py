"""Each public function beside its textbook formula in jax.numpy, for the tests of transformations.

A case maps arrays to a tuple of arrays. Its first argument has the shape (batch, time, width).
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from harness import F64, normal

import jaxnorm


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    ours: Callable  # Takes the keyword `implementation`.
    textbook: Callable
    # One string for each argument: the axes of (b)atch, (t)ime and (w)idth that it has, or 1.
    layouts: tuple[str, ...]

    def __str__(self):
        return self.name

    def arguments(self, shape=(3, 4, 10), dtype=F64):
        sizes = dict(zip("btw1", (*shape, 1), strict=True))
        return tuple(
            normal([sizes[axis] for axis in layout], dtype, seed)
            for seed, layout in enumerate(self.layouts)
        )


def _standardize(x, centered=True):
    mean = x.mean(-1, keepdims=True) * float(centered)
    var = ((x - mean) ** 2).mean(-1, keepdims=True)
    return (x - mean) / jnp.sqrt(var + 0.1), mean[..., 0], var[..., 0]


def _layer_norm(x, scale, bias, **keywords):
    y, stats = jaxnorm.layer_norm(
        x,
        scale,
        bias,
        epsilon=0.1,
        scale_offset=1.0,
        activation="silu",
        return_stats=True,
        **keywords,
    )
    return y, stats.mean, stats.var


def _textbook_layer_norm(x, scale, bias):
    normalised, mean, var = _standardize(x)
    return jax.nn.silu(normalised * (1 + scale) + bias[None, None]), mean, var


CASES = [
    Case("layer_norm", _layer_norm, _textbook_layer_norm, ("btw", "b1w", "w")),
    Case(
        "rms_norm",
        lambda x, scale, **keywords: (jaxnorm.rms_norm(x, scale, epsilon=0.1, **keywords),),
        lambda x, scale: (_standardize(x, False)[0] * scale[None, None],),
        ("btw", "w"),
    ),
]


def scalar(function):
    """A loss in which every result counts."""
    return lambda *args: sum(jnp.sin(result).sum() for result in function(*args))


def gradients(function):
    return lambda *args: jax.grad(scalar(function), tuple(range(len(args))))(*args)


def value_and_gradients(function):
    return lambda *args: (function(*args), gradients(function)(*args))


def tangents(function):
    return lambda *args: jax.jvp(function, args, tuple(map(jnp.cos, args)))


def gradient_penalty(function):
    return gradients(gradients(function))


def scanned(function):
    def twice(x, *rest):
        def step(x, _):
            y = function(x, *rest)[0]
            return x + (y if y.ndim == x.ndim else y[..., None]), None

        return (jax.lax.scan(step, x, length=2)[0],)

    return twice
