"""Times one device's share of rows that are split among eight, on kernels and in XLA.

A barrier stands for each exchange, so that XLA cannot join what comes before and after it.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxnorm
from jaxnorm.primitives.axes import Rows, rows_across

from . import inputs, report, timing

_SHARDS, _WIDTHS = 8, (512, 2048, 32064)
_exchanged = lax.optimization_barrier


def _mean(x: Array) -> Array:
    return x.sum(-1, keepdims=True) / (_SHARDS * x.shape[-1])


def _layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    """With one exchange, as in Flax."""
    wide = x.astype(jnp.float32)
    mean, square = _exchanged((_mean(wide), _mean(wide * wide)))
    return ((wide - mean) * lax.rsqrt(square - mean**2 + 1e-5) * scale + bias).astype(x.dtype)


def _add_rms_norm(x: Array, residual: Array, scale: Array) -> tuple[Array, Array]:
    wide = (total := x + residual).astype(jnp.float32)
    y = wide * lax.rsqrt(_exchanged(_mean(wide * wide)) + 1e-5) * scale
    return y.astype(x.dtype), total


def _shifted(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return wide - _exchanged(lax.stop_gradient(wide).max(-1, keepdims=True))


def _softmax(x: Array) -> Array:
    weights = jnp.exp(_shifted(x))
    return (weights / _exchanged(weights.sum(-1, keepdims=True))).astype(x.dtype)


def _cross_entropy(x: Array, labels: Array) -> Array:
    z = _shifted(x)
    own = jnp.where(jnp.arange(x.shape[-1])[None] == labels[:, None], z, 0)
    total, own = _exchanged((jnp.exp(z).sum(-1), own.sum(-1)))
    return jnp.log(total) - own


# Each with its arguments: x is like the first, p a parameter, and l the labels.
_STOCK: dict[str, tuple[Callable[..., Any], str]] = {
    "layer_norm": (_layer_norm, "xpp"),
    "add_rms_norm": (_add_rms_norm, "xxp"),
    "softmax": (_softmax, "x"),
    "cross_entropy": (_cross_entropy, "xl"),
}


def _row(name: str, width: int, values: int) -> list[str]:
    (stock, kinds), rows = _STOCK[name], values // width
    dtype = jnp.bfloat16 if timing.on_gpu() else jnp.float32
    x = jax.random.normal(jax.random.key(0, impl="rbg"), (rows, width), dtype)
    arrays = {"x": x, "p": jnp.ones((1, width)), "l": jnp.arange(rows) % width}
    args = [arrays[kind].copy() for kind in kinds]
    # A residual's gradient is x's own, so it counts once.
    varying = [0, *(index for index, kind in enumerate(kinds) if kind == "p")]

    def ours(implementation: str, *args: Array) -> Any:
        with rows_across((("shards", _SHARDS),)):
            return getattr(jaxnorm, name)(*args, implementation=implementation)

    calls = itertools.product([partial(ours, "native"), stock, partial(ours, "xla")], inputs.MODES)
    with ThreadPoolExecutor() as pool:
        programs = pool.map(lambda call: inputs.program(call[0], call[1], args, varying), calls)
    times = [
        f"{1e6 * time.seconds:.0f}" for time in timing.measure(dict(enumerate(programs))).values()
    ]
    return [name, str(width), *map(" / ".join, zip(times[::2], times[1::2], strict=True))]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.split_rows", description=__doc__)
    parser.add_argument("--values", type=int, default=2 ** (26 if timing.on_gpu() else 22))
    values = parser.parse_args(argv).values
    with mock.patch.object(Rows, "_over_shards", lambda rows, _, array: _exchanged(array)):
        lines = [_row(name, width, values) for name in _STOCK for width in _WIDTHS]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}.", end="\n\n")
    heads = ["µs, forward / with backward", "local width", "kernels", "XLA", 'implementation="xla"']
    print(report.markdown([heads, *lines]))


if __name__ == "__main__":
    main()
