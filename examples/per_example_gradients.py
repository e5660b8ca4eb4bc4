"""Per-example gradients with `vmap`, clipped as in private training, on an unchanged Linen model.

`accelerate` moves its norms to jaxnorm. One backward call gives every example's own gradients.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from comparison import show_calls, show_difference, show_pair
from jax import Array

import jaxnorm

BATCH, LENGTH, WIDTH, CLASSES, CLIP = 16, 12, 64, 10, 1.0
MODEL = nn.Sequential([nn.Dense(WIDTH), nn.LayerNorm(), nn.gelu, nn.RMSNorm(), nn.Dense(CLASSES)])


def loss(variables: Any, sequence: Array, label: Array) -> Array:
    logits: Any = MODEL.apply(variables, sequence)
    return -jax.nn.log_softmax(logits.mean(0))[label]


@jax.jit
def clipped_gradients(variables: Any, sequences: Array, labels: Array) -> tuple[Any, Array]:
    """Each example's gradient, scaled down to the length `CLIP`, and its length before that."""

    def one(sequence: Array, label: Array) -> tuple[Any, Array]:
        gradient = jax.grad(loss)(variables, sequence, label)
        length = optax.tree.norm(gradient)
        return optax.tree.scale(jnp.minimum(1, CLIP / length), gradient), length

    return jax.vmap(one)(sequences, labels)


def main() -> None:
    sequences = jax.random.normal(jax.random.key(0), (BATCH, LENGTH, WIDTH))
    batch = sequences, jnp.arange(BATCH) % CLASSES
    variables = MODEL.init(jax.random.key(1), sequences[0])

    stock, stock_lengths = clipped_gradients(variables, *batch)
    with jaxnorm.accelerate():
        ours, our_lengths = clipped_gradients(variables, *batch)
        show_calls(f"{BATCH} gradients", clipped_gradients, variables, *batch)
    show_pair("longest gradient", stock_lengths.max(), our_lengths.max())
    show_difference("clipped gradients", stock, ours)


if __name__ == "__main__":
    main()
