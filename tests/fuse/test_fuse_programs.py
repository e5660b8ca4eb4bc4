"""Programs as users write them, at the edges of what the rules assume."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fusing import (
    CUBE,
    LABELS,
    MASK,
    MATRIX,
    PADDED,
    W,
    X,
    assert_close,
    ln,
    mean,
    native,
    quickly,
    rms,
    with_gradients,
)
from jax import lax
from jax.experimental import checkify
from jax.nn import log_softmax, softmax

import jaxnorm


def attend(logits, mask):
    return softmax(jnp.where(mask, logits, -1e9)) @ MATRIX


def hidden(x):
    return jnp.where(np.tri(6, 8, dtype=bool), x, -1e9)


def picked(x, labels):
    return (jax.nn.one_hot(labels, 8) * log_softmax(x)).sum(-1)


LEFT_PADDED = np.arange(8) >= 3
LOSS = "cross_entropy"
PROGRAMS = {
    # The first rows see only padding, so both masks' fillers tie.
    "mask_before_a_jit": (lambda x, k: jax.jit(attend)(hidden(x), k), (X, LEFT_PADDED), "softmax"),
    "causal_but_not_square": (lambda x: softmax(hidden(x @ MATRIX)), (X,), "softmax: causal"),
    "traced_scale_of_zero": (
        lambda x, s, k: attend(x @ MATRIX * s, k),
        (X, np.zeros((), np.float32), MASK),
        "softmax: scale, where",
    ),
    "unsigned_labels": (picked, (X, PADDED.astype(np.uint8)), LOSS),
    "time_major_labels": (
        lambda x, i: picked(x, i.T),
        (CUBE, np.arange(64).reshape(8, 8) % 9),
        LOSS,
    ),
    "stopped_values": (lambda x: lax.stop_gradient(x) * lax.rsqrt(mean(x * x) + 0.1), (X,), []),
    "straight_through": (lambda x: x + lax.stop_gradient(ln(x) - x), (X,), "layer_norm"),
    "every_step_is_returned": (
        lambda x, w: (y := ln(x), z := y * w, jax.nn.silu(z)),
        (X, W),
        "layer_norm",
    ),
    "fused_twice": (
        native(lambda x, w: softmax(rms(x + x * x, w))),
        (X, W),
        ["add_rms_norm: residual, scale", "softmax"],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_meaning_stays(check, name):
    check(*PROGRAMS[name])


def test_a_row_that_a_float16_bias_masks_entirely_stays_uniform(kernels):
    bias = np.where(MASK, 0, np.finfo(np.float16).min).astype(np.float16)
    y = kernels.run(native(lambda x, bias: softmax(x + bias)), X.astype(np.float16), bias)
    np.testing.assert_array_equal(y[:, 2], 1 / 8)


def test_valid_labels_raise_no_alarm_about_nans(kernels):
    loss = native(optax.softmax_cross_entropy_with_integer_labels)
    checked = jax.jit(checkify.checkify(loss, checkify.nan_checks))
    assert kernels.watch(lambda: checked(X, LABELS))[0].get() is None


def test_float64(check, x64):
    def fn(x, w, labels):
        return picked(jax.nn.gelu(ln(x + x * x) * (1 + w)), labels)

    args = X.astype(np.float64), W.astype(np.float64), PADDED
    expected = ["add_layer_norm: residual, scale, gelu", "cross_entropy"]
    check(fn, args, expected, tolerance=1e-12)


def with_total(x, w):
    x = x + jnp.sin(x)
    return ln(x) * w, x, mean(x)


def shifted(x, shift):
    return (e := jnp.exp(x - shift)) / e.sum(-1, keepdims=True)


def by_einsum(x, w):
    return jnp.einsum("...d,d->...d", rms(x), w)


WIDE = np.tile(CUBE, 16)


@pytest.mark.parametrize(
    ("fn", "mapped", "axes"),
    [
        (with_total, WIDE[0], (None, 0)),
        (shifted, CUBE[:2, :3, :3, None], (None, 0)),
        (by_einsum, WIDE[0, 0], (1, None)),
        (with_total, WIDE[0, 0], (1, None)),
    ],
    ids=["scale", "shift", "einsum", "inner_axis"],
)
def test_a_vmap_around_a_site_that_only_pays_in_training(cpu, fn, mapped, axes):
    x = WIDE[:3, :3]  # So small that XLA keeps the forward pass, and square.
    ours, stock = (jax.jit(jax.vmap(f, axes)) for f in (jaxnorm.fuse(fn), fn))
    got = cpu.watch(lambda: quickly(partial(with_gradients, ours))(x, mapped))
    assert_close(got, quickly(partial(with_gradients, stock))(x, mapped), floor=1.0)


def test_an_inner_call_that_donates_a_sites_input(kernels):
    consume = jax.jit(lambda x: x @ MATRIX, donate_argnums=0)

    def fn(x, w):
        x = jnp.sin(x)
        y, z = ln(x), consume(x)
        return y * w, z

    assert_close(kernels.watch(lambda: native(fn)(X, W)), jax.jit(fn)(X, W))
