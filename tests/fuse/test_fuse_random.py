"""Seeded random programs on a cube, where every axis fits. Every other one has a near miss."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing import normal
from jax import lax

SIZE = 4
SEEDS = int(os.environ.get("JAXNORM_TEST_SEEDS", 48))


class Writer:
    """Makes a program's choices. If it plants a near miss, one call of `slip` goes wrong."""

    def __init__(self, seed, planted=None):
        self.rng, self.planted, self.slips = np.random.default_rng(seed), planted, 0

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def slip(self, usual, *wrong):
        self.slips += 1
        mistake = self.pick(*wrong)
        return mistake if self.slips - 1 == self.planted else usual

    def reduction(self, axes, is_mean):
        axes = self.slip(axes, *(other for other in [(0,), (1,), (2,)] if other != axes))
        count = self.slip(SIZE ** len(axes) if is_mean else 1, 3)
        spelling = self.pick(
            lambda x: x.sum(axes, keepdims=True) / count,
            lambda x: jnp.expand_dims(x.sum(axes) * (1 / count), axes),
        )
        return self.slip(
            spelling, lambda x: x.sum(axes) / count, lambda x: lax.stop_gradient(spelling(x))
        )

    def parameter(self):
        shape = self.pick((4,), (4,), (4, 1), (4, 1, 1), (4, 1, 4), (4, 4, 4), ())
        start = self.rng.integers(64)
        return lambda w: w[start : start + int(np.prod(shape))].reshape(shape)

    def axes(self):
        return self.pick((2,), (2,), (2,), (1,), (0,), (0, 1), (1, 2), (0, 2))


def norm(writer, axes=None, kind=None):
    axes, kind = axes or writer.axes(), kind or writer.pick("rms", "one_pass", "two_passes")
    squares = writer.reduction(axes, True)
    means = [writer.reduction(axes, True) for _ in range(0 if kind == "rms" else 2)]
    square = writer.slip(writer.pick(jnp.square, lambda x: x * x, lambda x: x**2.0), jnp.abs)
    inverse = writer.slip(
        writer.pick(
            lambda v: lax.rsqrt(v + 0.1),
            lambda v: 1 / jnp.sqrt(0.1 + v),
            lambda v: (v + 0.1) ** -0.5,
        ),
        lambda v: 1 / (jnp.sqrt(v + 1e-3) + 0.1),
        lambda v: 1 / (v + 0.1),
    )
    s, sign = writer.parameter(), writer.slip(1, -1) if means else 1
    order = writer.pick(
        lambda x, m, r, w: (x - m) * r,
        lambda x, m, r, w: (x - m) * (r * s(w)),
        lambda x, m, r, w: (s(w) * (x - m)) * r,
        lambda x, m, r, w: r / s(w) * (x - m),
        lambda x, m, r, w: x * r + (s(w) - m * r) if means else x * r,
    )

    def fn(x, w, mask, labels):
        m = sign * means[0](x) if means else 0.0
        if kind == "one_pass":
            v = jnp.maximum(0, squares(square(x)) - jnp.square(means[1](x)))
        else:
            v = squares(square(x - means[1](x) if means else x))
        return order(x, m, inverse(v), w), v

    return fn


def softmax(writer):
    axes, is_log, bias = writer.axes(), writer.pick(False, False, True), writer.parameter()
    total, exp = (
        writer.reduction(axes, False),
        writer.slip(jnp.exp, jnp.exp2, lambda x: jnp.exp(x) + 1),
    )
    filler = writer.pick(-1e9, -1e30, -3.0) if not is_log else -3.0
    logits = writer.pick(
        lambda x, w, mask: x,
        lambda x, w, mask: x / 3 + bias(w),
        lambda x, w, mask: jnp.where(mask, 2 * jnp.tanh(x / 3), filler),
        lambda x, w, mask: jnp.where(mask[0], filler, x * 0.5),
    )

    def fn(x, w, mask, labels):
        x = logits(x, w, mask)
        x = x - lax.stop_gradient(x.max(axes, keepdims=True))
        v = total(exp(x))
        return x - jnp.log(v) if is_log else jnp.exp(x) / v, v

    return fn


def loss(writer):
    axis, stop = writer.slip(2, 0, 1), writer.slip(jnp.asarray, lax.stop_gradient)
    picked_axis, other = writer.slip(2, 1), writer.slip(jnp.asarray, jnp.sin)
    smoothing, cap = writer.pick(0, 0, 0.2), writer.pick(jnp.asarray, lambda x: 2 * jnp.tanh(x / 2))
    mode, is_gather = writer.pick("clip", "fill"), writer.pick(True, False)
    picks_logits = writer.pick(True, False)

    def pick(x, labels):
        if is_gather:
            indices = jnp.expand_dims(labels, picked_axis)
            return jnp.take_along_axis(x, indices, picked_axis, mode=mode).squeeze(picked_axis)
        hot = jax.nn.one_hot(labels, SIZE, axis=picked_axis)
        return (x * (hot if picks_logits else hot * (1 - smoothing) + smoothing / SIZE)).sum(2)

    def fn(x, w, mask, labels):
        x = cap(x)
        z = stop(jax.nn.logsumexp(other(x), axis))
        losses = z - pick(x, labels) if picks_logits else -pick(x - z[..., None], labels)
        return jnp.where(jnp.isnan(losses), 0, losses)[..., None], z

    return fn


def gate(writer):
    act = writer.pick(jax.nn.silu, jax.nn.gelu, jax.nn.sigmoid, lambda x: jax.nn.relu(x) ** 2)
    join, order = writer.slip(jnp.multiply, jnp.add, jnp.subtract), writer.pick(1, -1)
    halves = writer.slip(
        writer.pick(lambda x: jnp.split(x, 2, 2), lambda x: (x[..., :SIZE], x[..., SIZE:])),
        lambda x: (x[..., ::2], x[..., 1::2]),
        lambda x: (x[..., 1:5], x[..., SIZE:]),
        lambda x: jnp.unstack(x.reshape(2, SIZE, SIZE, SIZE)),
        lambda x: jnp.unstack(x.reshape(SIZE, SIZE, SIZE, 2), axis=-1),
    )
    bias = writer.pick(lambda w: 0, lambda w: w[:8], lambda w: w[:32].reshape(SIZE, 1, 8))
    rms, place = norm(writer, (2,), "rms"), writer.pick("before", "after", None)
    is_shared = writer.slip(False, True)

    def fn(x, w, *rest):
        a, up = halves(jnp.concatenate([x, jnp.cos(x)], 2) + bias(w))[::order]
        activated = act(a)
        y = join(activated, rms(up, w, *rest)[0] if place == "before" else up)
        return rms(y, w, *rest) if place == "after" else (y, activated if is_shared else w)

    return fn


def rotation(writer):
    rms, cos, sin = norm(writer, (2,), "rms"), writer.parameter(), writer.parameter()
    axis, shift = writer.slip(2, 0, 1), writer.slip(2, 1, 3)
    partner = writer.pick(
        lambda z: jnp.roll(z, shift, axis),
        lambda z: jnp.concatenate([-(cut := jnp.split(z, [shift], axis))[1], cut[0]], axis),
        lambda z: jnp.flip(z.reshape(SIZE, SIZE, 2, 2), axis + 1).reshape(z.shape),
        lambda z: jnp.stack([-z[..., 1::2], z[..., ::2]], axis + 1).reshape(z.shape),
    )
    join = writer.slip(writer.pick(jnp.add, jnp.subtract), jnp.multiply)
    other = writer.slip(jnp.asarray, lax.stop_gradient, jnp.sin)

    def fn(x, w, *rest):
        z, _ = rms(x, w, *rest)
        return join(z * cos(w), sin(w) * partner(other(z))), z

    return fn


def sandwich(writer):
    inner, outer = norm(writer, (2,), "rms"), norm(writer, (2,), "rms")
    join = writer.slip(jnp.add, jnp.subtract, lambda x, z: x + z / 2, lambda x, z: x[0] + z)

    def fn(x, *rest):
        z, _ = inner(jnp.sin(x), *rest)
        return (total := join(x, z)) + jnp.sin(outer(total, *rest)[0]), z

    return fn


def skip_path(writer):
    core, skipped = norm(writer), writer.slip(jnp.asarray, lax.stop_gradient, jnp.negative)

    def fn(x, *rest):
        y, statistic = core(x, *rest)
        return skipped(x) + jnp.sin(y), statistic

    return fn


def program(writer, cores):
    core, g, b = writer.pick(*cores)(writer), writer.parameter(), writer.parameter()
    before = writer.pick(
        lambda x, w: x,
        lambda x, w: x + jnp.cos(x),
        lambda x, w: x + g(w) * (jnp.cos(x) + b(w)),
        lambda x, w: x * 2 - g(w),
    )
    binary = [jnp.add, jnp.multiply] * 2 + [jnp.subtract, jnp.divide]
    binary += [lambda y, p: p - y, lambda y, p: y * (1 + p)]
    steps = [(writer.pick(*binary), writer.parameter()) for _ in range(writer.rng.integers(4))]
    last = writer.pick(jnp.asarray, jax.nn.relu, jax.nn.silu, jax.nn.gelu, jnp.tanh)
    shown = writer.rng.random(3) < 0.25

    def fn(x, w, mask, labels):
        x = before(x, w)
        y, statistic = bare = core(x, w, mask, labels)
        for op, parameter in steps:
            y = op(y, parameter(w))
        return last(y), [v for v, show in zip((x, bare[0], statistic), shown, strict=True) if show]

    return fn


CORES = {"sites": (norm, norm, softmax, loss), "neighbors": (gate, rotation, sandwich, skip_path)}


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("cores", CORES.values(), ids=CORES)
def test_a_random_program_keeps_its_meaning(check, cores, seed):
    rng, writer = np.random.default_rng([seed, 1]), Writer(seed)
    fn, has_near_miss = program(writer, cores), seed % 2
    if has_near_miss:
        fn = program(Writer(seed, rng.integers(writer.slips)), cores)
    mask = (rng.random((SIZE,) * 3) < 0.6) & (np.arange(SIZE) != 2)[:, None]
    labels = rng.choice(np.array([0, 1, 2, 3, -1, -100, SIZE], np.int32), (SIZE, SIZE))
    args = normal(SIZE, SIZE, SIZE, rng=rng), 1 + np.abs(normal(128, rng=rng)), mask, labels
    found = check(fn, args, None, tolerance=1e-3, floor=1.0)
    assert has_near_miss or found
