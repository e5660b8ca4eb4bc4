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


def _log_softmax(x: np.ndarray) -> np.ndarray:
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _labels(x: Any) -> np.ndarray:
    return np.arange(len(x), dtype=np.int32)


def _over_rows(x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * scale + bias


def _running(x: Any, **keywords: Any) -> Any:
    stats = jaxnorm.batch_norm(x, return_stats=True, **keywords)[1]
    return jaxnorm.update_running_stats(jaxnorm.Stats(x[0], x[1]), stats, **keywords).var


def _ours(name: str, **options: Any) -> Callable[..., Any]:
    return lambda *args, **keywords: getattr(jaxnorm, name)(*args, **options, **keywords)


CHECKS = [
    Check("layer_norm", (2, 1, 1), _ours("layer_norm"), _layer_norm),
    Check("rms_norm", (2, 1), _ours("rms_norm"), _rms_norm),
    Check(
        "add_layer_norm",
        (2, 2, 1, 1),
        lambda *a, **k: _ours("add_layer_norm", **_DROP)(*a, **k)[0],
        lambda x, residual, *affine: _layer_norm(residual + _dropout(x), *affine),
    ),
    Check(
        "add_rms_norm",
        (2, 2, 1),
        lambda *a, **k: jaxnorm.add_rms_norm(*a, **k)[0],
        lambda x, residual, scale: _rms_norm(residual + x, scale),
    ),
    Check("dropout", (2,), _ours("dropout", **_DROP), _dropout),
    Check(
        "dropout_add",
        (2, 2),
        _ours("dropout_add", **_DROP),
        lambda x, residual: residual + _dropout(x),
    ),
    Check(
        "bias_act_dropout",
        (2, 1),
        _ours("bias_act_dropout", **_DROP),
        lambda x, bias: _dropout(_gelu(x + bias)),
    ),
    Check(
        "dropout_mask",
        (2,),
        lambda x, **k: x * jaxnorm.dropout_mask(x.shape, **_DROP, **k).astype(x.dtype),
        lambda x: _dropout(x) * 0.75,
    ),
    Check("softmax", (2,), _ours("softmax"), lambda x: np.exp(_log_softmax(x))),
    Check("log_softmax", (2,), _ours("log_softmax"), _log_softmax),
    Check(
        "cross_entropy",
        (2,),
        lambda x, **k: jaxnorm.cross_entropy(x, _labels(x) % 1000, **k),
        lambda x: -_log_softmax(x)[_labels(x), _labels(x)],
    ),
    Check("group_norm", (2, 1, 1), _ours("group_norm", num_groups=1), _layer_norm),
    Check("instance_norm", (2, 1, 1), _ours("instance_norm", batch_dims=0), _over_rows),
    Check("batch_norm", (2, 1, 1), _ours("batch_norm"), _over_rows),
    Check("update_running_stats", (2,), _running, lambda x: 0.99 * x[1] + 0.01 * x.var(0)),
    Check(
        "var_mean",
        (2,),
        lambda x, **k: sum(jaxnorm.var_mean(x, -1, **k)),
        lambda x: x.var(-1) + x.mean(-1),
    ),
    Check("var", (2,), _ours("var", axis=0), lambda x: x.var(0)),
    Check("std", (2,), _ours("std", axis=-1), lambda x: x.std(-1)),
    Check("mean", (2,), _ours("mean", axis=0), lambda x: x.mean(0)),
]
