"""The spellings of norms, their neighbours, and what only looks like one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing import (
    BF16,
    CUBE,
    F32,
    IMAGE,
    MATRIX,
    B,
    M,
    R,
    W,
    X,
    ln,
    mean,
    native,
    primitives,
    rms,
    sites,
    var,
)
from jax import lax
from jax.lax import stop_gradient

import jaxnorm


def channels_first_groups(x, w, b):
    return ln(x.reshape(2, 2, -1)).reshape(x.shape) * w[:4, None, None] + b[:4, None, None]


def with_running_statistics(x, w, b):
    m, v = x.mean((0, 1, 2)), x.var((0, 1, 2))
    return jax.nn.relu((x - m) * (w * lax.rsqrt(v + 1e-3)) + b), 0.9 * b + m, 0.9 * w + v


def distributed(x, w, b, axis=-1, sign=-1):
    a = lax.rsqrt(var(x, axis) + 1e-3) * w
    return x * a + ((-mean(x, axis) if sign < 0 else mean(x, axis)) * a + b)


def scale_from_total(x, r):
    total = x + r
    return rms(total, total.mean((0, 1))), total


def scale_from_mean(x):
    m = x.mean((0, 1, 2))
    return (x - m) * lax.rsqrt(x.var((0, 1, 2)) + 1e-3) * jnp.cos(m)


def crossed(x, r):
    a, b = x + r, x * x + r
    return rms(a, b.mean((0, 1))), rms(b, a.mean((0, 1)))


def groups(x):
    return ln(x.reshape(2, 16, 2, 4), (1, 3)).reshape(x.shape)


RMS, LN = "rms_norm: scale", "layer_norm: scale, bias"
SPELLINGS = {
    "pow": (lambda x, w: w * x * (1e-3 + (x**2).mean(-1)[..., None]) ** -0.5, (X, W), RMS),
    "one_over": (
        lambda x: 1 / jnp.sqrt(jnp.square(x).sum(-1)[..., None] * 0.125 + 1) * x,
        (X,),
        "rms_norm",
    ),
    "l2": (lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), (X,), RMS),
    "offset": (lambda x, w: rms(x, 1 + w), (X, W), RMS),
    "of_a_product": (lambda x, r, w: rms(x * r * 2, w), (X, R, W), RMS),
    "twice": (lambda x, w: rms(rms(x, w), w), (X, W), [RMS, RMS]),
    "one_row": (rms, (W, B), RMS),
    "inner_jit": (lambda x, w: jax.jit(rms)(x) * w, (X, W), RMS),
    "einsum": (lambda x, w: jnp.einsum("...d,d->...d", rms(x), w), (X, W), RMS),
    "vmap": (jax.vmap(jax.vmap(rms, (0, None)), (0, None)), (X, W), RMS),
    "ddof": (lambda x: (x - mean(x)) * lax.rsqrt(var(x, ddof=1) + 0.1), (X,), "layer_norm: scale"),
    "standardize": (jax.nn.standardize, (X,), "layer_norm"),
    "distributed": (distributed, (X, W, B), LN),
    "distributed_batch": (
        lambda *a: distributed(*a, (0, 1, 2)),
        (IMAGE, W, B),
        "batch_norm: scale, bias",
    ),
    "inner_axis": (lambda x, w: ln(x, 1) * w[:, None], (CUBE, W), "layer_norm: scale"),
    "apart_axes": (
        lambda x: x * lax.rsqrt(mean(x * x, (0, 2))),
        (CUBE,),
        "rms_norm [through a transpose]",
    ),
    "per_sample": (lambda x, w, b, m: (ln(x) * w + b) * (1 + m) - m, (X, W, B, M), LN),
    "per_token": (lambda x, r: ln(x) * (1 + r) + r * r, (X, R), LN),
    "gelu": (lambda x: jax.nn.gelu(ln(x)), (X,), "layer_norm: gelu"),
    "gelu_erfc": (lambda x: jax.nn.gelu(ln(x), False), (X,), "layer_norm: gelu_exact"),
    "gelu_erf": (
        lambda x: (y := ln(x)) * 0.5 * (1 + lax.erf(y / 2**0.5)),
        (X,),
        "layer_norm: gelu_exact",
    ),
    "relu_vmap": (jax.vmap(lambda x: jax.nn.relu(ln(x))), (X,), "layer_norm: relu"),
    "channels_first": (channels_first_groups, (IMAGE, W, B), "group_norm: scale, bias"),
    "film": (
        lambda x, m: jax.nn.silu(groups(x) * (1 + m[:, None])),
        (IMAGE, M),
        "group_norm: scale, silu",
    ),
    "statistics": (with_running_statistics, (IMAGE, W, B), "batch_norm: scale, bias, relu"),
    "shortcut": (
        lambda x: jax.nn.relu(jnp.sin(x) + ln(x, (0, 1, 2))),
        (IMAGE,),
        "batch_norm: shortcut, relu",
    ),
    "residual": (
        lambda x, r, w: (rms(t := x + r, w), t),
        (X, R, W),
        "add_rms_norm: residual, scale",
    ),
    "gate": (
        lambda x, r, b, m: (ln(t := r + m * (x + b)), t),
        (X, R, B, M),
        "add_layer_norm: x_bias, gate, residual",
    ),
    "two_norms": (
        lambda x, r: (ln(t := r + x), rms(t)),
        (X, R),
        ["add_layer_norm: residual", "rms_norm"],
    ),
    "scale_from_total": (scale_from_total, (X, R), RMS),
    "scale_from_mean": (scale_from_mean, (IMAGE,), "batch_norm: scale"),
    "crossed": (crossed, (X, R), ["add_rms_norm: residual, scale", RMS]),
    "bias_gelu": (
        lambda x, w, b: jax.nn.gelu(x @ w + b),
        (X, MATRIX, B),
        "bias_act_dropout: bias, gelu",
    ),
}

NEAR_MISSES = {
    "epsilon_outside": (lambda x: (x - mean(x)) / (jnp.sqrt(var(x)) + 0.1), (X,), []),
    "epsilon_as_floor": (lambda x: x * lax.rsqrt(jnp.maximum(mean(x * x), 1.0)), (X,), []),
    "traced_epsilon": (
        lambda x, e: x * lax.rsqrt(mean(x * x) + e),
        (X, np.array(0.1, F32)),
        "rms_norm [epsilon is not a constant]",
    ),
    "count_of_mean": (lambda x: (x - x.sum(-1)[..., None] / 7) * lax.rsqrt(var(x) + 0.1), (X,), []),
    "mean_axis": (lambda x: (x - mean(x, 1)) * lax.rsqrt(var(x) + 0.1), (CUBE,), []),
    "keepdims": (lambda x: x * lax.rsqrt((x * x).mean(-1) + 0.1), (CUBE,), []),
    "tiled": (lambda x: x * jnp.tile(lax.rsqrt((x * x).reshape(2, 6, 2, 4).mean(-1)), 4), (X,), []),
    "stopped_variance": (lambda x: (x - mean(x)) * lax.rsqrt(stop_gradient(var(x))), (X,), []),
    "stopped_mean": (lambda x: (x - stop_gradient(mean(x))) * lax.rsqrt(var(x)), (X,), []),
    "stopped_input": (lambda x: x * lax.rsqrt(mean(stop_gradient(x) * x)), (X,), []),
    "stopped_center": (lambda x: rms(x - stop_gradient(mean(x))), (X,), "rms_norm"),
    "other_input": (lambda x, r: r * lax.rsqrt(mean(x * x) + 0.1), (X, R), []),
    "not_centered": (lambda x: x * lax.rsqrt(var(x) + 0.1), (X,), []),
    "mean_added": (lambda *a: distributed(*a, sign=1), (X, W, B), []),
    "float8": (
        lambda x: x * lax.rsqrt(mean(x.astype(jnp.float8_e4m3fn).astype(F32) ** 2)),
        (X,),
        [],
    ),
    "quick_gelu": (
        lambda x: (y := ln(x)) * jax.nn.sigmoid(1.702 * y),
        (X,),
        ["layer_norm", "gated_activation: sigmoid"],
    ),
    "maximum": (lambda x, w: jnp.maximum(ln(x) * w, 0), (X, 0 * W), "layer_norm: scale"),
    "shared_input": (lambda x: (jax.nn.silu(y := ln(x)), y), (X,), "layer_norm"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_found(check, name):
    check(*SPELLINGS[name])


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_meaning(check, name):
    check(*NEAR_MISSES[name])


def test_statistics_come_from_the_kernel():
    assert "reduce_sum" not in primitives(native(with_running_statistics), IMAGE, W, B)


def test_a_rounded_result_feeds_the_next_site(check):
    """The second site sees through the cast, and must not bring the old norm back to life."""

    def fn(x, w):
        y = rms(x.astype(F32), w).astype(BF16)
        return rms((y + jnp.sin(y)).astype(F32), w).astype(BF16)

    args = X.astype(BF16), W
    assert not {"rsqrt", "reduce_sum"} & {*primitives(native(fn), *args)}
    assert {row.dtype for row in jaxnorm.explain(native(fn), *args)} == {jnp.dtype(BF16)}
    check(fn, args, [RMS, "add_rms_norm: residual, scale"], tolerance=3e-2)


def test_a_float32_result_of_16_bit_input_is_not_rounded(kernels):
    def fn(x, w, b):
        return rms(x.astype(F32)), jax.nn.silu((x @ w).astype(F32) + b)

    args = (X * 8).round().astype(BF16), np.eye(8, dtype=BF16), B
    assert sites(fn, *args) == ["rms_norm", "bias_act_dropout: bias, silu"]
    for got, want in zip(kernels.run(native(fn), *args), fn(*args), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.usefixtures("x64")
def test_float64(check):
    args = X.astype(float), W.astype(float)
    check(lambda x, w: ln(x + x * x) * w, args, "add_layer_norm: residual, scale", tolerance=1e-12)
