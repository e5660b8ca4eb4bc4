"""DistilGPT2 in Flax NNX, with stock layers and with jaxnorm's fused functions.

Measures perplexity on Python's documentation, generates text, and fine-tunes for a few steps.
The model is Hugging Face's distilbert/distilgpt2 (Apache 2.0).
"""

from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparison import show_calls, show_pair
from flax import nnx
from jax import Array
from pretrained import load_tokenizer, load_weights

import jaxnorm

MODEL = "distilbert/distilgpt2"
WIDTH, HEADS, LAYERS, EPSILON = 768, 12, 6, 1e-5
BATCH, LENGTH, STEPS = 2, 64, 3
PROMPT, NEW_TOKENS = "Python is a programming language that", 10


def add_norm(fused: bool, norm: Any, branch: Array, stream: Array) -> tuple[Array, Array]:
    """Adds a branch to the residual stream. Returns the next branch's input, and the stream."""
    if fused:
        scale, bias = norm.scale[...], norm.bias[...]
        return jaxnorm.add_layer_norm(branch, stream, scale, bias, epsilon=norm.epsilon)
    stream = stream + branch
    return norm(stream), stream


def attend(fused: bool, qkv: Array) -> Array:
    q, k, v = jnp.unstack(qkv.reshape(*qkv.shape[:2], 3, HEADS, -1), axis=2)
    scores, scale = jnp.einsum("bqhd,bkhd->bhqk", q, k), q.shape[-1] ** -0.5
    if fused:
        weights = jaxnorm.softmax(scores, scale=scale, causal=True)
    else:
        weights = jax.nn.softmax(scores * scale, where=jnp.tri(q.shape[1], dtype=bool))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*qkv.shape[:2], WIDTH)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs * WIDTH, outputs * WIDTH, rngs=rngs)

        self.ln_1 = nnx.LayerNorm(WIDTH, epsilon=EPSILON, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(WIDTH, epsilon=EPSILON, rngs=rngs)
        self.attn = nnx.Dict(c_attn=linear(1, 3), c_proj=linear(1, 1))
        self.mlp = nnx.Dict(c_fc=linear(1, 4), c_proj=linear(4, 1))

    def __call__(self, fused: bool, branch: Array, stream: Array) -> tuple[Array, Array]:
        x, stream = add_norm(fused, self.ln_1, branch, stream)
        branch = self.attn["c_proj"](attend(fused, self.attn["c_attn"](x)))
        x, stream = add_norm(fused, self.ln_2, branch, stream)
        return self.mlp["c_proj"](jax.nn.gelu(self.mlp["c_fc"](x))), stream


class GPT2(nnx.Module):
    """The attributes have the checkpoint's names."""

    def __init__(self, fused: bool, rngs: nnx.Rngs) -> None:
        self.fused = fused
        self.wte, self.wpe = nnx.Embed(50257, WIDTH, rngs=rngs), nnx.Embed(1024, WIDTH, rngs=rngs)
        self.h = nnx.List(Block(rngs) for _ in range(LAYERS))
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=EPSILON, rngs=rngs)

    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        """The last norm's result, and the largest value in the residual stream."""
        branch, stream = self.wte(tokens), self.wpe(jnp.indices(tokens.shape)[1])
        peak = jnp.zeros(())
        for block in self.h:
            branch, stream = block(self.fused, branch, stream)
            peak = jnp.maximum(peak, jnp.abs(stream).max())
        return add_norm(self.fused, self.ln_f, branch, stream)[0], peak


def load(fused: bool, weights: dict[str, np.ndarray]) -> GPT2:
    graph, state = nnx.split(nnx.eval_shape(lambda: GPT2(fused, nnx.Rngs(0))))
    for (*path, kind), parameter in nnx.to_flat_state(state):
        name = ".".join(map(str, ["transformer", *path, "bias" if kind == "bias" else "weight"]))
        parameter.set_value(jnp.asarray(weights[name]))
    return nnx.merge(graph, state)


@nnx.jit
def loss_and_peak(model: GPT2, tokens: Array) -> tuple[Array, Array]:
    x, peak = model(tokens[:, :-1])
    stock = optax.softmax_cross_entropy_with_integer_labels
    cross_entropy = jaxnorm.cross_entropy if model.fused else stock
    return cross_entropy(model.wte.attend(x), tokens[:, 1:]).mean(), peak


@nnx.jit
def next_token(model: GPT2, tokens: Array, position: int) -> Array:
    return model.wte.attend(model(tokens[None])[0][0, position - 1]).argmax()


def generate(model: GPT2, prompt: list[int]) -> list[int]:
    tokens = np.pad(prompt, (0, NEW_TOKENS))  # The causal mask hides the padding.
    for position in range(len(prompt), len(tokens)):
        tokens[position] = next_token(model, jnp.array(tokens), position)
    return tokens.tolist()


@nnx.jit
def train_step(model: GPT2, optimizer: nnx.Optimizer, tokens: Array) -> Array:
    (loss, _), gradients = nnx.value_and_grad(loss_and_peak, has_aux=True)(model, tokens)
    optimizer.update(model, gradients)
    return loss


def measure(model: GPT2, batches: np.ndarray) -> dict[str, Array]:
    held_out, *training = batches
    loss, peak = loss_and_peak(model, held_out)
    numbers = {"perplexity": jnp.exp(loss), "largest value in the residual stream": peak}
    optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)
    for step, batch in enumerate(training, 1):
        numbers[f"loss at step {step}"] = train_step(model, optimizer, batch)
    return numbers | {"perplexity after tuning": jnp.exp(loss_and_peak(model, held_out)[0])}


def main() -> None:
    weights, tokenizer = load_weights(MODEL), load_tokenizer(MODEL)
    tokens = np.array(tokenizer.encode(" ".join(topics["objects"].split())).ids)
    batches = tokens[: (1 + STEPS) * BATCH * (LENGTH + 1)].reshape(1 + STEPS, BATCH, LENGTH + 1)

    numbers = []
    for name in ("stock", "jaxnorm"):
        model = load(name == "jaxnorm", weights)
        print(f"{name} writes: {tokenizer.decode(generate(model, tokenizer.encode(PROMPT).ids))!r}")
        numbers.append(measure(model, batches))
    for label in numbers[0]:
        show_pair(label, numbers[0][label], numbers[1][label])
    show_calls(
        "the loss and its gradient", nnx.grad(loss_and_peak, has_aux=True), model, batches[0]
    )


if __name__ == "__main__":
    main()
