"""Trains a small Flax transformer on Python's documentation, as it is and under `jaxnorm.fuse`.

The model knows nothing of jaxnorm. Both runs start from the same weights and see the same batches.
"""

import argparse
import collections
import dataclasses
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxnorm

TEXT = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
VOCABULARY = 256


@dataclasses.dataclass(frozen=True)
class Size:
    batch: int
    length: int
    width: int
    layers: int
    heads: int
    dtype: Any


CPU_SIZE = Size(batch=8, length=128, width=128, layers=2, heads=4, dtype=jnp.float32)
GPU_SIZE = Size(batch=128, length=256, width=512, layers=4, heads=8, dtype=jnp.bfloat16)


class Block(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, heads, dtype = self.size.width, self.size.heads, self.size.dtype

        h = nn.LayerNorm(dtype=dtype)(x)
        q, k, v = (nn.DenseGeneral((heads, width // heads), dtype=dtype)(h) for _ in range(3))
        q, k = nn.RMSNorm(dtype=dtype)(q), nn.RMSNorm(dtype=dtype)(k)
        h = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += nn.DenseGeneral(width, axis=(-2, -1), dtype=dtype)(h)

        h = nn.LayerNorm(dtype=dtype)(x)
        return x + nn.Dense(width, dtype=dtype)(nn.gelu(nn.Dense(4 * width, dtype=dtype)(h)))


class Transformer(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        size = self.size
        x = nn.Embed(VOCABULARY, size.width, dtype=size.dtype)(tokens)
        x += nn.Embed(size.length, size.width, dtype=size.dtype)(jnp.arange(size.length))[None]
        for _ in range(size.layers):
            x = Block(size)(x)
        x = nn.LayerNorm(dtype=size.dtype)(x)
        return nn.Dense(VOCABULARY, dtype=size.dtype)(x)


def batch_of(size: Size, step: int) -> np.ndarray:
    starts = np.random.default_rng(step).integers(len(TEXT) - size.length, size=(size.batch, 1))
    return TEXT[starts + np.arange(size.length + 1)].astype(np.int32)


def prepare(size: Size, fuse: bool) -> tuple[Callable[..., Any], Any]:
    """A training step, and the state before the first."""
    model = Transformer(size)
    optimizer = optax.adamw(optax.linear_schedule(0, 0.3 / size.width, 10))

    def loss_of(params: Any, tokens: Array) -> Array:
        logits = jnp.asarray(model.apply(params, tokens[:, :-1]), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    if fuse:
        loss_of = jaxnorm.fuse(loss_of)  # The one line.

    @jax.jit
    def step(state: Any, tokens: Array) -> tuple[Any, Array]:
        params, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    params = jax.jit(model.init)(jax.random.key(0), batch_of(size, 0)[:, :-1])
    return step, (params, optimizer.init(params))


def train(size: Size, steps: int | None, seconds: float) -> None:
    runs = [prepare(size, fuse) for fuse in (False, True)]
    states = [state for _, state in runs]
    calls = jaxnorm.explain(runs[1][0], states[1], batch_of(size, 0))
    for step, state in runs:  # Compiles.
        jax.block_until_ready(step(state, batch_of(size, 0)))

    print(f"{'step':>6} {'stock':>8} {'fused':>8}   loss: o stock, x fused, * both")
    times: list[list[float]] = [[], []]
    losses: list[list[float]] = [[], []]
    progress, lines, begin = 0.0, 0, time.perf_counter()
    while progress < 1:
        done = len(times[0])
        tokens = jax.device_put(batch_of(size, done))
        for run, (step, _) in enumerate(runs):  # In turns, so that both meet the same machine.
            start = time.perf_counter()
            states[run], loss = jax.block_until_ready(step(states[run], tokens))
            times[run].append(time.perf_counter() - start)
            losses[run].append(float(loss))
        progress = (done + 1) / steps if steps else (time.perf_counter() - begin) / seconds
        if progress >= (lines / 15) ** 2:  # More lines at first, where the loss moves.
            print_losses(done + 1, *map(statistics.mean, losses))
            losses, lines = [[], []], lines + 1

    stock, fused = (1e3 * statistics.median(each) for each in times)
    print(f"\nstep time: stock {stock:.2f} ms, fused {fused:.2f} ms ({stock / fused:.2f}x)")
    print("\nwhat fuse found in one step:")
    found = [(c.op, str(c.shape), c.implementation, c.reason or c.fused) for c in calls]
    for (op, shape, implementation, remark), count in collections.Counter(found).items():
        print(f"{count:4} x {op:26}{shape:22}{implementation:6}{remark}")


def print_losses(step: int, stock: float, fused: float) -> None:
    marks = {round(8 * stock): "o"}
    marks[round(8 * fused)] = "*" if round(8 * fused) in marks else "x"
    curve = "".join(marks.get(column, " ") for column in range(max(marks) + 1))
    print(f"{step:6} {stock:8.3f} {fused:8.3f}   |{curve}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=50, help="for both runs together")
    parser.add_argument("--steps", type=int, help="train this many steps instead")
    arguments = parser.parse_args()
    size = CPU_SIZE if jax.default_backend() == "cpu" else GPU_SIZE
    device = jax.devices()[0].device_kind
    print(f"{size.layers} layers of width {size.width} on {device}, {len(TEXT):,} bytes of text\n")
    train(size, arguments.steps, arguments.seconds)


if __name__ == "__main__":
    main()
