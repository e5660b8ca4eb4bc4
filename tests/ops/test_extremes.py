"""Seeded draws of shapes beside every change of plan, with extreme values in single rows.

`JAXNORM_TEST_SEEDS=200` runs them for longer. A *row* is whatever values share statistics. Each
function gets the same matrix of rows, laid out as it needs.
"""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    DTYPES,
    F64,
    assert_within,
    each,
    gradient_bound,
    normal,
    real_type,
    result_bound,
    threshold_widths,
)

import jaxnorm

SEEDS = each("seed", range(int(os.environ.get("JAXNORM_TEST_SEEDS", len(DTYPES)))))
WIDE = np.longdouble
# Beside `threshold_widths`: a thread for each row, quads, planes, and one part of a channel.
SHORT_EDGES = [4, 8, 16, 24, 32, 64, 128, 256, 384]
SCALE = 2**-7  # Small enough for a huge row's factor to underflow.


class Draw:
    def __init__(self, backend, seed, longest):
        self.random, self.dtype = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)]
        if self.dtype == F64 and np.finfo(WIDE).max <= np.finfo(F64).max:
            pytest.skip("needs a type with more range than float64")
        self.real, self._longest = real_type(self.dtype), longest
        self._short = [edge + step for edge in SHORT_EDGES for step in (-1, 0, 1)]
        self._long = threshold_widths(backend)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def rows(self):
        """One of each kind, in any order, and ordinary ones."""
        long = [width for width in self._long if width <= self._longest]
        width, most = self.pick(self.pick([self._short, long])), WIDE(jnp.finfo(self.dtype).max)
        noise = partial(self.random.standard_normal, width)
        uniform = partial(self.random.uniform, size=width)

        def with_values(*values):
            row = noise().astype(WIDE)
            row[self.random.choice(width, len(values), replace=False)] = values
            return row

        planted = [[most], [-most], [most, -most], [np.inf], [-np.inf], [np.inf, -np.inf], [np.nan]]
        rows = [with_values(*values) for values in (*planted, [], [], [most, -np.inf])]
        rows += [np.full(width, value) for value in (most, -most, most / 33, 1234.5, 0)]
        rows += [uniform(-1, 1) * most, uniform(0.99, 1) * most, noise() * np.sqrt(most)]
        rows += [np.sign(noise() + 1) * most, np.where(noise() > 0, -most, noise())]
        with np.errstate(all="ignore"):
            return self.random.permutation(np.stack(rows)).astype(F64).astype(self.dtype)

    def factor(self, width):
        return self.pick([size for size in (1, 2, 3, 4, 5, 8) if width % size == 0])


def close(got, want, bound, axes, terms=0.0, *, name):
    """What the type cannot hold may be infinite."""
    most = WIDE(jnp.finfo(got.dtype).max)
    beyond = np.isfinite(want) & (np.abs(want) > most * (1 - bound))
    rounded = np.where(beyond, np.clip(want, -most, most), want)
    got = np.where(beyond & np.isinf(got), rounded.astype(F64).astype(got.dtype), got)
    assert_within(got, rounded, bound, axes, terms, name)


class Moments:
    def __init__(self, rows, centered=True):
        self.rows = rows.astype(F64).astype(WIDE)
        self.mean = self.average(self.rows)
        self.centred = self.rows - self.mean if centered else self.rows
        if centered:
            self.centred = self.centred - self.average(self.centred)
        self.var = self.average(self.centred**2)
        self.std = np.sqrt(self.var)

    def average(self, array):
        return array.mean(1, keepdims=True)


def each_drawn(backend, calls):
    """Each call is a function, its arrays, and a check of its results. They share one program."""
    functions, arrays, checks = zip(*calls, strict=True)
    results = backend.run(
        lambda arrays: [f(*a) for f, a in zip(functions, arrays, strict=True)], arrays
    )
    for check, given, outcome in zip(checks, arrays, results, strict=True):
        try:
            with np.errstate(all="ignore"):
                check(*outcome)
        except AssertionError as error:
            error.add_note(f"{check.__doc__}, on rows {given[0].shape} of {given[0].dtype}")
            raise


def norms_of(draw, rows):
    """By name: each maps rows to their norm, in the same layout, and to their statistics."""
    (count, width), part = rows.shape, draw.factor(rows.shape[1])

    def scale(size):
        return jnp.full(size, SCALE, draw.real)

    def laid_out(function, shape, order, **options):
        def norm(rows, **keywords):
            x = rows.reshape(shape).transpose(order)
            flat = x.reshape(options.get("merged", x.shape))
            size = flat.shape[options.get("axis", options.get("channel_axis", -1))]
            own = {name: value for name, value in options.items() if name != "merged"}
            y, stats = function(flat, scale(size), **own, **keywords)
            return y.reshape(x.shape).transpose(np.argsort(order)).reshape(rows.shape), stats

        return norm

    def added(function):
        def norm(rows, **keywords):
            y, _, stats = function(rows, jnp.zeros_like(rows), scale(width), **keywords)
            return y, stats

        return norm

    rest, pairs = width // part, count // 2
    return {
        "layer_norm": laid_out(jaxnorm.layer_norm, (count, width), (0, 1)),
        "rms_norm": laid_out(jaxnorm.rms_norm, (count, width), (0, 1)),
        "add_layer_norm": added(jaxnorm.add_layer_norm),
        "add_rms_norm": added(jaxnorm.add_rms_norm),
        "inner layer_norm": laid_out(jaxnorm.layer_norm, (count, width), (1, 0), axis=0),
        "inner rms_norm": laid_out(jaxnorm.rms_norm, (count, width), (1, 0), axis=0),
        "instance_norm": laid_out(jaxnorm.instance_norm, (2, pairs, width), (0, 2, 1)),
        "batch_norm": laid_out(jaxnorm.batch_norm, (count, width), (1, 0)),
        "planar batch_norm": laid_out(
            jaxnorm.batch_norm, (count, part, rest), (1, 0, 2), channel_axis=1
        ),
        "split batch_norm": laid_out(
            jaxnorm.batch_norm, (count, part, rest), (2, 0, 1), channel_axis=1
        ),
        "group_norm": laid_out(
            jaxnorm.group_norm,
            (2, pairs, rest, part),
            (0, 2, 1, 3),
            merged=(2, rest, -1),
            num_groups=pairs,
        ),
        "planar group_norm": laid_out(
            jaxnorm.group_norm, (2, pairs * part, rest), (0, 1, 2), channel_axis=1, num_groups=pairs
        ),
    }


def longest_row(backend, seed):
    """The first seeds, which CI runs, stop after the first rows that take several tiles."""
    return 13000 if seed < len(DTYPES) and backend.name != "cuda" else 2**20


@SEEDS
def test_norms(backend, seed):
    draw = Draw(backend, seed, longest_row(backend, seed))

    def call(name):
        rows = draw.rows()
        norm, dy = (
            backend.bind(norms_of(draw, rows)[name]),
            normal(rows.shape, draw.dtype, 1, std=64),
        )

        def run(rows, dy):
            y, pull_back, stats = jax.vjp(partial(norm, return_stats=True), rows, has_aux=True)
            return y, *pull_back(dy), stats

        def check(y, dx, stats):
            centered = "rms" not in name
            want, bound = Moments(rows, centered), result_bound(draw.real)
            rstd = 1 / np.sqrt(want.var + 1e-5)
            normalised, g = want.centred * rstd, dy.astype(F64) * SCALE
            close(y, normalised * SCALE, result_bound(draw.dtype), 1, name="y")
            close(stats.var.reshape(-1, 1), want.var, bound, (), name="var")
            if centered:
                close(
                    stats.mean.reshape(-1, 1),
                    want.mean,
                    bound,
                    (),
                    np.nan_to_num(want.std),
                    name="mean",
                )
            slope = g - normalised * want.average(g * normalised) - want.average(g) * centered
            close(dx, slope * rstd, gradient_bound(draw.dtype), 1, np.abs(g * rstd), name="dx")

        check.__doc__ = name
        return run, (rows, dy), check

    names = [*norms_of(draw, np.empty((2, 1)))]
    each_drawn(
        backend, map(call, names if backend.name != "xla" else draw.random.permutation(names)[:4])
    )


@SEEDS
def test_moments(backend, seed):
    draw = Draw(backend, seed, longest_row(backend, seed))

    def call(order):
        rows = draw.rows()
        count, width = rows.shape
        part = draw.factor(width)
        axes = tuple(place for place, axis in enumerate(order) if axis)

        def of_rows(function, rows):
            x = rows.reshape(count, part, -1).transpose(order)
            return backend.bind(function)(x, axes, dtype=draw.real)

        def run(rows):
            var, mean = of_rows(jaxnorm.var_mean, rows)
            functions = [
                lambda rows: of_rows(jaxnorm.var_mean, rows)[0].sum() / 4,
                lambda rows: of_rows(jaxnorm.var_mean, rows)[1].sum(),
                lambda rows: of_rows(jaxnorm.std, rows).sum(),
            ]
            results = var, mean, of_rows(jaxnorm.mean, rows), of_rows(jaxnorm.std, rows)
            return [r[:, None] for r in results], [jax.grad(f)(rows) for f in functions]

        def check(results, gradients):
            want, bound = Moments(rows), result_bound(draw.real)
            close(results[0], want.var, bound, (), name="var")
            for mean in results[1:3]:
                close(mean, want.mean, bound, (), np.nan_to_num(want.std), name="mean")
            close(results[3], want.std, bound, (), name="std")
            of_std = np.where(want.std == 0, 0, want.centred / want.std)
            slopes = {"var": want.centred / 2, "mean": np.ones(rows.shape), "std": of_std}
            for got, (name, slope) in zip(gradients, slopes.items(), strict=True):
                close(got, slope / width, gradient_bound(draw.dtype), 1, name=f"dx of {name}")

        check.__doc__ = f"moments over {axes} of {part} parts"
        return run, (rows,), check

    each_drawn(backend, map(call, [(0, 1, 2), (1, 2, 0), (1, 0, 2), (2, 0, 1)]))


@SEEDS
def test_softmax_and_losses(backend, seed):
    draw = Draw(backend, seed, longest_row(backend, seed))

    def log_probabilities(rows):
        below = rows.astype(F64).astype(WIDE)
        below = below - below.max(1, keepdims=True)
        return below - np.log(np.exp(below).sum(1, keepdims=True))

    def softmax(name, axis):
        rows, function = draw.rows(), backend.bind(getattr(jaxnorm, name))
        dy = normal(rows.shape, draw.dtype, 1)

        def run(rows, dy):
            y, pull_back = jax.vjp(lambda m: function(m.T, 0).T if axis == 0 else function(m), rows)
            return y, *pull_back(dy)

        def check(y, dx):
            logs, is_log = log_probabilities(rows), name == "log_softmax"
            p = np.exp(logs)
            close(y, logs if is_log else p, result_bound(draw.dtype), 1, float(is_log), name="y")
            d = dy.astype(F64) * (1 if is_log else p)
            spread = p * d.sum(1, keepdims=True)
            terms = np.nan_to_num(np.abs(d) + np.abs(spread))
            close(dx, d - spread, gradient_bound(draw.dtype), 1, terms, name="dx")

        check.__doc__ = f"{name} over axis {axis}"
        return run, (rows, dy), check

    def loss(smoothing):
        rows, function = draw.rows(), backend.bind(jaxnorm.cross_entropy)
        labels = draw.random.integers(rows.shape[1], size=len(rows), dtype=np.int32)
        dloss = (draw.random.random(len(rows)) < 0.7).astype(draw.real)

        def run(rows, labels, dloss):
            losses, pull_back = jax.vjp(
                lambda z: function(z, labels, label_smoothing=smoothing), rows
            )
            return losses, *pull_back(dloss)

        def check(losses, dlogits):
            logs, is_label = log_probabilities(rows), np.arange(rows.shape[1]) == labels[:, None]
            target = is_label * (1 - smoothing) + smoothing / rows.shape[1]
            want = -np.where(target > 0, target * logs, 0).sum(1)
            close(losses, want, result_bound(draw.real), (), 1, name="loss")
            slope = np.where(dloss[:, None] == 0, 0, np.exp(logs) - target)
            close(dlogits, slope, gradient_bound(draw.dtype), 1, target, name="dlogits")

        check.__doc__ = f"cross_entropy with smoothing {smoothing}"
        return run, (rows, labels, dloss), check

    calls = [softmax(name, axis) for name in ("softmax", "log_softmax") for axis in (0, 1)]
    each_drawn(backend, [*calls, loss(0.0), loss(0.75)])
