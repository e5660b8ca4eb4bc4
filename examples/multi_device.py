"""Trains a small transformer data- and tensor-parallel on a mesh, and again on one device.

The mesh's axis "data" splits the batch. Its axis "model" splits the heads, the hidden layer and the
vocabulary. No jaxnorm call mentions either, and both runs draw the same dropout masks, so their
losses agree. Then the same for a model that never mentions jaxnorm, under `fuse` on an auto mesh.
On a machine without several accelerators, eight host devices stand in.
"""

import collections
import re
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from comparison import show_calls
from jax import Array
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxnorm

TEXT = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
VOCABULARY, LENGTH, WIDTH, HEADS, HEAD_WIDTH, HIDDEN = 256, 32, 64, 4, 16, 256
STEPS, LEARNING_RATE, RATE = 30, 0.5, 0.1

# Each weight's shape, its sharding, and the mean and spread of its first values.
WEIGHTS = {
    "embedding": ((VOCABULARY, WIDTH), P(), 0, 1),
    "attention_scale": ((WIDTH,), P(), 1, 0),
    "qkv": ((3, WIDTH, HEADS, HEAD_WIDTH), P(None, None, "model"), 0, 0.1),
    "attention_out": ((HEADS, HEAD_WIDTH, WIDTH), P("model"), 0, 0.1),
    "mlp_scale": ((WIDTH,), P(), 1, 0),
    "up": ((WIDTH, HIDDEN), P(None, "model"), 0, 0.1),
    "up_bias": ((HIDDEN,), P("model"), 0, 0),
    "down": ((HIDDEN, WIDTH), P("model"), 0, 0.05),
    "final_scale": ((WIDTH,), P(), 1, 0),
    "classes": ((WIDTH, VOCABULARY), P(None, "model"), 0, 0.02),
}
Weights = dict[str, Array]


def loss(weights: Weights, tokens: Array, key: Array) -> Array:
    keys, by_batch = jax.random.split(key, 3), P("data")
    x = weights["embedding"].at[tokens[:, :-1]].get(out_sharding=by_batch)

    h = jaxnorm.layer_norm(x, weights["attention_scale"])
    q, k, v = jnp.einsum("btw,nwhd->nbhtd", h, weights["qkv"])
    attention = jaxnorm.softmax(q @ k.mT, scale=HEAD_WIDTH**-0.5, causal=True)
    h = jnp.einsum("bhtd,hdw->btw", attention @ v, weights["attention_out"], out_sharding=by_batch)

    h, x = jaxnorm.add_layer_norm(h, x, weights["mlp_scale"], rate=RATE, key=keys[0])
    h = jaxnorm.bias_act_dropout(h @ weights["up"], weights["up_bias"], rate=RATE, key=keys[1])
    h = jnp.einsum("bth,hw->btw", h, weights["down"], out_sharding=by_batch)

    h, _ = jaxnorm.add_rms_norm(h, x, weights["final_scale"], rate=RATE, key=keys[2])
    return jaxnorm.cross_entropy(h @ weights["classes"], tokens[:, 1:]).mean()


def stock_loss(weights: Weights, tokens: Array, key: Array) -> Array:
    def norm(x: Array, scale: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * scale

    x = weights["embedding"][tokens[:, :-1]]
    q, k, v = jnp.einsum("btw,nwhd->nbhtd", norm(x, weights["attention_scale"]), weights["qkv"])
    attention = jax.nn.softmax(q @ k.mT * HEAD_WIDTH**-0.5, where=jnp.tri(LENGTH, dtype=bool))
    x += jnp.einsum("bhtd,hdw->btw", attention @ v, weights["attention_out"])
    h = jax.nn.gelu(norm(x, weights["mlp_scale"]) @ weights["up"] + weights["up_bias"])
    logits = norm(x + h @ weights["down"], weights["final_scale"]) @ weights["classes"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1).mean()


def with_fsdp(shape: tuple[int, ...], spec: P) -> P:
    """The axis "data" also splits a weight's hidden axis."""
    names = [*spec, *[None] * (len(shape) - len(spec))]
    names[shape.index(WIDTH)] = "data"
    return P(*names)


def train(loss: Callable[..., Array], mesh: Mesh, batch: int, fsdp: bool = False) -> list[float]:
    @jax.jit(donate_argnums=0)
    def step(weights: Weights, tokens: Array, key: Array) -> tuple[Weights, Array]:
        value, gradients = jax.value_and_grad(loss)(weights, tokens, key)
        return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients), value

    random, weights, losses = np.random.default_rng(0), {}, []
    with jax.set_mesh(mesh):
        for name, (shape, spec, mean, spread) in WEIGHTS.items():
            values = random.normal(mean, spread, shape).astype(np.float32)
            is_split = fsdp and len(shape) > 1
            weights[name] = jax.device_put(values, with_fsdp(shape, spec) if is_split else spec)
        for index in range(STEPS):
            starts = random.integers(len(TEXT) - LENGTH, size=(batch, 1))
            tokens = jax.device_put(TEXT[starts + np.arange(LENGTH + 1)], P("data"))
            weights, value = step(weights, tokens, key := jax.random.key(index))
            losses.append(float(value))
        if mesh.size > 1:
            show_calls("calls in one step", step, weights, tokens, key)
            show_collectives(step.lower(weights, tokens, key).compile().as_text() or "")
    return losses


def show_collectives(program: str) -> None:
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    counts = collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", program))
    print("collectives in one step:", ", ".join(f"{n} x {kind}" for kind, n in counts.items()))


def show_losses(sharded: list[float], single: list[float]) -> None:
    for index in (0, STEPS // 2 - 1, STEPS - 1):
        print(
            f"loss at step {index + 1}: mesh {sharded[index]:.5f}, one device {single[index]:.5f}"
        )


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    devices = jax.devices() if jax.device_count() > 1 else jax.devices("cpu")
    rows, run = len(devices) // 2, partial(train, batch=2 * len(devices))
    print(f"mesh: {rows} x 2 {devices[0].device_kind} devices")

    def mesh(kind: AxisType, *shape: int) -> Mesh:
        own = devices[: shape[0] * shape[1]]
        return jax.make_mesh(shape, ("data", "model"), (kind, kind), devices=own)

    print("\nWith jaxnorm's functions, on an explicit mesh")
    show_losses(*(run(loss, mesh(AxisType.Explicit, *shape)) for shape in ((rows, 2), (1, 1))))

    # A model this small would otherwise stay with XLA.
    fused = jaxnorm.fuse(stock_loss, implementation="native")
    single = run(stock_loss, mesh(AxisType.Auto, 1, 1))
    print("\nUnchanged under fuse, with FSDP")
    show_losses(run(fused, mesh(AxisType.Auto, 2 * rows, 1), fsdp=True), single)
    print("\nUnchanged under fuse, with FSDP and tensor and vocabulary parallelism")
    show_losses(run(fused, mesh(AxisType.Auto, rows, 2), fsdp=True), single)


if __name__ == "__main__":
    main()
