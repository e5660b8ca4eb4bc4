"""Blocks of five real models and a decoder, each on jaxnorm and on plain JAX."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxnorm

from . import plain
from .operations import Function
from .plain import GROUPS, RATE
from .timing import on_gpu

Weights = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Norms:
    """What the models take from jaxnorm, or else from plain JAX."""

    rms_norm: Function
    add_rms_norm: Function
    dropout_add_layer_norm: Function
    bias_gelu: Function
    group_norm_silu: Function
    batch_norm_relu: Function


OURS = Norms(
    jaxnorm.rms_norm,
    jaxnorm.add_rms_norm,
    lambda x, residual, x_bias, scale, bias, key: jaxnorm.add_layer_norm(
        x, residual, scale, bias, x_bias=x_bias, rate=RATE, key=key
    )[0],
    jaxnorm.bias_act_dropout,
    partial(jaxnorm.group_norm, num_groups=GROUPS, activation="silu"),
    partial(jaxnorm.batch_norm, activation="relu"),
)


def plain_norms(one_pass: bool = True, generator: str = "threefry2x32") -> Norms:
    return Norms(
        plain.rms_norm,
        plain.add_rms_norm,
        partial(plain.dropout_add_layer_norm, one_pass=one_pass, generator=generator),
        lambda x, bias: jax.nn.gelu(x + bias.astype(x.dtype)),
        partial(plain.group_norm_silu, one_pass=one_pass),
        partial(plain.batch_norm_relu, one_pass=one_pass),
    )


def _attention(q: Array, k: Array, v: Array, causal: bool) -> Array:
    fused = on_gpu() and q.dtype.itemsize == 2
    heads = jax.nn.dot_product_attention(
        q, k, v, is_causal=causal, implementation="cudnn" if fused else None
    )
    return heads.reshape(*heads.shape[:2], -1)


def _project_heads(x: Array, weights: Weights, head_width: int) -> list[Array]:
    return [(x @ weights[name]).reshape(*x.shape[:2], -1, head_width) for name in "qkv"]


def _convolve(x: Array, kernel: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _affine(weights: Weights, index: int) -> tuple[Array, Array]:
    return weights[f"scale {index}"], weights[f"bias {index}"]


def _affine_shapes(*widths: int) -> Shapes:
    return {f"{name} {i}": (w,) for i, w in enumerate(widths) for name in ("scale", "bias")}


def _bert(ops: Norms, w: Weights, x: Array, key: Array) -> Array:
    first, second = jax.random.split(key)
    q, k, v = _project_heads(x, w, 64)
    mixed = _attention(q, k, v, causal=False) @ w["o"]
    x = ops.dropout_add_layer_norm(mixed, x, w["o bias"], *_affine(w, 0), first)
    hidden = ops.bias_gelu(x @ w["up"], w["up bias"]) @ w["down"]
    return ops.dropout_add_layer_norm(hidden, x, w["down bias"], *_affine(w, 1), second)


def _bert_shapes(width: int) -> Shapes:
    square: Shapes = dict.fromkeys("qkvo", (width, width))
    mlp = {"up": (width, 4 * width), "up bias": (4 * width,), "down": (4 * width, width)}
    return square | mlp | {"o bias": (width,), "down bias": (width,)} | _affine_shapes(width, width)


def _llama(ops: Norms, w: Weights, x: Array, key: Array) -> Array:
    q, k, v = _project_heads(ops.rms_norm(x, w["scale 0"]), w, 128)
    q, k = ops.rms_norm(q, w["scale q"]), ops.rms_norm(k, w["scale k"])
    y, x = ops.add_rms_norm(_attention(q, k, v, causal=True) @ w["o"], x, w["scale 1"])
    return x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]


def _llama_shapes(width: int) -> Shapes:
    square: Shapes = dict.fromkeys("qkvo", (width, width))
    mlp = {"gate": (width, 3 * width), "up": (width, 3 * width), "down": (3 * width, width)}
    scales = {"scale 0": (width,), "scale 1": (width,), "scale q": (128,), "scale k": (128,)}
    return square | mlp | scales


def _diffusion(ops: Norms, w: Weights, x: Array, key: Array) -> Array:
    y = x
    for i in range(2):
        y = _convolve(ops.group_norm_silu(y, *_affine(w, i)), w[f"kernel {i}"])
    return x + y


def _diffusion_shapes(width: int) -> Shapes:
    kernels: Shapes = {f"kernel {i}": (3, 3, width, width) for i in range(2)}
    return kernels | _affine_shapes(width, width)


def _bottleneck(ops: Norms, w: Weights, x: Array, key: Array) -> Array:
    y = x
    for i, shortcut in enumerate((None, None, x)):
        y = ops.batch_norm_relu(_convolve(y, w[f"kernel {i}"]), *_affine(w, i), shortcut=shortcut)
    return y


def _bottleneck_shapes(width: int) -> Shapes:
    inner = width // 4
    sizes = [(1, 1, width, inner), (3, 3, inner, inner), (1, 1, inner, width)]
    kernels: Shapes = {f"kernel {i}": size for i, size in enumerate(sizes)}
    return kernels | _affine_shapes(inner, inner, width)


@dataclasses.dataclass(frozen=True)
class Model:
    block: Callable[[Norms, Weights, Array, Array], Array]
    shapes: Callable[[int], Shapes]
    input_shape: tuple[int, ...]
    plain_forms: tuple[Norms, ...]

    def loss(self, ops: Norms, blocks: list[Weights], x: Array, key: Array) -> Array:
        for weights, own_key in zip(blocks, jax.random.split(key, len(blocks)), strict=True):
            x = self.block(ops, weights, x, own_key)
        return jnp.mean(jnp.square(x.astype(jnp.float32)))


_VARIANCES = (plain_norms(one_pass=True), plain_norms(one_pass=False))
MODELS = {
    "BERT": Model(
        _bert,
        _bert_shapes,
        (64, 512, 768),
        (*_VARIANCES, plain_norms(True, "rbg"), plain_norms(False, "rbg")),
    ),
    "Llama": Model(_llama, _llama_shapes, (8, 2048, 2048), _VARIANCES[:1]),
    "UNet": Model(_diffusion, _diffusion_shapes, (32, 64, 64, 320), _VARIANCES),
    "VAE": Model(_diffusion, _diffusion_shapes, (8, 256, 256, 128), _VARIANCES),
    "ResNet": Model(_bottleneck, _bottleneck_shapes, (128, 56, 56, 256), _VARIANCES),
}


def decode(ops: Norms, layers: list[Weights], x: Array) -> Array:
    total = jnp.zeros_like(x)
    for weights in layers:
        y, total = ops.add_rms_norm(x, total, weights["scale"])
        x = y @ weights["matrix"]
    return x


def draw_weights(shapes: Shapes, dtype: Any, seed: int) -> Weights:
    """Matrices and kernels have `dtype`. Vectors are float32."""

    def draw(index: int, name: str, shape: tuple[int, ...]) -> Array:
        noise = jax.random.normal(jax.random.key(100 * seed + index, impl="rbg"), shape)
        if len(shape) == 1:
            return 0.1 * noise + float(name.startswith("scale"))
        return (noise / math.sqrt(math.prod(shape[:-1]))).astype(dtype)

    return {name: draw(i, name, shape) for i, (name, shape) in enumerate(shapes.items())}
