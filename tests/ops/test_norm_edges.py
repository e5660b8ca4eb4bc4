"""The inputs on which norms usually fail."""

from functools import partial

import jax
import numpy as np
from harness import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    assert_same_bits,
    assert_within,
    each,
    gradient_bound,
    normal,
    result_bound,
    wide,
)
from oracle_norm import Problem, check_norms

import jaxnorm
from jaxnorm._ops.norm import reference as norm
from jaxnorm.primitives.axes import Rows

both_norms = each("name", ["layer_norm", "rms_norm"])
# One for each way in which a row is held.
WIDTHS = [37, 1000, 4099, 40000, 300000]


def rows_like(make, dtype=F32, **options):
    return [
        Problem.draw((4, w), dtype, **options).with_x(make((4, w)).astype(dtype)) for w in WIDTHS
    ]


@each("dtype, mean", [(F32, 1.5), (F32, 1e4), (F32, -1e6), (F64, 1e12), (F16, 500)])
def test_a_large_mean(backend, dtype, mean):
    check_norms(backend, "layer_norm", *rows_like(lambda s: normal(s, F64, mean=mean), dtype))


@each("dtype", DTYPES)
def test_a_constant_row_gives_exactly_the_bias(backend, dtype):
    values = np.concatenate([[1234.567], normal(15, std=1000)]).astype(dtype)
    xs = [np.repeat(values[:, None], width, 1) for width in (1, 7, *WIDTHS)]
    biases = [normal(x.shape[1], dtype) for x in xs]
    function = backend.bind(jaxnorm.layer_norm)
    ys = backend.run(lambda xs, bs: [*map(function, xs, bs, bs)], xs, biases)
    for y, bias in zip(ys, biases, strict=True):
        np.testing.assert_array_equal(y, np.broadcast_to(bias, y.shape))


@both_norms
def test_an_outlier_in_front(backend, name):
    check_norms(backend, name, *rows_like(lambda s: normal(s) + 3000 * (np.arange(s[1]) == 0)))


@both_norms
def test_a_very_long_row(backend, name):
    check_norms(backend, name, Problem(normal((1, 2**24), mean=0.5)))


def test_parameter_gradients_over_a_million_rows(backend):
    check_norms(backend, "layer_norm", Problem.draw((10**6, 8)))


def test_small_terms_survive_in_a_long_sum(kernels):
    # Random terms hide a running total's rounding. Equal ones all lose the same bit.
    x, bias, term = normal((2**21, 8)), np.zeros(8, F32), 1 + 2**-15

    def dbias(x, bias):
        y, pull_back = jax.vjp(partial(kernels.bind(jaxnorm.layer_norm), x, None), bias)
        return pull_back(jax.numpy.full_like(y, term))[0]

    assert_within(kernels.run(dbias, x, bias), np.full(8, len(x) * term), gradient_bound(F32))


@both_norms
def test_float16_near_its_largest(backend, name):
    check_norms(backend, name, *rows_like(lambda s: normal(s, mean=60000, std=500), F16))


@both_norms
@each("dtype, size", [(F32, 1e18), (F32, 1e30), (BF16, 1e18), (BF16, 1e30)])
def test_squares_that_overflow(backend, name, dtype, size):
    # Beside ordinary rows, and with a large mean too.
    factors, means = np.array([[size], [1], [size], [size]]), np.array([[0], [0], [30], [0]])
    check_norms(backend, name, *rows_like(lambda s: (normal(s, F64) + means) * factors, dtype))


def test_huge_rows_among_many_short_ones(kernels):
    # The CPU measures eight short rows at once. Every place among the eight gets a huge one.
    def problem(rows, width):
        factors = np.where(np.arange(rows) % 3, 1, 1e30)[:, None]
        x = (normal((rows, width), F64) * factors).astype(F32)
        return Problem.draw(x.shape, F32).with_x(x)

    check_norms(kernels, "rms_norm", problem(27, 5), problem(9, 128), problem(4099, 64))


@np.errstate(invalid="ignore")
def test_a_decoders_rows_as_xla_takes_them(kernels):
    x = (normal((6, 8192), F64) * np.array([[1e30], [1e17], [1], [1], [1e-3], [0]])).astype(BF16)
    x[2] = jax.numpy.finfo(BF16).min  # The largest sum.
    x[3, 5] = np.inf
    if kernels.name == "cuda":
        got = jax.jit(partial(jaxnorm.rms_norm, epsilon=1e-6))(x)
    else:
        rows, options = Rows(x.shape, (-1,), stay_on_chip=True), (False, 1e-6, 0.0, None)
        got = jax.jit(partial(norm.forward, rows, norm.NormOptions(*options)))(x)["y"]
    want = wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 1e-6)
    assert_within(np.asarray(got), want, result_bound(got.dtype))


@both_norms
@each("dtype", [BF16, F32])
@each("poison", [np.nan, np.inf])
def test_poison_spoils_only_its_row(backend, name, dtype, poison):
    function = backend.bind(getattr(jaxnorm, name))

    def both(xs):
        return [(y, *pull(y)) for y, pull in (jax.vjp(function, x) for x in xs)]

    clean = [normal((5, width), dtype) for width in WIDTHS]
    spoilt = [x.copy() for x in clean]
    for x in spoilt:
        x[1, -1] = x[3, 0] = poison
    wants, gots = (jax.tree.leaves(backend.run(both, xs)) for xs in (clean, spoilt))
    assert_same_bits([got[::2] for got in gots], [want[::2] for want in wants])
    assert not any(np.isfinite(got[1::2].astype(F32)).all(-1).any() for got in gots)


@both_norms
def test_zero_rows_and_zero_epsilon(backend, name):
    check_norms(backend, name, *rows_like(np.zeros), Problem.draw((3, 50), epsilon=0.0))
    function = backend.bind(getattr(jaxnorm, name))
    assert not np.isfinite(backend.run(lambda x: function(x, epsilon=0), np.zeros(9, F32))).any()


@both_norms
def test_a_zero_scale(backend, name):
    check_norms(backend, name, Problem(normal((6, 50)), np.zeros(50, F32), normal(50)))


@both_norms
@each("shape", [(0, 5), (2, 0, 5), (3, 0)])
def test_empty_arrays(backend, name, shape):
    x, scale = np.zeros(shape, BF16), np.ones(shape[-1], F32)
    y, pull_back = jax.vjp(backend.bind(getattr(jaxnorm, name)), x, scale, scale)
    assert_same_bits((y, *pull_back(y)), (x, x, 0 * scale, 0 * scale))
