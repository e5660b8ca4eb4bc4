"""Cross-entropy with soft labels against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from guards import guarded
from harness import BF16, DTYPES, F16, F32, LONG_WIDTHS, assert_same_bits, each, normal, residuals
from oracle_head import check_soft_losses, soft_prediction
from oracle_softmax import Prediction

import jaxnorm

draw = soft_prediction


@each("dtype", [BF16, F32])
def test_widths(kernels, dtype):
    short = (draw((9, width), dtype) for width in (*range(1, 20), 31, 32, 33, 64, 100, 255))
    check_soft_losses(kernels, *short, *(draw((3, width), dtype) for width in LONG_WIDTHS))


def test_many_rows_and_none(kernels):
    check_soft_losses(
        kernels, draw((70001, 10), BF16), draw((2, 30, 1000)), draw((7,)), draw((0, 5))
    )


@each("dtype", DTYPES)
@each("width", [37, 40001])
def test_options(backend, dtype, width):
    options = [{}, {"soft_cap": 4.0, "label_smoothing": 0.2}, {"label_smoothing": 1.0}]
    check_soft_losses(backend, *(draw((2, 3, width), dtype, **chosen) for chosen in options))


def test_labels_of_another_type(backend):
    pairs = [(BF16, F32), (F32, BF16), (F16, BF16)]
    check_soft_losses(backend, *(draw((5, w), *pair) for pair in pairs for w in (13, 4104)))


@each("width", [20, 70001])
def test_a_label_of_0_hides_minus_infinity(backend, width):
    logits, labels = normal((4, width)), np.zeros((4, width), F32)
    logits[:3, :-2], logits[2, :-2], labels[:, -1], labels[3, 0] = -np.inf, -3e38, 0.7, 0.3
    labels[1, 0] = 0.3  # An infinite loss.
    check_soft_losses(
        backend, Prediction(logits[:2], labels[:2]), Prediction(logits[3:], labels[3:])
    )
    loss = backend.run(backend.bind(jaxnorm.cross_entropy), logits, labels)
    assert np.isfinite(loss).tolist() == [True, False, True, True]


def test_signed_labels_and_a_shared_offset(backend):
    logits = normal((3, 50001), mean=1e4)
    check_soft_losses(backend, Prediction(logits, normal(logits.shape, seed=1, std=0.01)))


def test_a_row_without_a_cotangent_may_hold_anything(backend):
    def loss(*arrays):
        return backend.bind(jaxnorm.cross_entropy)(*arrays)[0]

    logits = np.array([[1, 2], [np.nan, 1]], F32)
    for gradient in backend.run(jax.grad(loss, (0, 1)), logits, np.ones((2, 2), F32)):
        np.testing.assert_array_equal(gradient[1], 0)


def test_it_is_the_loss_of_optax():
    logits, labels = normal((4, 9)), jax.nn.softmax(normal((4, 9), seed=1))
    want = optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, 0.3))
    np.testing.assert_allclose(
        jaxnorm.cross_entropy(logits, labels, label_smoothing=0.3), want, 1e-6
    )


@each("margin", [1, 64])
def test_only_its_own_memory_is_touched(kernels, margin):
    with guarded(kernels, margin):
        check_soft_losses(kernels, *(draw((5, width), BF16, F32) for width in (13, 64, 40001)))


@each("dtype", DTYPES)
def test_every_cpu_build(cpu_build, dtype):
    check_soft_losses(cpu_build, draw((5, 4133), dtype, soft_cap=3.0, label_smoothing=0.1))


@each("width", [1000, 128256])
def test_a_row_has_the_same_bits_in_any_batch(kernels, width):
    function, problem = kernels.bind(jaxnorm.cross_entropy), draw((40, width), BF16)

    def both(z, labels):
        return function(z, labels)[37], function(z[37], labels[37])

    assert_same_bits(*kernels.run(both, problem.logits, problem.labels))


def test_the_backward_pass_keeps_its_inputs_and_three_numbers():
    kept = residuals(jaxnorm.cross_entropy, *[normal((4, 64), BF16)] * 2)
    assert [shape for shape, _ in kept] == [(4, 1)] * 3 + [(4, 64)] * 2


def test_errors():
    logits = jnp.ones((2, 4))
    with pytest.raises(ValueError, match="ignore_index needs integer labels"):
        jaxnorm.cross_entropy(logits, logits, ignore_index=0)
    with pytest.raises(TypeError, match=r"floats of the logits' shape \(2, 4\), not \(2, 3\)"):
        jaxnorm.cross_entropy(logits, logits[:, :3])
