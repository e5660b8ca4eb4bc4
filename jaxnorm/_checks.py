"""What `python -m jaxnorm` checks: each function, beside its formula in NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import jaxnorm


class Check(NamedTuple):
    name: str
    ranks: tuple[int, ...]  # Of each argument: 2 for an activation, 1 for a parameter.
    function: Callable[..., Any]  # Takes `implementation`, and gives one float array.
    textbook: Callable[..., np.ndarray]


def _rms_norm(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * scale


def _layer_norm(x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return _rms_norm(x - x.mean(-1, keepdims=True), scale) + bias


_DROP: dict[str, Any] = {"rate": 0.25, "key": np.array([1, 2], np.uint32)}


def _dropout(x: np.ndarray) -> np.ndarray:
    return np.asarray(jaxnorm.dropout_mask(x.shape, **_DROP, implementation="xla")) * x / 0.75


def _gelu(z: np.ndarray) -> np.ndarray:
    return z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2


CHECKS = [
    Check("layer_norm", (2, 1, 1), lambda *a, **k: jaxnorm.layer_norm(*a, **k), _layer_norm),
    Check("rms_norm", (2, 1), lambda *a, **k: jaxnorm.rms_norm(*a, **k), _rms_norm),
    Check(
        "add_layer_norm",
        (2, 2, 1, 1),
        lambda *a, **k: jaxnorm.add_layer_norm(*a, **_DROP, **k)[0],
        lambda x, residual, *affine: _layer_norm(residual + _dropout(x), *affine),
    ),
    Check(
        "add_rms_norm",
        (2, 2, 1),
        lambda *a, **k: jaxnorm.add_rms_norm(*a, **k)[0],
        lambda x, residual, scale: _rms_norm(residual + x, scale),
    ),
    Check("dropout", (2,), lambda x, **k: jaxnorm.dropout(x, **_DROP, **k), _dropout),
    Check(
        "dropout_add",
        (2, 2),
        lambda *a, **k: jaxnorm.dropout_add(*a, **_DROP, **k),
        lambda x, residual: residual + _dropout(x),
    ),
    Check(
        "bias_act_dropout",
        (2, 1),
        lambda *a, **k: jaxnorm.bias_act_dropout(*a, **_DROP, **k),
        lambda x, bias: _dropout(_gelu(x + bias)),
    ),
    Check(
        "dropout_mask",
        (2,),
        lambda x, **k: x * jaxnorm.dropout_mask(x.shape, **_DROP, **k).astype(x.dtype),
        lambda x: _dropout(x) * 0.75,
    ),
]
