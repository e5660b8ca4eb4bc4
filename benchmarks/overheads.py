"""Measures what jaxnorm costs the host: importing, eager calls, tracing and compiling."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import report
from .models import OURS, Norms, decode, draw_weights, plain_norms

_LAYERS, _WIDTH = 48, 256
_IMPORTS = """
import time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import jaxnorm
print(time.perf_counter() - middle, middle - start)
"""


def import_seconds() -> list[float]:
    """Of jaxnorm, and of jax before it."""
    command = [sys.executable, "-c", _IMPORTS]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(5)]
    return [statistics.median(map(float, each)) for each in zip(*runs, strict=True)]


def call_seconds(function: Callable[..., Array], *args: Array) -> float:
    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function(*args).block_until_ready()
        return (time.perf_counter() - start) / calls

    run(10)
    return statistics.median(run(1000) for _ in range(9))


def compile_seconds(norms: Norms) -> float:
    """Of a deep model's loss and gradients, from cold caches."""

    def loss(layers: Any, x: Array) -> Array:
        return jnp.mean(jnp.square(decode(norms, layers, x)))

    shapes = {"scale": (_WIDTH,), "matrix": (_WIDTH, _WIDTH)}
    args = [draw_weights(shapes, jnp.float32, 0)] * _LAYERS, jnp.ones((64, _WIDTH))
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(jax.value_and_grad(loss)).lower(*args).compile()
    return time.perf_counter() - start


def main() -> None:
    x, scale, plain = jnp.ones((4, _WIDTH)), jnp.ones(_WIDTH), plain_norms()
    calls = [call_seconds(f, x, scale) for f in (OURS.rms_norm, jax.jit(plain.rms_norm))]
    compiles = [min(compile_seconds(norms) for _ in range(3)) for norms in (OURS, plain)]
    rows = [
        ["", "jaxnorm", "plain JAX"],
        ["import", *(f"{1e3 * seconds:.0f} ms" for seconds in import_seconds())],
        ["eager `rms_norm`, beside a jitted one", *(f"{1e6 * s:.1f} µs" for s in calls)],
        [f"trace and compile {_LAYERS} layers", *(f"{seconds:.2f} s" for seconds in compiles)],
    ]
    print(report.markdown(rows))


if __name__ == "__main__":
    main()
