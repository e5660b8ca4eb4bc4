"""What is measured: each operation's arrays, its bytes, and its forms in jaxnorm and plain JAX."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import jaxnorm

EPSILON = 1e-5
Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Operation:
    # The kind of each argument; see inputs.py.
    arguments: tuple[str, ...]
    # The bytes that any implementation must move, in units of x: forward, and with backward.
    passes: tuple[float, ...]
    ours: Function
    xla: Mapping[str, Function]  # Its honest forms. The fastest counts.


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _layer_norm(x: Array, scale: Array, bias: Array, *, one_pass: bool, offset: float = 0) -> Array:
    wide = _wide(x)
    mean = wide.mean(-1, keepdims=True)
    if one_pass:
        var = jnp.maximum((wide * wide).mean(-1, keepdims=True) - mean * mean, 0)
    else:
        var = ((wide - mean) ** 2).mean(-1, keepdims=True)
    return ((wide - mean) * lax.rsqrt(var + EPSILON) * (offset + scale) + bias).astype(x.dtype)


def _rms_norm(x: Array, scale: Array) -> Array:
    wide = _wide(x)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + EPSILON) * scale).astype(
        x.dtype
    )


def _both_variances(function: Function, **keywords: Any) -> dict[str, Function]:
    return {
        "one pass": partial(function, one_pass=True, **keywords),
        "two passes": partial(function, one_pass=False, **keywords),
    }


def _native(function: Function, **keywords: Any) -> Function:
    return partial(function, implementation="native", **keywords)


OPERATIONS = {
    "layer_norm": Operation(
        ("activation", "parameter", "parameter"),
        (2, 5),
        _native(jaxnorm.layer_norm),
        _both_variances(_layer_norm),
    ),
    "rms_norm": Operation(
        ("activation", "parameter"), (2, 5), _native(jaxnorm.rms_norm), {"plain": _rms_norm}
    ),
    "adaptive_layer_norm": Operation(
        ("activation", "per_sample", "per_sample"),
        (2, 5),
        _native(jaxnorm.layer_norm, scale_offset=1.0),
        _both_variances(_layer_norm, offset=1),
    ),
}
