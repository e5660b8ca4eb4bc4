"""Times a language model's head: the projection, the mean cross-entropy and both gradients."""

import argparse
import importlib.util
import math
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxnorm

from . import report, timing
from .whole_models.parts import optax_loss

# Tokens, hidden values and classes: GPT-2, Qwen 3, Gemma 3 and Llama 3.
_GPU_SHAPES = [
    (16384, 768, 50304),
    (8192, 1024, 151936),
    (8192, 1152, 262144),
    (32768, 2560, 128256),
]
_CPU_SHAPES = [(4096, 256, 32000)]
_STORED = "cross_entropy"
_LOSSES: dict[str, Callable[..., Array]] = {
    "optax": lambda x, table, labels: optax_loss(x @ table.T, labels),
    _STORED: lambda x, table, labels: jaxnorm.cross_entropy(x @ table.T, labels).mean(),
    "linear_cross_entropy": partial(jaxnorm.linear_cross_entropy, class_axis=0),
    'reduction="none"': lambda *arrays: jaxnorm.linear_cross_entropy(
        *arrays, class_axis=0, reduction="none"
    ).mean(),
}


def _draw(shape: Sequence[int], dtype: Any) -> list[Array]:
    (tokens, hidden, classes), keys = shape, jax.random.split(jax.random.key(0, impl="rbg"), 3)
    return [
        jax.random.normal(keys[0], (tokens, hidden), dtype),
        jax.random.normal(keys[1], (classes, hidden), dtype) * hidden**-0.5,
        jax.random.randint(keys[2], (tokens,), 0, classes),
    ]


def _liger(args: Sequence[Array]) -> tuple[timing.Program, int]:
    """Its step, and the most memory that one takes beside its results."""
    import torch
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    x, table, labels = (torch.from_dlpack(array).clone() for array in args)
    leaves = x.requires_grad_(), table.requires_grad_()

    def step() -> None:
        torch.autograd.grad(liger_fused_linear_cross_entropy(*leaves, labels.long()), leaves)
        torch.cuda.synchronize()

    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() + x.nbytes + table.nbytes
    step()
    return step, torch.cuda.max_memory_allocated() - held


def _row(shape: Sequence[int], dtype: Any, steps: dict[str, Any], seconds: float) -> dict[str, str]:
    args = _draw(shape, dtype)
    programs: dict[str, timing.Program] = {name: partial(f, *args) for name, f in steps.items()}
    memory = {name: f.memory_analysis().temp_size_in_bytes for name, f in steps.items()}
    times = timing.step_times(programs, seconds)
    if timing.on_gpu() and importlib.util.find_spec("liger_kernel"):
        liger, memory["liger"] = _liger(args)
        times |= timing.step_times({"liger": liger}, 0, steps_in_turn=1)
    return {
        name: f"{1e3 * statistics.median(own):.2f} / {memory[name] / 2**20:.0f}"
        for name, own in times.items()
    }


def _errors(shape: Sequence[int], dtype: Any, steps: dict[str, Any]) -> list[list[str]]:
    """Relative to float64, in the norm of each result."""
    x, table, labels = args = _draw(shape, dtype)
    found = {name: jax.device_get(jax.tree.leaves(steps[name](*args))) for name in [*steps][1:]}
    with jax.enable_x64(True):
        part = jax.checkpoint(_exact_losses)
        count = math.gcd(len(x), 16)  # In chunks, which fit the memory.
        chunks = x.reshape(count, -1, x.shape[-1]), labels.reshape(count, -1)

        def exact(x: Array, table: Array) -> Array:
            return jax.lax.map(lambda pair: part(pair[0], table, pair[1]), (x, chunks[1])).mean()

        wide = chunks[0].astype(jnp.float64), table.astype(jnp.float64)
        wants = jax.device_get(jax.tree.leaves(jax.jit(jax.value_and_grad(exact, (0, 1)))(*wide)))

    def error(got: np.ndarray, want: np.ndarray) -> str:
        return (
            f"{np.linalg.norm(got.astype(float).ravel() - want.ravel()) / np.linalg.norm(want):.2e}"
        )

    return [[name, *map(error, own, wants)] for name, own in found.items()]


def _exact_losses(x: Array, table: Array, labels: Array) -> Array:
    logs = jax.nn.log_softmax(x @ table.T)
    return -jnp.take_along_axis(logs, labels[:, None], -1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.heads", description=__doc__)
    parser.add_argument("--shape", nargs=3, type=int, metavar=("TOKENS", "HIDDEN", "CLASSES"))
    parser.add_argument("--seconds", type=float, default=2, help="for each shape, at least")
    arguments = parser.parse_args(argv)
    shapes, dtype = (_GPU_SHAPES, jnp.bfloat16) if timing.on_gpu() else (_CPU_SHAPES, jnp.float32)
    shapes = [arguments.shape] if arguments.shape else shapes

    with ThreadPoolExecutor(timing.cores()) as pool:

        def compiling(loss: Callable[..., Array], shape: Sequence[int]) -> Any:
            types = jax.eval_shape(partial(_draw, shape, dtype))
            return pool.submit(jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*types).compile)

        futures = [{name: compiling(f, shape) for name, f in _LOSSES.items()} for shape in shapes]
    steps = [{name: future.result() for name, future in own.items()} for own in futures]

    pairs = zip(shapes, steps, strict=True)
    rows = {" × ".join(map(str, s)): _row(s, dtype, own, arguments.seconds) for s, own in pairs}
    lines = [[label, *row.values()] for label, row in rows.items()]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}.", end="\n\n")
    print(report.markdown([["ms / MiB", *next(iter(rows.values()))], *lines]), end="\n\n")
    errors = _errors(shapes[0], dtype, steps[0])
    print(report.markdown([["error at the first shape", "loss", "dx", "dkernel"], *errors]))


if __name__ == "__main__":
    main()
