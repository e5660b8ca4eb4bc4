"""A small training step that calls each family of kernels, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm

BATCH, LENGTH, WIDTH, CLASSES = 8, 16, 32, 48
NATIVE = {"implementation": "native"}


def initial():
    """The state, which a step replaces, and a batch."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    weights = {
        "scale": 1 + normal(WIDTH) / 8,
        "bias": normal(WIDTH) / 8,
        "out": normal(WIDTH, CLASSES) / 8,
    }
    state = {"weights": weights, "key": np.uint32([3, 5]), "loss": np.float32(0)}
    labels = random.integers(0, CLASSES, (BATCH, LENGTH), np.int32)
    return state, (normal(BATCH, LENGTH, WIDTH), labels)


def on_mesh(mesh, axes, state, batch):
    """The state on every device, and the batch split over `axes`, also across processes."""

    def placed(tree, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, sharding, np.asarray(a).__getitem__),
            tree,
        )

    return placed(state, P()), placed(batch, P(axes))


def loss(weights, key, x, labels):
    scale, bias = weights["scale"], weights["bias"]
    h = jaxnorm.batch_norm(x, scale, bias, activation="silu", **NATIVE)
    h = jaxnorm.group_norm(h, scale, num_groups=4, **NATIVE)
    h, total = jaxnorm.add_layer_norm(h, x, scale, bias, rate=0.1, key=key, **NATIVE)
    scores = jnp.einsum("bqw,bkw->bqk", h, h, precision="highest")
    attention = jaxnorm.softmax(scores, scale=1 / WIDTH, causal=True, **NATIVE)
    h = jnp.einsum("bqk,bkw->bqw", attention, h, precision="highest")
    h = jaxnorm.bias_act_dropout(h, bias, rate=0.1, key=~key, **NATIVE)
    h = jaxnorm.rms_norm(h + total, scale, **NATIVE)
    logits = jnp.einsum("btw,wc->btc", h, weights["out"], precision="highest")
    return jaxnorm.cross_entropy(logits, labels, **NATIVE).mean()


def step(state, batch):
    value, gradients = jax.value_and_grad(loss)(state["weights"], state["key"], *batch)
    weights = jax.tree.map(lambda w, g: w - 0.5 * g, state["weights"], gradients)
    return {"weights": weights, "key": state["key"] + np.uint32(1), "loss": value}


def losses(step, state, batch, count):
    return [float((state := step(state, batch))["loss"]) for _ in range(count)]
