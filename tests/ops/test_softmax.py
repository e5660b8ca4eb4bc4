"""Softmax and log-softmax against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guards import guarded
from harness import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    LONG_WIDTHS,
    assert_same_bits,
    assert_within,
    each,
    normal,
    residuals,
    threshold_widths,
)
from oracle_softmax import Attention, Prediction, check_losses, check_softmax

import jaxnorm

both = each("name", ["softmax", "log_softmax"])
draw = Attention.draw


@both
@each("dtype", [BF16, F32])
def test_short_widths(kernels, name, dtype):
    check_softmax(kernels, name, *(draw((9, width), dtype) for width in range(1, 131)))


@both
@each("dtype", DTYPES)
def test_long_widths(kernels, name, dtype):
    check_softmax(kernels, name, *(draw((3, width), dtype) for width in LONG_WIDTHS))


@both
@each("dtype", [BF16, F32])
def test_both_sides_of_each_threshold(kernels, name, dtype):
    check_softmax(kernels, name, *(draw((2, width), dtype) for width in threshold_widths(kernels)))


@both
def test_many_rows(kernels, name):
    check_softmax(
        kernels,
        name,
        draw((70001, 5), BF16),
        draw((9, 12, 197, 197), BF16),
        draw((300, 20011), BF16),
    )


@both
@each("dtype", DTYPES)
@each("shape", [(2, 3, 5, 40), (2, 3, 37, 37), (2, 2, 3, 20001)])
def test_options(backend, name, dtype, shape):
    b, h, q, k = shape
    check_softmax(
        backend,
        name,
        draw(shape, dtype, bias=(b, 1, q, k), scale=0.3),
        draw(
            shape,
            dtype,
            bias=(1, h, q, k),
            where=(b, 1, 1, k),
            bias_type=F32 if dtype != np.float64 else None,
        ),
        draw(shape, dtype, where=(q, k), causal=True),
        draw(shape, dtype, causal=True, scale=-2.0),
        draw(shape, dtype, bias=shape, where=shape, soft_cap=5.0, traced=0.7, causal=True),
        draw(shape, dtype, bias=(b, h, 1, 1), where=(q, 1), traced=1.5),
    )


@both
def test_causal_squares_and_rectangles(kernels, name):
    shapes = [(3, 1024, 1024), (2, 3, 197, 197), (300, 7), (1, 9), (2, 9000, 70)]
    check_softmax(kernels, name, *(draw(shape, BF16, causal=True) for shape in shapes))


@both
@each("dtype, result", [(BF16, F32), (F32, BF16), (F16, BF16)])
def test_result_types(backend, name, dtype, result):
    check_softmax(backend, name, Attention(normal((5, 100), dtype), options={"dtype": result}))


@both
@each("axis", [None, (), 0, -2, (1, 2), (2, 0), (3, 1)])
def test_it_stands_in_for_jax_nn(backend, name, axis):
    x, where = normal((3, 4, 5, 6)), normal((4, 1, 6), seed=1) > -1
    for mask in (None, where):
        got = backend.run(
            lambda x, mask: backend.bind(getattr(jaxnorm, name))(x, axis, mask), x, mask
        )
        want = getattr(jax.nn, name)(
            x, axis, None if mask is None else np.broadcast_to(mask, x.shape)
        )
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-6)


def test_scalars_integers_and_empty_arrays():
    assert jaxnorm.softmax(3.0, axis=None) == 1
    assert_same_bits(jaxnorm.softmax(jnp.arange(4)), jaxnorm.softmax(jnp.arange(4.0)))
    for shape in [(0, 4), (4, 0)]:
        bias = jnp.ones(shape[-1])
        y, pull_back = jax.vjp(lambda x, b: jaxnorm.log_softmax(x, bias=b), jnp.ones(shape), bias)
        assert_same_bits(pull_back(y), (y, 0 * bias))


@both
@each("dtype", [BF16, F32])
@each("width", [24, 1001, 40000, 300000])
def test_masked_and_irregular_rows(backend, name, dtype, width):
    x, where = normal((9, width), dtype), np.ones((9, width), bool)
    where[0] = where[1:4, 5::3] = False
    x[0, 1], x[1, 5], x[2, 8], x[3, 5] = np.nan, np.nan, 3e38, np.inf  # All masked.
    x[3, 4], x[4], x[5, -1], x[6, width // 2] = np.nan, -np.inf, np.inf, np.nan
    x[7, :-3] = -np.inf
    check_softmax(backend, name, Attention(x, where=where), Attention(x[4:]))


@both
def test_what_causal_masks_has_no_effect(backend, name):
    x = np.where(np.tri(70, dtype=bool), normal((2, 70, 70)), np.nan).astype(BF16)
    check_softmax(
        backend,
        name,
        *(Attention(x, options={"causal": True, "soft_cap": cap}) for cap in (None, 9.0)),
    )


def test_the_cotangent_of_a_masked_entry_has_no_effect(backend):
    where = np.array([True, False, True])

    def entropy(x):
        p = backend.bind(jaxnorm.softmax)(x, where=where)
        return jax.vjp(backend.bind(lambda x, **k: jaxnorm.softmax(x, where=where, **k)), x)[1](
            jnp.log(p)
        )

    np.testing.assert_array_equal(backend.run(entropy, np.zeros(3, F32)), [[0, 0, 0]])


@both
@each("dtype", [F16, BF16, F32])
def test_extreme_rows(backend, name, dtype):
    lowest = float(jnp.finfo(dtype).min)
    filled = np.stack(
        [np.full(70000, value) for value in (max(-1e9, lowest), lowest, 1, 6e4)]
    ).astype(dtype)
    confident = normal((3, 50), dtype)
    confident[:, 7] = [20, 100, 5000]
    check_softmax(
        backend,
        name,
        Attention(filled),
        Attention(filled[:, :33]),
        Attention(confident),
        Attention(confident, options={"soft_cap": 50.0}),
        Attention(-np.abs(confident) - dtype.type(100), options={"soft_cap": 50.0}),
    )


@both
def test_a_float32_bias_is_not_rounded_to_16_bits(backend, name):
    check_softmax(backend, name, Attention(normal((3, 64), BF16), normal(64, F32, 1, mean=300)))


@both
@each("width", [30, 40000])
def test_huge_scaled_logits_stay_finite(backend, name, width):
    function = backend.bind(getattr(jaxnorm, name))
    x = normal((50, width), mean=1e10, std=1e8)

    def step(x, scale):
        return [
            (y, *pull_back(y))
            for y, pull_back in (
                jax.vjp(lambda x: function(x, scale=0.3), x),
                jax.vjp(lambda x, s: function(x, scale=s), x, scale),
            )
        ]

    results = backend.run(step, x, np.float32(0.3))
    assert all(np.isfinite(result).all() for result in jax.tree.leaves(results))
    p = results[0][0] if name == "softmax" else np.exp(results[0][0])
    assert_within(p.sum(-1), np.ones(50), 1e-6)


@both
@each("width", [8, 200, 4096, 20000, 262144])
def test_a_row_has_the_same_bits_in_any_batch(kernels, name, width):
    function, x = (
        kernels.bind(getattr(jaxnorm, name)),
        normal((max(40, 300000 // width), width), BF16, std=3),
    )
    whole, alone = kernels.run(
        lambda x: (function(x, dtype=F32)[37], function(x[37], dtype=F32)), x
    )
    assert_same_bits(whole, alone)


@both
@each("margin", [1, 64])
def test_only_its_own_memory_is_touched(kernels, name, margin):
    with guarded(kernels, margin):
        check_softmax(
            kernels,
            name,
            *(
                draw((5, 3, width), BF16, bias=(3, width), where=(5, 1, width))
                for width in (13, 64, 20001)
            ),
            draw((2, 33, 33), F32, causal=True),
        )


@each("dtype", DTYPES)
def test_every_cpu_build(cpu_build, dtype):
    for name in ("softmax", "log_softmax"):
        check_softmax(
            cpu_build,
            name,
            draw((3, 45, 45), dtype, bias=(45,), where=(45,), causal=True, soft_cap=3.0),
            draw((2, 5003), dtype),
        )


def test_the_backward_pass_keeps_one_array():
    x = normal((2, 3, 8, 64), BF16)
    full, row = (x.shape, "bfloat16"), ((2, 3, 8, 1), "float32")
    assert residuals(lambda x, b: jaxnorm.softmax(x, bias=b, where=x[:, :1] > 0), x, x[:, :1]) == [
        full
    ]
    assert residuals(jaxnorm.log_softmax, x) == [row, row, full]


def test_masks_are_not_expanded(kernels):
    x, mask = jnp.zeros((4, 16, 64, 64), BF16), jnp.ones((4, 1, 64, 64), bool)
    step = jax.jit(lambda x, m, b: kernels.bind(jaxnorm.softmax)(x, where=m, bias=b, causal=True))
    compiled = step.lower(x, mask, jnp.zeros((16, 64, 64), BF16)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size // 16


@each(
    "keywords, error, message",
    [
        ({"where": np.ones(4)}, TypeError, "where must hold booleans or integers, not float"),
        (
            {"where": np.ones(3, bool)},
            ValueError,
            r"where has the shape \(3,\), but must broadcast",
        ),
        ({"bias": np.ones((2, 4))}, ValueError, r"bias has the shape \(2, 4\)"),
        ({"scale": np.ones(4)}, ValueError, "scale must be a scalar"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be above 0"),
        ({"causal": True}, ValueError, "causal=True needs axes for queries and keys"),
        ({"axis": 1}, ValueError, "axis 1 is out of range"),
    ],
)
def test_errors(keywords, error, message):
    with pytest.raises(error, match=message):
        jaxnorm.softmax(jnp.ones(4), **keywords)


@each("width", [2**18, 2**18 + 1])
def test_many_rows_at_the_limit_of_a_threads_memory(kernels, width):
    """Too many for the CPU's threads to share, so each keeps a row's exponentials if they fit."""
    check_softmax(kernels, "softmax", draw((16, width)))


@both
def test_large_results_of_odd_width(kernels, name):
    """Large enough for the CPU to write past its caches, in rows that start anywhere in a line."""
    check_softmax(kernels, name, Attention.draw((85, 50257)))


@each("name", ["softmax", "log_softmax"])
@each("soft_cap", [None, 30.0])
def test_an_infinite_logit_adds_nothing_to_the_scales_derivatives(backend, name, soft_cap):
    def second(*logits):
        def first_result(scale):
            function = backend.bind(getattr(jaxnorm, name))
            return function(jnp.array(logits), scale=scale, soft_cap=soft_cap)[0]

        return jax.jit(jax.grad(jax.grad(first_result)))(0.5)

    np.testing.assert_allclose(second(1.0, 2.0, -np.inf), second(1.0, 2.0), rtol=1e-5)
    if (name, soft_cap) == ("softmax", None):
        np.testing.assert_allclose(second(1.0, 2.0, -np.inf), 0.0575568, rtol=1e-5)


@each("dtype", [F32, F64])
def test_caps_at_the_ends_of_the_range(backend, dtype):
    limits = np.finfo(dtype)
    caps = [float(limits.max), float(limits.max) / 1e3, float(limits.smallest_normal) / 1e3, 1e300]
    x = np.array([[0, 1, 2], [1e-3, 0, -1e-3]], dtype)
    check_softmax(
        backend, "log_softmax", *(Attention(x, options={"soft_cap": cap}) for cap in caps)
    )
    labels = np.array([0, 2], np.int32)
    check_losses(backend, *(Prediction(x, labels, {"soft_cap": cap}) for cap in caps))


@each("name, options", [("log_softmax", {}), ("softmax", {"soft_cap": 5.0})])
def test_a_masked_row_does_not_set_off_debug_nans(backend, name, options):
    where, function = np.array([[True], [False]]), backend.bind(getattr(jaxnorm, name))

    def loss(x):
        return jnp.where(where, function(x, where=where, **options), 0)[:, 0].sum()

    with jax.debug_nans(True):
        gradient = backend.watch(lambda: jax.grad(loss)(normal((2, 3))))
    np.testing.assert_array_equal(gradient[1], 0)
