"""What `python -m jaxnorm` checks: functions and formulas, at shapes that reach every kernel."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm

from . import _textbook as textbook
from ._textbook import Formula, chain

Shape = tuple[int, ...]


class Shapes(NamedTuple):
    cpu: list[Shape]
    gpu: list[Shape]


class Check(NamedTuple):
    name: str
    arguments: str  # A letter for each: "x" has the shape, and "p" is a parameter along `axis`.
    function: Callable[..., Any]  # Takes `implementation`, and gives one float array.
    formula: Callable[..., Formula]
    shapes: Shapes
    axis: int = -1
    step: float = 0.0  # Of a quantised result, over the largest value. It has no gradient.


_GPU_ROWS: list[Shape] = [
    *[(1003, 3), (901, 10), (131, 23), (97, 32)],  # A thread for each row, in each size.
    *[(203, 33), (141, 77), (75, 100), (13, 197)],  # A few lanes.
    *[(21, 64), (11, 768), (5, 4096)],  # Direct kernels: a few lanes, a warp, a block.
    *[(11, 781), (5, 4099)],  # A warp, a block.
    *[(3, 20000), (3, 20001)],  # A cluster.
    (2, 270001),  # Several launches.
]
ROWS = Shapes([(37, 1003), (2, 140001)], _GPU_ROWS)
# Enough rows that teams walk over several, and that direct kernels take their usual form.
MANY_ROWS = Shapes([(301, 10), *ROWS.cpu], [*_GPU_ROWS, (10007, 512)])
# For kernels that have no thread-per-row or direct form, and for options.
FEW_ROWS = Shapes([(37, 1003)], [(203, 33), (11, 768), (5, 4099), (3, 20000), (2, 270001)])
# Slabs that stay in a block, in a cluster, and that are streamed; then with no whole vectors.
COLUMNS = Shapes([(3, 301, 24)], [(9, 49, 80), (2, 3001, 64), (1, 40009, 32), (3, 35, 6)])
# The same with channels first; then small planes, which are interleaved or taken as rows.
PLANES = Shapes([(3, 6, 301)], [(3, 20, 2304), (1, 4, 400008), (3, 6, 1031), (32, 6, 49)])

_DROP: dict[str, Any] = {"rate": 0.25, "key": np.array([1, 2], np.uint32)}


@functools.cache
def _stream(size: int) -> np.ndarray:
    return np.asarray(jaxnorm.dropout_mask(size, **_DROP, implementation="xla"))


def _kept(x: np.ndarray) -> np.ndarray:
    """A mask is the start of any longer one, so one compilation serves most shapes."""
    return _stream(max(x.size, 1 << 20))[: x.size].reshape(x.shape)


def _dropout(x: np.ndarray, *residual: np.ndarray) -> Formula:
    return textbook.masked_sum(_kept(x) / 0.75, x, *residual)


def _labels(x: Any) -> np.ndarray:
    return np.arange(len(x), dtype=np.int32) * 7919 % x.shape[-1]


def _hot(x: Any) -> Any:
    return jax.nn.one_hot(_labels(x), x.shape[-1], dtype=x.dtype)


def _linear_loss(x: Any, **keywords: Any) -> Any:
    """The logits are x itself, so no product's error counts."""
    identity = jnp.eye(x.shape[-1], dtype=x.dtype)
    with jax.default_matmul_precision("highest"):
        return jaxnorm.linear_cross_entropy(x, identity, _labels(x), reduction="none", **keywords)


def _where(x: Any) -> np.ndarray:
    return np.arange(x.shape[-1])[None] % 3 != 1


def _ours(name: str, **options: Any) -> Callable[..., Any]:
    return lambda *args, **keywords: getattr(jaxnorm, name)(*args, **options, **keywords)


def _first(name: str, **options: Any) -> Callable[..., Any]:
    return lambda *args, **keywords: _ours(name, **options)(*args, **keywords)[0]


def _of_channels(name: str, **options: Any) -> Callable[..., Any]:
    return lambda x, scale, bias, **keywords: _ours(name, **options)(
        x, scale.ravel(), bias.ravel(), **keywords
    )


def _dequantized(quantized: jaxnorm.Quantized) -> Any:
    return quantized.values.astype(np.float32) * quantized.scale


def _running_var(x: Any, **keywords: Any) -> Any:
    stats = jaxnorm.batch_norm(x, return_stats=True, **keywords)[1]
    zeros = jnp.zeros(x.shape[-1])
    running = jaxnorm.Stats(zeros, zeros)
    return jaxnorm.update_running_stats(running, stats, momentum=0.5, **keywords).var


def _add_rms_norm(x: np.ndarray, residual: np.ndarray, scale: np.ndarray) -> Formula:
    return chain(textbook.masked_sum(1, x, residual), textbook.norm, scale)


def _gated_rms_norm(gate: np.ndarray, x: np.ndarray, scale: np.ndarray) -> Formula:
    return chain(chain(textbook.silu(gate), textbook.times, x), textbook.norm, scale)


def _angles(x: Any) -> np.ndarray:
    return np.arange(x.shape[-1] // 2, dtype=np.float32)


def _rope(x: Any, scale: Any, **keywords: Any) -> Any:
    return jaxnorm.rms_norm_rope(x, scale, np.cos(_angles(x)), np.sin(_angles(x)), **keywords)


_INT8, _FLOAT8 = jaxnorm.Quantize(jnp.int8), jaxnorm.Quantize(jnp.float8_e4m3fn)

# The first check of each function is the one that is timed.
CHECKS = [
    Check("layer_norm", "xpp", _ours("layer_norm"), textbook.norm, MANY_ROWS),
    Check(
        "layer_norm",
        "xpp",
        _ours("layer_norm", axis=1),
        partial(textbook.norm, axes=1),
        COLUMNS,
        axis=1,
    ),
    Check(
        "layer_norm",
        "xpp",
        lambda *a, **k: _dequantized(jaxnorm.layer_norm(*a, quantize=_INT8, **k)),
        textbook.norm,
        FEW_ROWS,
        step=1 / 127,
    ),
    Check("rms_norm", "xp", _ours("rms_norm"), textbook.norm, MANY_ROWS),
    Check(
        "add_layer_norm",
        "xxpp",
        _first("add_layer_norm", **_DROP),
        lambda x, residual, *affine: chain(_dropout(x, residual), textbook.norm, *affine),
        FEW_ROWS,
    ),
    Check("add_rms_norm", "xxp", _first("add_rms_norm"), _add_rms_norm, FEW_ROWS),
    Check(
        "add_rms_norm",
        "xxp",
        lambda *a, **k: _dequantized(jaxnorm.add_rms_norm(*a, quantize=_FLOAT8, **k)[0]),
        _add_rms_norm,
        FEW_ROWS,
        step=32 / 448,
    ),
    Check(
        "gated_activation",
        "x",
        _ours("gated_activation"),
        textbook.packed_swiglu,
        Shapes([(37, 1006)], [(203, 66), (11, 768), (3, 20000)]),
    ),
    Check(
        "gated_rms_norm",
        "xxp",
        lambda gate, x, scale, **k: jaxnorm.gated_rms_norm(x, gate, scale, gate_first=True, **k),
        _gated_rms_norm,
        FEW_ROWS,
    ),
    Check(
        "rms_norm_rope",
        "xp",
        _rope,
        lambda x, scale: chain(textbook.norm(x, scale), textbook.rotation, _angles(x)),
        Shapes([(37, 203)], [(203, 33), (75, 128), (11, 512)]),
    ),
    Check("dropout", "x", _ours("dropout", **_DROP), _dropout, FEW_ROWS),
    Check("dropout_add", "xx", _ours("dropout_add", **_DROP), _dropout, FEW_ROWS),
    Check(
        "bias_act_dropout",
        "xp",
        _ours("bias_act_dropout", **_DROP),
        lambda x, bias: chain(chain(textbook.masked_sum(1, x, bias), textbook.gelu), _dropout),
        FEW_ROWS,
    ),
    Check(
        "dropout_mask",
        "x",
        lambda x, **k: x * jaxnorm.dropout_mask(x.shape, **_DROP, **k).astype(x.dtype),
        lambda x: textbook.masked_sum(_kept(x), x),
        FEW_ROWS,
    ),
    Check("softmax", "x", _ours("softmax"), textbook.softmax, MANY_ROWS),
    Check("softmax", "x", _ours("softmax", axis=1), partial(textbook.softmax, axis=1), COLUMNS),
    Check(
        "softmax",
        "x",
        lambda x, **k: jaxnorm.softmax(x, where=_where(x), **k),
        lambda x: textbook.softmax(x, where=_where(x)),
        FEW_ROWS,
    ),
    Check(
        "softmax",
        "x",
        _ours("softmax", causal=True),
        lambda x: textbook.softmax(x, where=np.tri(x.shape[-1], dtype=bool)),
        Shapes([(2, 75, 75)], [(5, 13, 13), (2, 75, 75), (2, 264, 264)]),
    ),
    Check("log_softmax", "x", _ours("log_softmax"), textbook.log_softmax, ROWS),
    Check(
        "cross_entropy",
        "x",
        lambda x, **k: jaxnorm.cross_entropy(x, _labels(x), **k),
        lambda x: textbook.cross_entropy(x, _labels(x)),
        ROWS,
    ),
    Check(
        "cross_entropy",
        "x",
        lambda x, **k: jaxnorm.cross_entropy(x, _hot(x), **k),
        lambda x: textbook.cross_entropy(x, _labels(x)),
        FEW_ROWS,
    ),
    Check(
        "linear_cross_entropy",
        "x",
        _linear_loss,
        lambda x: textbook.cross_entropy(x, _labels(x)),
        Shapes([(37, 1003)], [(203, 33), (11, 768), (5, 4099)]),
    ),
    Check(
        "group_norm",
        "xpp",
        _ours("group_norm", num_groups=2, activation="silu"),
        lambda x, *affine: chain(
            textbook.norm(x, *affine, axes=(1, 3), view=(*x.shape[:2], 2, -1)), textbook.silu
        ),
        COLUMNS,
    ),
    Check(
        "group_norm",
        "xpp",
        _of_channels("group_norm", num_groups=2, channel_axis=1),
        lambda x, *affine: textbook.norm(x, *affine, view=(len(x), 2, -1)),
        PLANES,
        axis=1,
    ),
    Check("instance_norm", "xpp", _ours("instance_norm"), partial(textbook.norm, axes=1), COLUMNS),
    Check("batch_norm", "xpp", _ours("batch_norm"), partial(textbook.norm, axes=(0, 1)), COLUMNS),
    Check(
        "batch_norm",
        "xpp",
        _of_channels("batch_norm", channel_axis=1),
        partial(textbook.norm, axes=(0, 2)),
        PLANES,
        axis=1,
    ),
    Check(
        "update_running_stats",
        "x",
        _running_var,
        partial(textbook.moments, axes=(0, 1), of_var=0.5),
        COLUMNS,
    ),
    Check(
        "var_mean",
        "x",
        lambda x, **k: sum(moment.astype(np.float32) for moment in jaxnorm.var_mean(x, -1, **k)),
        partial(textbook.moments, axes=-1, of_var=1, of_mean=1),
        ROWS,
    ),
    Check("var", "x", _ours("var", axis=1), partial(textbook.moments, axes=1, of_var=1), COLUMNS),
    Check(
        "std",
        "x",
        _ours("std", axis=-1),
        lambda x: chain(textbook.moments(x, -1, of_var=1), textbook.sqrt),
        FEW_ROWS,
    ),
    Check(
        "mean", "x", _ours("mean", axis=1), partial(textbook.moments, axes=1, of_mean=1), COLUMNS
    ),
]
