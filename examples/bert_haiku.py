"""A BERT sentence encoder in Haiku, with stock layers and with jaxnorm's fused dropout norms.

Embeds padded sentences, then takes a training gradient with dropout on.
The model is sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0).
"""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from comparison import show_calls, show_difference, show_pair
from jax import Array
from pretrained import load_tokenizer, load_weights
from tokenizers import Padding

import jaxnorm
from jaxnorm.layers import haiku as fast

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, HEADS, LAYERS, EPSILON, RATE = 384, 12, 6, 1e-12, 0.1
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is taking a long nap on the couch in the living room.",
    "Interest rates rose again.",
    "The central bank has made borrowing more expensive.",
]


def drop(fused: bool, rate: float, x: Array) -> Array:
    if fused:
        return fast.dropout(hk.next_rng_key(), rate, x)
    # `hk.dropout` would draw other masks, and the gradients could not be compared.
    kept = jaxnorm.dropout_mask(x.shape, rate=rate, key=hk.next_rng_key())
    return jnp.where(kept, x / (1 - rate), 0)


def drop_add_norm(fused: bool, rate: float, x: Array, residual: Array, name: str) -> Array:
    x = hk.Linear(WIDTH, name=f"{name}_dense")(x)
    if not fused:
        norm = hk.LayerNorm(-1, True, True, EPSILON, name=f"{name}_LayerNorm")
        return norm(residual + drop(fused, rate, x))
    with hk.name_scope(f"{name}_LayerNorm"):  # Where the stock layer keeps its parameters.
        scale = hk.get_parameter("scale", [WIDTH], init=jnp.ones)
        offset = hk.get_parameter("offset", [WIDTH], init=jnp.zeros)
    key = hk.next_rng_key()
    return jaxnorm.add_layer_norm(x, residual, scale, offset, rate=rate, key=key, epsilon=EPSILON)[
        0
    ]


def attend(fused: bool, rate: float, x: Array, present: Array, name: str) -> Array:
    q, k, v = (
        hk.Linear(WIDTH, name=f"{name}_{part}")(x).reshape(*x.shape[:2], HEADS, -1)
        for part in ("query", "key", "value")
    )
    scores, scale = jnp.einsum("bqhd,bkhd->bhqk", q, k), q.shape[-1] ** -0.5
    where = present[:, None, None, :]
    if fused:
        weights = jaxnorm.softmax(scores, where=where, scale=scale)
    else:
        weights = jax.nn.softmax(scores * scale, where=where)
    return jnp.einsum("bhqk,bkhd->bqhd", drop(fused, rate, weights), v).reshape(x.shape)


@hk.transform
def encoder(fused: bool, rate: float, tokens: Array, present: Array) -> Array:
    """A unit vector for each sentence. The modules have the checkpoint's names."""
    positions = jnp.indices(tokens.shape)[1]
    x = hk.Embed(30522, WIDTH, name="embeddings_word_embeddings")(tokens)
    x += hk.Embed(512, WIDTH, name="embeddings_position_embeddings")(positions)
    x += hk.Embed(2, WIDTH, name="embeddings_token_type_embeddings")(jnp.zeros_like(tokens))
    norm = fast.LayerNorm if fused else hk.LayerNorm
    x = drop(fused, rate, norm(-1, True, True, EPSILON, name="embeddings_LayerNorm")(x))
    for layer in (f"encoder_layer_{i}" for i in range(LAYERS)):
        attended = attend(fused, rate, x, present, f"{layer}_attention_self")
        x = drop_add_norm(fused, rate, attended, x, f"{layer}_attention_output")
        hidden = hk.Linear(4 * WIDTH, name=f"{layer}_intermediate_dense")(x)
        x = drop_add_norm(fused, rate, jax.nn.gelu(hidden, False), x, f"{layer}_output")
    pooled = x.mean(1, where=present[..., None])
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def load() -> dict[str, dict[str, Array]]:
    names = {"LayerNorm": ("scale", "offset"), "embeddings": ("embeddings", "")}
    parameters: dict[str, dict[str, Array]] = {}
    for full_name, value in load_weights(MODEL).items():
        *path, kind = full_name.split(".")
        if kind in ("weight", "bias"):
            name = names.get(path[-1].rpartition("_")[2], ("w", "b"))[kind == "bias"]
            module = parameters.setdefault("_".join(path), {})
            module[name] = jnp.asarray(value.T if name == "w" else value)
    return parameters


def contrastive_loss(parameters: Any, fused: bool, tokens: Array, present: Array) -> Array:
    """Each sentence should pick its neighbour."""
    vectors = encoder.apply(parameters, jax.random.key(0), fused, RATE, tokens, present)
    return -jnp.diag(jax.nn.log_softmax(5 * vectors[::2] @ vectors[1::2].T)).mean()


def main() -> None:
    parameters, tokenizer = load(), load_tokenizer(MODEL)
    encoded = tokenizer.encode_batch(SENTENCES, padding=Padding())
    tokens = np.array([sentence.ids for sentence in encoded])
    present = np.array([sentence.attention_mask for sentence in encoded], bool)

    embed = jax.jit(encoder.apply, static_argnums=(2, 3))
    key = jax.random.key(0)
    stock, ours = (embed(parameters, key, fused, 0.0, tokens, present) for fused in (False, True))
    show_pair("similarity of the two cats", stock[0] @ stock[1], ours[0] @ ours[1])
    show_pair("similarity of cat and bank", stock[0] @ stock[3], ours[0] @ ours[3])
    show_difference("embeddings", stock, ours)
    scrambled = embed(parameters, key, True, 0.0, np.where(present, tokens, 2000), present)
    show_difference("embeddings with other padding", ours, scrambled)

    step = jax.jit(jax.value_and_grad(contrastive_loss), static_argnums=1)
    stock, ours = (step(parameters, fused, tokens, present) for fused in (False, True))
    show_pair("loss with dropout", stock[0], ours[0])
    show_difference("gradients", stock[1], ours[1])
    show_calls("the loss and its gradient", step, parameters, True, tokens, present)


if __name__ == "__main__":
    main()
