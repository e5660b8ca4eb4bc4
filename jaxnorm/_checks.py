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


CHECKS = [
    Check("layer_norm", (2, 1, 1), lambda *a, **k: jaxnorm.layer_norm(*a, **k), _layer_norm),
    Check("rms_norm", (2, 1), lambda *a, **k: jaxnorm.rms_norm(*a, **k), _rms_norm),
]
