"""Fine-tunes DistilGPT2 without ever storing its logits, and prints the memory that this saves.

The model is Hugging Face's distilbert/distilgpt2 (Apache 2.0). Both runs differ only in the loss.
"""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparison import show_pair
from flax import nnx
from gpt2_nnx import GPT2, MODEL, load
from jax import Array
from pretrained import load_tokenizer, load_weights

import jaxnorm

BATCH, LENGTH, STEPS, LEARNING_RATE = 8, 128, 2, 1e-3
PROMPT, IGNORED = 16, -100  # As in instruction tuning, the first tokens count for nothing.
Head = Callable[[Array, Array, Array], Array]


def stock_head(x: Array, table: Array, labels: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ table.T, jnp.maximum(labels, 0))
    return losses.mean(where=labels != IGNORED)


def our_head(x: Array, table: Array, labels: Array) -> Array:
    # The default chunk suits thousands of tokens.
    return jaxnorm.linear_cross_entropy(
        x, table, labels, class_axis=0, ignore_index=IGNORED, chunk_size=128
    )


def fine_tune(head: Head, model: GPT2, batch: np.ndarray) -> dict[str, float]:
    graph, state = nnx.split(model)

    def loss(state: nnx.State, tokens: Array) -> Array:
        model = nnx.merge(graph, state)
        labels = tokens[:, 1:].at[:, :PROMPT].set(IGNORED)
        return head(model(tokens[:, :-1])[0], model.wte.embedding[...], labels)

    @jax.jit(donate_argnums=0)
    def step(state: nnx.State, tokens: Array) -> tuple[nnx.State, Array]:
        value, gradients = jax.value_and_grad(loss)(state, tokens)
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, state, gradients), value

    compiled = step.lower(state, batch).compile()
    memory: Any = compiled.memory_analysis()
    numbers = {"temporary MiB": memory.temp_size_in_bytes / 2**20}
    for index in range(1, STEPS + 1):
        state, numbers[f"loss at step {index}"] = compiled(state, batch)
    return numbers


def main() -> None:
    weights, tokenizer = load_weights(MODEL), load_tokenizer(MODEL)
    tokens = np.array(tokenizer.encode(" ".join(topics["types"].split())).ids)
    batch = tokens[: BATCH * (LENGTH + 1)].reshape(BATCH, LENGTH + 1)
    stock, ours = (fine_tune(head, load(False, weights), batch) for head in (stock_head, our_head))
    for label in stock:
        show_pair(label, stock[label], ours[label])
    print(f"saved: {stock['temporary MiB'] - ours['temporary MiB']:.0f} MiB")


if __name__ == "__main__":
    main()
