"""With `dropout=True`, a program gives what it would with `dropout_mask` in place of its mask."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from fusing import MATRIX, B, R, X, ln, rms, sites
from jax import lax
from jax.random import bernoulli, uniform

import jaxnorm

KEY = jax.random.key(0)


def drop(x, key):
    return jnp.where(bernoulli(key, 0.75, x.shape), x / 0.75, 0)


def ours(x, key):
    return jnp.where(
        jaxnorm.dropout_mask(x.shape, rate=0.25, key=key, implementation="xla"), x / 0.75, 0
    )


def product(x, key):
    return bernoulli(key, 0.75, x.shape) * x / 0.75


def scaled_mask(x, key):
    return x * ((uniform(key, x.shape) >= 0.25) / 0.75)


def in_a_rematerialized_loop(drop, x, r, b, key):
    step = jax.checkpoint(lambda c, key: (rms(c + drop(jnp.sin(c), key)), None))
    return lax.scan(step, x, jax.random.key_data(jax.random.split(key, 2)))[0]


PLACES = {
    "alone": (lambda drop, x, r, b, k: drop(2 * x, k), "dropout"),
    "residual": (
        lambda drop, x, r, b, k: r + drop(x + b, k),
        "dropout_add: x_bias, dropout, residual",
    ),
    "norm": (
        lambda drop, x, r, b, k: (ln(t := drop(x, k) + r), t),
        "add_layer_norm: dropout, residual",
    ),
    "after_a_norm": (lambda drop, x, r, b, k: drop(ln(x), k), ["layer_norm", "dropout"]),
    "activation": (
        lambda drop, x, r, b, k: drop(jax.nn.relu(x @ MATRIX + b), k),
        "bias_act_dropout: dropout, bias, relu",
    ),
    "vmap": (lambda drop, x, r, b, k: r + jax.vmap(drop)(x, jax.random.split(k)), "dropout"),
    "loop": (in_a_rematerialized_loop, "add_rms_norm: dropout, residual"),
}


@pytest.mark.parametrize(
    ("place", "spelling"),
    [*((place, drop) for place in PLACES), ("norm", product), ("activation", scaled_mask)],
)
def test_dropout_joins_its_neighbors(check, place, spelling):
    (fn, expected), args = PLACES[place], (X, R, B, KEY)
    check(partial(fn, spelling), args, expected, reference=partial(fn, ours), dropout=True)


def test_dropout_stays_unless_it_is_asked_for(check):
    check(partial(PLACES["norm"][0], drop), (X, R, B, KEY), "add_layer_norm: residual")


@jax.checkpoint
def drop_and_return_key(x, key):
    return drop(x, own := jax.random.fold_in(key, 1)), own


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k: (jnp.where(keep := bernoulli(k, 0.75, x.shape), x / 0.75, 0), keep * x),
        lambda x, k: (drop(x, k), bernoulli(k, 0.75, x.shape) * x),
        lambda x, k: (drop(x, raw := jax.random.key_data(k)), bernoulli(raw, 0.75, x.shape) * x),
        lambda x, k: (jax.checkpoint(jax.checkpoint(drop))(x, k), bernoulli(k, 0.75, x.shape)),
        lambda x, k: drop(*drop_and_return_key(x, k)),
        lambda x, k: jnp.where(bernoulli(k, 0.75, x.shape), x / 0.7, 0),
        lambda x, k: jnp.where(bernoulli(k, 0.75, x.shape), x / 0.75, 1),
        lambda x, k: jnp.where(bernoulli(k, 0.75, (2, 1, 1)), x / 0.75, 0),
    ],
    ids=[
        "shared_mask",
        "shared_key",
        "shared_raw_key",
        "key_in_a_body",
        "key_from_a_body",
        "scale",
        "filler",
        "broadcast",
    ],
)
def test_what_is_not_plain_dropout_stays(fn):
    assert sites(fn, X, KEY, dropout=True) == []
