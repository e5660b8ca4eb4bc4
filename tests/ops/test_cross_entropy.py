"""Cross-entropy against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from guards import guarded
from harness import BF16, DTYPES, F32, LONG_WIDTHS, assert_same_bits, each, normal, residuals
from oracle_softmax import Prediction, check_losses

import jaxnorm

draw = Prediction.draw


@each("dtype", [BF16, F32])
def test_short_widths(kernels, dtype):
    check_losses(
        kernels,
        *(draw((9, width), dtype, label_smoothing=width % 2 / 8) for width in range(1, 131)),
    )


@each("dtype", DTYPES)
def test_long_widths(kernels, dtype):
    widths = [*LONG_WIDTHS, 32761, 32768, 32769, 128256, 4200000]
    check_losses(kernels, *(draw((3, width), dtype, label_smoothing=0.1) for width in widths))


def test_many_rows_and_none(kernels):
    check_losses(
        kernels, draw((70001, 10), BF16), draw((3, 100, 20011), BF16), draw((7,)), draw((0, 5))
    )


@each("dtype", DTYPES)
@each("width", [37, 40001])
def test_options(backend, dtype, width):
    options = [
        {},
        {"soft_cap": 4.0, "label_smoothing": 0.2},
        {"label_smoothing": 1.0, "ignore_index": 0},
    ]
    check_losses(backend, *(draw((2, 3, width), dtype, **chosen) for chosen in options))


def test_smoothing_is_that_of_optax():
    logits, labels = normal((4, 9)), np.arange(4)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 9), 0.3)
    got = jaxnorm.cross_entropy(logits, labels, label_smoothing=0.3)
    np.testing.assert_allclose(got, optax.softmax_cross_entropy(logits, targets), rtol=1e-6)


@each("smoothing", [0.0, 0.1])
@each("width", [2, 50001])
def test_a_shared_offset_costs_nothing(backend, smoothing, width):
    logits = np.stack(
        [np.full(width, 1e8), normal(width, mean=1e4), np.full(width, np.finfo(F32).min)]
    ).astype(F32)
    check_losses(
        backend, Prediction(logits, np.array([0, 1, 1], np.int32), {"label_smoothing": smoothing})
    )


@each("width", [20, 70001])
def test_infinities_and_confident_rows(backend, width):
    logits = normal((7, width))
    logits[0, :-2], logits[1], logits[2, 3], logits[3, 5] = -np.inf, -np.inf, np.inf, np.nan
    logits[4:, -1] = [30, 5000, -np.inf]
    labels = np.full(7, width - 1, np.int32)
    check_losses(
        backend, Prediction(logits, labels), Prediction(logits[4:6], labels[:2], {"soft_cap": 50.0})
    )


def test_labels_that_are_ignored_or_out_of_range(kernels):
    labels = np.array([3, -100, -1, 10, 2**31 - 1, -(2**31)], np.int32)
    with guarded(kernels, 1):
        check_losses(
            kernels,
            *(
                Prediction(normal((6, 10), BF16), labels, {"ignore_index": ignored})
                for ignored in (None, -100, 3)
            ),
        )


def test_an_ignored_row_may_hold_anything(backend):
    def step(logits):
        return jax.value_and_grad(
            lambda z: backend.bind(jaxnorm.cross_entropy)(z, np.array([5, 5]), ignore_index=5).sum()
        )(logits)

    loss, gradient = backend.run(step, np.array([[np.nan, 1], [-np.inf, -np.inf]], F32))
    assert loss == 0
    assert not gradient.any()


@each(
    "dtype, label, ignored",
    [
        ("uint8", 255, 255),
        ("int8", -1, 255),
        ("uint32", 2**32 - 1, 2**32 - 1),
        ("int64", 2**32, None),
        ("int64", -(2**40), -(2**40)),
        ("uint64", 2**63, -100),
    ],
)
def test_every_integer_type(backend, x64, dtype, label, ignored):
    check_losses(
        backend, Prediction(normal((2, 4)), np.array([1, label], dtype), {"ignore_index": ignored})
    )


@each("margin", [1, 64])
def test_only_its_own_memory_is_touched(kernels, margin):
    with guarded(kernels, margin):
        check_losses(kernels, *(draw((5, width), BF16) for width in (13, 64, 40001)))


@each("dtype", DTYPES)
def test_every_cpu_build(cpu_build, dtype):
    check_losses(cpu_build, draw((5, 4133), dtype, soft_cap=3.0, label_smoothing=0.1))


@each("width", [1000, 128256])
def test_a_row_has_the_same_bits_in_any_batch(kernels, width):
    function, problem = kernels.bind(jaxnorm.cross_entropy), draw((40, width), BF16)
    assert_same_bits(
        *kernels.run(
            lambda z, k: (function(z, k)[37], function(z[37], k[37])),
            problem.logits,
            problem.labels,
        )
    )


def test_the_backward_pass_keeps_the_logits_and_three_numbers():
    kept = residuals(lambda z: jaxnorm.cross_entropy(z, jnp.zeros(4, int)), normal((4, 64), BF16))
    assert [shape for shape, _ in kept] == [(4, 1)] * 3 + [(4, 64)]


def test_the_gradient_takes_the_logits_buffer_unless_that_needs_a_copy(kernels):
    logits, labels = jnp.zeros((64, 4096)), jnp.zeros(64, int)
    gradient = jax.grad(lambda z: kernels.bind(jaxnorm.cross_entropy)(z, labels).sum())

    def compiled(function, **options):
        return jax.jit(function, **options).lower(logits).compile()

    # From a product, as in a model. JAX 0.10 computes elementwise logits twice on the CPU.
    inside = compiled(lambda z: gradient(z[:, :64] @ z).max(0))
    assert inside.memory_analysis().temp_size_in_bytes < 1.5 * logits.nbytes
    donated, borrowed = compiled(gradient, donate_argnums=0), compiled(gradient)
    for program in (donated, borrowed):
        assert not [
            line
            for line in program.as_text().splitlines()
            if " copy(" in line and "[64,4096]" in line
        ]
        assert program.memory_analysis().temp_size_in_bytes < logits.nbytes / 4


def test_logits_that_are_still_needed_survive(kernels):
    def step(x):
        logits = 2 * x
        gradient = jax.grad(lambda z: kernels.bind(jaxnorm.cross_entropy)(z, jnp.arange(3)).sum())
        return logits + 0 * gradient(logits), logits

    x = normal((3, 40))
    assert_same_bits(kernels.run(step, x), (2 * x, 2 * x))


@each(
    "labels, keywords, error, message",
    [
        (np.zeros(2), {}, TypeError, "labels must hold integers, not float"),
        (np.zeros((2, 1), int), {}, ValueError, r"labels has the shape \(2, 1\)"),
        (
            np.zeros(2, int),
            {"label_smoothing": 1.5},
            ValueError,
            r"label_smoothing must be .* \[0, 1\]",
        ),
        (np.zeros(2, int), {"ignore_index": 0.5}, TypeError, "ignore_index must be an int"),
    ],
)
def test_errors(labels, keywords, error, message):
    with pytest.raises(error, match=message):
        jaxnorm.cross_entropy(jnp.ones((2, 4)), labels, **keywords)


@each("padding", [-100, -1, 3])
@each("options", [{}, {"label_smoothing": 0.1, "soft_cap": 5.0}])
def test_padding_that_is_masked_after_the_loss_has_no_gradient(backend, padding, options):
    def loss(logits, labels):
        losses = backend.bind(jaxnorm.cross_entropy)(logits, labels, **options)
        return jnp.where(labels == 1, losses, 0).sum()

    logits, labels = normal((2, 3)), np.array([1, padding], np.int32)
    got = backend.run(jax.grad(loss), logits, labels)
    np.testing.assert_array_equal(got[1], 0)
    np.testing.assert_array_equal(
        got, backend.run(jax.grad(loss), logits, np.array([1, 0], np.int32))
    )
    assert np.isfinite(jax.jit(jax.hessian(loss))(logits, labels)).all()
