"""linear_cross_entropy against float64."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guards import guarded
from harness import BF16, DTYPES, F16, F32, each, kernel_calls, normal, wide
from oracle_head import Head, check_heads, textbook_head

import jaxnorm

draw = Head.draw
EVERYTHING = {
    "bias": True,
    "weights": True,
    "label_smoothing": 0.1,
    "z_loss": 0.01,
    "soft_cap": 4.0,
}
every_reduction = each("reduction", ["mean", "sum", "none"])


@each("dtype", DTYPES)
@every_reduction
def test_options(backend, dtype, reduction):
    check_heads(
        backend,
        draw((3, 7, 37), dtype, reduction=reduction, chunk_size=4),
        draw((3, 7, 37), dtype, reduction=reduction, class_axis=0, ignore_index=0, **EVERYTHING),
        draw((9, 40001), dtype, reduction=reduction, chunk_size=5, **EVERYTHING),
    )


@each("dtype", [BF16, F32])
def test_widths(kernels, dtype):
    widths = [1, 2, 9, 33, 64, 197, 1000, 4097, 16384, 16392, 50257, 50304, 151936, 262144, 300001]
    check_heads(kernels, *(draw((5, w), dtype, label_smoothing=w % 2 / 8) for w in widths))


def test_any_number_of_tokens(kernels):
    sizes = [(1, 4), (4, 4), (5, 4), (8, 4), (9, 1), (300, 256), (9001, None)]
    heads = (draw((tokens, 24), weights=True, chunk_size=most) for tokens, most in sizes)
    check_heads(
        kernels, *heads, draw((24,)), draw((0, 24), bias=True), draw((2, 0, 24), reduction="none")
    )


@every_reduction
def test_a_token_that_does_not_count_may_hold_anything(backend, reduction):
    def step(x, labels, weights):
        def loss(x, kernel, weights):
            options = {"weights": weights, "reduction": reduction, "z_loss": 0.1, "chunk_size": 3}
            return function(x, kernel, labels, ignore_index=-100, **options).sum()

        return jax.value_and_grad(loss, (0, 1, 2))(x, head.kernel, weights)

    head, function = draw((5, 11)), backend.bind(jaxnorm.linear_cross_entropy)
    x, labels = head.x.copy(), np.array([3, -100, 99, -7, 2], np.int32)
    x[1:3], weights = np.nan, np.array([1, 1, 0, 0, 2], F32)
    loss, (dx, dkernel, dweights) = backend.run(step, x, labels, weights)
    want, wants = backend.run(step, x[::4], labels[::4], weights[::4])
    assert not dx[1:4].any()
    assert not dweights[1:4].any()
    for got, expected in zip((loss, dx[::4], dkernel, dweights[::4]), (want, *wants), strict=True):
        np.testing.assert_allclose(got, expected, 1e-5, 1e-6)


def test_a_mean_of_no_tokens_is_0(backend):
    head = draw((5, 11), weights=True, ignore_index=3)
    check_heads(backend, head.replace(labels=np.full(5, 3)), head.replace(weights=np.zeros(5, F32)))


@each("dtype", [F16, F32])
def test_a_label_out_of_range_gives_nan(backend, dtype):
    head, function = draw((3, 11), dtype), backend.bind(jaxnorm.linear_cross_entropy)
    step = jax.value_and_grad(lambda x, labels: function(x, head.kernel, labels))
    loss, dx = backend.run(step, head.x, np.array([1, 11, -1], np.int32))
    assert np.isnan(loss)
    assert np.isnan(dx).all(-1).tolist() == [False, True, True]


def test_infinite_biases_mask_classes(backend):
    head = draw((5, 20011), bias=True)
    head.bias[1:-1][~np.isin(np.arange(1, 20010), head.labels)] = -np.inf
    check_heads(backend, head)


@each("reduction", ["mean", "none"])
@each("z_loss", [0.0, 1e-4])
def test_float16_under_a_loss_scale_does_not_underflow(backend, reduction, z_loss):
    head = draw((64, 30000), F16, reduction="sum", z_loss=z_loss)

    def scaled(kernel):
        function = backend.bind(jaxnorm.linear_cross_entropy)
        loss = function(head.x, kernel, head.labels, reduction=reduction, z_loss=z_loss)
        return 64 * 512 * loss.mean()

    got, want = backend.run(jax.grad(scaled), head.kernel), textbook_head(head)[1][1][0]
    want = want * 512 / head.cotangent()
    never_a_label = ~np.isin(np.arange(30000), head.labels)
    error = np.linalg.norm((wide(got) - want)[:, never_a_label])
    assert error < 1e-3 * np.linalg.norm(want[:, never_a_label])


def test_the_kernels_gradient_is_summed_in_float32(backend):
    check_heads(backend, draw((1500, 3), BF16, reduction="sum", chunk_size=1))


def test_arguments_as_users_pass_them():
    head = draw((2, 3, 11))
    mask, kernel = np.array([True, False, True]), jnp.asarray(head.kernel)
    with jax.numpy_dtype_promotion("standard"):
        got = jaxnorm.linear_cross_entropy(
            head.x.astype(BF16), kernel.T, head.labels.astype(np.uint8), class_axis=-2, weights=mask
        )
    want = jaxnorm.cross_entropy(head.x @ head.kernel, head.labels)[:, mask].mean()
    np.testing.assert_allclose(got, want, 1e-6)


def test_the_product_has_the_callers_precision():
    head = draw((4, 11))
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(jax.grad(jaxnorm.linear_cross_entropy)).trace(
            head.x, head.kernel, head.labels
        )
    products = re.findall(r"dot_general.*", traced.lower().as_text())
    assert [product.count("HIGHEST") for product in products] == [2, 2]


@each(
    "reduction, argnums, products",
    [("mean", None, 1), ("mean", 0, 2), ("mean", 1, 2), ("sum", (0, 1), 3), ("none", (0, 1), 4)],
)
def test_it_forms_only_the_products_that_are_needed(kernels, reduction, argnums, products):
    def loss(x, kernel):
        function = kernels.bind(jaxnorm.linear_cross_entropy)
        return function(x, kernel, head.labels, reduction=reduction, chunk_size=4).sum()

    head = draw((10, 11))
    step = loss if argnums is None else jax.value_and_grad(loss, argnums)
    copies = 1 if kernels.name == "cpu" else 2  # A GPU's first chunk is outside the loop.
    text = jax.jit(step).lower(head.x, head.kernel).as_text()
    assert text.count("dot_general") == copies * products
    calls = kernel_calls(step, head.x, head.kernel)
    assert sum("dlogits" in results for *_, results in calls) == copies * (argnums is not None)


@each("reduction", ["mean", "none"])
def test_more_tokens_cost_only_arrays_of_xs_size(backend, reduction):
    def temporary_bytes(tokens):
        function = partial(
            backend.bind(jaxnorm.linear_cross_entropy), reduction=reduction, chunk_size=128
        )
        step = jax.value_and_grad(lambda *a: function(*a).sum(), (0, 1))
        shapes = ((tokens, 32), F32), ((32, 8192), F32), ((tokens,), np.int32)
        lowered = jax.jit(step).lower(*(jax.ShapeDtypeStruct(*own) for own in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10240) - temporary_bytes(1024) <= 3 * 10240 * 32 * 4


@each("margin", [1, 64])
def test_only_its_own_memory_is_touched(kernels, margin):
    with guarded(kernels, margin):
        check_heads(kernels, *(draw((5, w), BF16, bias=w == 13) for w in (13, 64, 40001)))


@each("dtype", DTYPES)
def test_every_cpu_build(cpu_build, dtype):
    check_heads(cpu_build, draw((5, 4133), dtype, **EVERYTHING))


@each(
    "changes, error, message",
    [
        ({"kernel": np.ones((5, 4))}, ValueError, r"\(5, 4\), but .* shape \(4, classes\)"),
        ({"class_axis": 0}, ValueError, r"class_axis=0 .* shape \(classes, 4\)"),
        ({"class_axis": 2}, ValueError, "class_axis 2 is out of range"),
        ({"kernel": np.ones((4, 0))}, ValueError, "at least one class"),
        ({"labels": np.zeros(2)}, TypeError, "labels must hold integers"),
        ({"labels": np.zeros(3, int)}, ValueError, r"labels has the shape \(3,\)"),
        ({"bias": np.ones(4)}, ValueError, r"bias has the shape \(4,\), but .* \(5,\)"),
        ({"weights": np.ones(3)}, ValueError, r"weights has the shape \(3,\)"),
        ({"reduction": None}, ValueError, "reduction must be 'none', 'sum' or 'mean'"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        ({"chunk_size": 2.5}, TypeError, "chunk_size must be an int"),
        ({"z_loss": -1}, ValueError, "z_loss must be a finite number"),
    ],
)
def test_errors(changes, error, message):
    usual = {"x": normal((2, 4)), "kernel": normal((4, 5)), "labels": np.zeros(2, int)}
    with pytest.raises(error, match=message):
        jaxnorm.linear_cross_entropy(**usual | changes)
