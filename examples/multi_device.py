"""Trains a small transformer data- and tensor-parallel on a mesh, and again on one device.

The mesh's axis "data" splits the batch. Its axis "model" splits the heads, the hidden layer and the
vocabulary. No jaxnorm call mentions either, and both runs draw the same dropout masks, so their
losses agree. On a machine without several accelerators, eight host devices stand in.
"""

import collections
import re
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


@jax.jit(donate_argnums=0)
def step(weights: Weights, tokens: Array, key: Array) -> tuple[Weights, Array]:
    value, gradients = jax.value_and_grad(loss)(weights, tokens, key)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients), value


def train(mesh: Mesh, batch: int) -> list[float]:
    random, losses = np.random.default_rng(0), []
    with jax.set_mesh(mesh):
        weights = {
            name: jax.device_put(random.normal(mean, spread, shape).astype(np.float32), spec)
            for name, (shape, spec, mean, spread) in WEIGHTS.items()
        }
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


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    devices = jax.devices() if jax.device_count() > 1 else jax.devices("cpu")
    rows, names, kinds = len(devices) // 2, ("data", "model"), (AxisType.Explicit,) * 2
    print(f"mesh: {rows} x 2 {devices[0].device_kind} devices")
    sharded = train(jax.make_mesh((rows, 2), names, kinds, devices=devices[: 2 * rows]), 4 * rows)
    single = train(jax.make_mesh((1, 1), names, kinds, devices=devices[:1]), 4 * rows)
    for index in (0, STEPS // 2 - 1, STEPS - 1):
        print(
            f"loss at step {index + 1}: mesh {sharded[index]:.5f}, one device {single[index]:.5f}"
        )


if __name__ == "__main__":
    main()
