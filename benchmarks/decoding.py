"""Two decode steps in plain JAX, and the shapes of their arguments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from . import plain
from .operations import Function

Weights = dict[str, Array]
_HEAD_WIDTH = 128


def decoder(layers: list[Weights], head: Weights, x: Array) -> Array:
    """The next token's log-probabilities. A layer holds its full cache of keys and values."""
    for w in layers:
        q = (plain.rms_norm(x, w["scale"]) @ w["query"]).reshape(len(x), -1, _HEAD_WIDTH)
        scores = jnp.einsum("bhd,btd->bht", q, w["keys"]) * _HEAD_WIDTH**-0.5
        mixed = jnp.einsum("bht,btd->bhd", plain.softmax(scores), w["values"])
        y, x = plain.add_rms_norm(mixed.reshape(x.shape) @ w["out"], x, w["mlp scale"])
        x += (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]
    logits = plain.rms_norm(x, head["scale"]) @ head["matrix"]
    return jax.nn.log_softmax(logits.astype(jnp.float32))


def decoder_shapes(layers: int, width: int, rows: int, dtype: DTypeLike) -> tuple[Any, ...]:
    """The cache is as long as the model is wide, and the vocabulary 16 times that."""
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("scale", "mlp scale"), (width,)),
        **dict.fromkeys(("query", "out"), (width, width)),
        **dict.fromkeys(("keys", "values"), (rows, width, _HEAD_WIDTH)),
        **dict.fromkeys(("gate", "up"), (width, 3 * width)),
        "down": (3 * width, width),
    }
    head = _typed({"scale": (width,), "matrix": (width, 16 * width)}, dtype)
    return [_typed(shapes, dtype)] * layers, head, ShapeDtypeStruct((rows, width), dtype)


def norm_chain(add_rms_norm: Function, layers: list[Weights], x: Array) -> Array:
    """Only norms and matrix products, so that the cost of a norm's launch shows."""
    total = jnp.zeros_like(x)
    for weights in layers:
        y, total = add_rms_norm(x, total, weights["scale"])
        x = y @ weights["matrix"]
    return x


def chain_shapes(layers: int, width: int, rows: int, dtype: DTypeLike) -> tuple[Any, ...]:
    weights = _typed({"scale": (width,), "matrix": (width, width)}, dtype)
    return [weights] * layers, ShapeDtypeStruct((rows, width), dtype)


def _typed(shapes: dict[str, tuple[int, ...]], dtype: DTypeLike) -> dict[str, ShapeDtypeStruct]:
    return {
        name: ShapeDtypeStruct(shape, jnp.float32 if len(shape) == 1 else dtype)
        for name, shape in shapes.items()
    }
