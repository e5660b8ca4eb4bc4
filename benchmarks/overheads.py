"""Measures what jaxnorm costs the host: importing, eager calls, tracing and compiling."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxnorm

from . import decoding, plain, report
from .operations import Function
from .whole_models import Decoder, Gpt2, Heads, Input, from_module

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


def compile_seconds(add_rms_norm: Function) -> float:
    """Of a deep model's loss and gradients, from cold caches."""

    def loss(layers: Any, x: Array) -> Array:
        return jnp.mean(jnp.square(decoding.norm_chain(add_rms_norm, layers, x)))

    args = decoding.chain_shapes(_LAYERS, _WIDTH, 64, jnp.float32)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(jax.value_and_grad(loss)).lower(*args).compile()
    return time.perf_counter() - start


def lowering_seconds(module: Any, differentiate: bool) -> list[float]:
    """Processor time to trace and lower a language model from cold caches: stock, then fused."""
    loss, init = from_module(module, [Input((8, 1024), module.vocabulary)] * 2, module.dtype)
    args = jax.eval_shape(init, jax.random.key(0))

    def run(function: Callable[..., Any]) -> float:
        step = jax.value_and_grad(function, has_aux=True) if differentiate else function
        jax.clear_caches()
        start = time.process_time()
        jax.jit(step).lower(*args)
        return time.process_time() - start

    runs = [(run(loss), run(jaxnorm.fuse(loss))) for _ in range(3)]
    return [min(each) for each in zip(*runs, strict=True)]


def fuse_table(depths: list[int]) -> str:
    rows = [["Model", "Layers", "Gradient", "Fused", "Forward alone", "Fused"]]
    for layers in depths:
        modules = {
            "gpt2": Gpt2(layers, _WIDTH, 4, 4096, jnp.bfloat16),
            "qwen3": Decoder(layers, _WIDTH, 768, 4096, Heads(4, 2, 128), False, jnp.bfloat16),
        }
        for name, module in modules.items():
            times = [*lowering_seconds(module, True), *lowering_seconds(module, False)]
            rows.append([name, str(layers), *(f"{seconds:.2f} s" for seconds in times)])
    return report.markdown(rows)


def functions_table() -> str:
    x, scale = jnp.ones((4, _WIDTH)), jnp.ones(_WIDTH)
    calls = [call_seconds(f, x, scale) for f in (jaxnorm.rms_norm, jax.jit(plain.rms_norm))]
    norms: list[Function] = [jaxnorm.add_rms_norm, plain.add_rms_norm]
    compiles = [min(compile_seconds(norm) for _ in range(3)) for norm in norms]
    rows = [
        ["", "jaxnorm", "plain JAX"],
        ["import", *(f"{1e3 * seconds:.0f} ms" for seconds in import_seconds())],
        ["eager `rms_norm`, beside a jitted one", *(f"{1e6 * s:.1f} µs" for s in calls)],
        [f"trace and compile {_LAYERS} layers", *(f"{seconds:.2f} s" for seconds in compiles)],
    ]
    return report.markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overheads", description=__doc__)
    parser.add_argument(
        "--layers", nargs="+", type=int, default=[32, 320], help="of the models that `fuse` traces"
    )
    depths = parser.parse_args().layers
    print(functions_table(), end="\n\n", flush=True)
    print(fuse_table(depths))


if __name__ == "__main__":
    main()
