"""What is measured: each operation's arrays, its bytes, and its forms in jaxnorm and plain JAX."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxnorm

EPSILON = 1e-5
RATE = 0.1
Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Operation:
    # The kind of each argument; see inputs.py.
    arguments: tuple[str, ...]
    # The bytes that any implementation must move, in units of x: forward, and with backward.
    passes: tuple[float, ...]
    ours: Function
    xla: Mapping[str, Function]  # Its honest forms. The fastest counts.
    more_bytes: int = 0  # For each value, in arrays whose type does not follow x's.

    def passes_in(self, dtype: Any) -> list[float]:
        return [count + self.more_bytes / dtype.itemsize for count in self.passes]

    @property
    def varying(self) -> list[int]:
        """The arguments whose gradients count. A skip path's is an array that exists already."""
        return [
            i
            for i, kind in enumerate(self.arguments)
            if kind in ("activation", "parameter", "per_sample")
        ]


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


def _dropout(x: Array, key: Array, generator: str) -> Array:
    words = key if generator == "threefry2x32" else jnp.tile(key, 2)
    keep = jax.random.bernoulli(jax.random.wrap_key_data(words, impl=generator), 1 - RATE, x.shape)
    return jnp.where(keep, x / (1 - RATE), 0)


def _add_rms_norm(x: Array, residual: Array, scale: Array) -> tuple[Array, Array]:
    total = x + residual
    return _rms_norm(total, scale), total


def _dropout_add_layer_norm(
    x: Array,
    residual: Array,
    x_bias: Array,
    scale: Array,
    bias: Array,
    key: Array,
    *,
    generator: str,
    one_pass: bool,
) -> Array:
    total = (residual + _dropout(x + x_bias, key, generator)).astype(x.dtype)
    return _layer_norm(total, scale, bias, one_pass=one_pass)


def _dropout_add(x: Array, residual: Array, key: Array, *, generator: str) -> Array:
    return residual + _dropout(x, key, generator)


def _bias_gelu_dropout(x: Array, bias: Array, key: Array, *, generator: str) -> Array:
    return _dropout(jax.nn.gelu(x + bias), key, generator).astype(x.dtype)


def _layer_norm_int8(x: Array, scale: Array, bias: Array, *, one_pass: bool) -> tuple[Array, Array]:
    y = _layer_norm(_wide(x), scale, bias, one_pass=one_pass)
    step = jnp.abs(y).max(-1, keepdims=True) / 127
    return jnp.round(y / step).astype(jnp.int8), step


def _both_generators(forms: Mapping[str, Function]) -> dict[str, Function]:
    generators = ("threefry2x32", "rbg")
    return {
        f"{name}, {g}": partial(f, generator=g) for name, f in forms.items() for g in generators
    }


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
    "add_rms_norm": Operation(
        ("activation", "skip", "parameter"),
        (4, 8),
        _native(jaxnorm.add_rms_norm),
        {"plain": _add_rms_norm},
    ),
    "dropout_add_layer_norm": Operation(
        ("activation", "activation", "parameter", "parameter", "parameter", "key"),
        (3, 8),
        lambda x, residual, x_bias, scale, bias, key: _native(jaxnorm.add_layer_norm)(
            x, residual, scale, bias, x_bias=x_bias, rate=RATE, key=key
        )[0],
        _both_generators(_both_variances(_dropout_add_layer_norm)),
    ),
    "dropout_add": Operation(
        ("activation", "skip", "key"),
        (3, 5),
        lambda x, residual, key: _native(jaxnorm.dropout_add)(x, residual, rate=RATE, key=key),
        _both_generators({"plain": _dropout_add}),
    ),
    "bias_gelu_dropout": Operation(
        ("activation", "parameter", "key"),
        (2, 5),
        lambda x, bias, key: _native(jaxnorm.bias_act_dropout)(x, bias, rate=RATE, key=key),
        _both_generators({"plain": _bias_gelu_dropout}),
    ),
    "layer_norm_int8": Operation(
        ("activation", "parameter", "parameter"),
        (1,),
        _native(jaxnorm.layer_norm, quantize=jaxnorm.Quantize(jnp.int8)),
        _both_variances(_layer_norm_int8),
        more_bytes=1,
    ),
}
