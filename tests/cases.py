"""Each public function beside its textbook formula in jax.numpy, for the tests of transformations.

A case maps arrays to a tuple of arrays. Its first argument has the shape (batch, time, width).
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from harness import F64, normal
from oracle_dropout import mask_of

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


DROP = {"rate": 0.25, "key": np.array([7, 11], np.uint32)}


def _dropped(x, broadcast_dims=()):
    return jnp.where(mask_of(x.shape, **DROP, broadcast_dims=broadcast_dims), x / 0.75, 0)


def _add_layer_norm(x, residual, x_bias, gate, scale, **keywords):
    return jaxnorm.add_layer_norm(
        x, residual, scale, x_bias=x_bias, gate=gate, epsilon=0.1, **DROP, **keywords
    )


def _textbook_add_layer_norm(x, residual, x_bias, gate, scale):
    total = residual + gate * _dropped(x + x_bias[None, None])
    return _standardize(total)[0] * scale[None, None], total


CASES = [
    Case("layer_norm", _layer_norm, _textbook_layer_norm, ("btw", "b1w", "w")),
    Case(
        "rms_norm",
        lambda x, scale, **keywords: (jaxnorm.rms_norm(x, scale, epsilon=0.1, **keywords),),
        lambda x, scale: (_standardize(x, False)[0] * scale[None, None],),
        ("btw", "w"),
    ),
    Case(
        "add_layer_norm", _add_layer_norm, _textbook_add_layer_norm, ("btw", "btw", "w", "b1w", "w")
    ),
    Case(
        "add_rms_norm",
        lambda x, residual, scale, **k: jaxnorm.add_rms_norm(x, residual, scale, epsilon=0.1, **k),
        lambda x, r, scale: (_standardize(x + r, False)[0] * scale[None, None], x + r),
        ("btw", "btw", "w"),
    ),
    Case(
        "dropout_add",
        lambda x, r, bias, **k: (
            jaxnorm.dropout_add(x, r, x_bias=bias, broadcast_dims=1, **DROP, **k),
        ),
        lambda x, r, bias: (r + _dropped(x + bias[None, None], (1,)),),
        ("btw", "btw", "w"),
    ),
    Case(
        "bias_act_dropout",
        lambda x, bias, **k: (jaxnorm.bias_act_dropout(x, bias, **DROP, **k),),
        lambda x, bias: (_dropped(jax.nn.gelu(x + bias[None, None])),),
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
