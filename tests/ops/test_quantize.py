"""Quantised results of the four row norms."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guards import guarded
from harness import (
    BF16,
    DTYPES,
    F32,
    F64,
    each,
    kernel_calls,
    normal,
    wide,
)
from oracle_norm import Norm, Problem
from oracle_quantize import E4M3, E5M2, HIGHEST, INT8, TYPES, assert_quantized, check_quantized

import jaxnorm
from jaxnorm import Quantize


@each("name", ["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"])
@each("dtype", DTYPES)
def test_each_norm_and_type(backend, name, dtype):
    shapes = [(9, 3), (70, 40), (9, 1023), (40, 4096), (3, 20001), (2, 300001)][
        : 2 if backend.name == "xla" else 6
    ]
    problems = [Problem.draw(s, dtype, bias=() if "layer" in name else None) for s in shapes]
    problems += [Problem.draw((3, 4, 9), dtype, None, None, axis=(1, 2), activation="gelu")]
    problems += [Problem.draw((5, 37), dtype, scale_offset=9.0)]
    check_quantized(backend, name, Quantize(INT8), *problems)
    check_quantized(backend, name, Quantize(E4M3, 0.01), *problems[1:4])


@each("dtype", TYPES)
@each("scale, bounds", [(None, None), (0.02, None), (1e-6, None), (None, (-3, 7)), (0.02, (0, 96))])
def test_scales_and_bounds(backend, dtype, scale, bounds):
    problems = [Problem.draw((9, 200), x_type) for x_type in (BF16, F32)]
    check_quantized(backend, "layer_norm", Quantize(dtype, scale, bounds=bounds), *problems)


def quantized_exactly(backend, values, quantize):
    """A row of zeros gives exactly its bias."""
    function = backend.bind(jaxnorm.rms_norm)
    return backend.run(
        lambda b: function(jnp.zeros(b.shape), None, b, quantize=quantize), np.asarray(values, F32)
    )


@each("rounding, want", [("even", [0, 2, 2, 0, -2, -2, 126]), ("away", [1, 2, 3, -1, -2, -3, 127])])
def test_ties(backend, rounding, want):
    values = np.array([0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5]) / 4
    assert (
        quantized_exactly(backend, values, Quantize(INT8, 0.25, rounding)).values.tolist() == want
    )


def check_every_float8(backend, dtype):
    every = np.arange(256, dtype=np.uint8).view(dtype).astype(F32)
    every = np.unique(every[np.isfinite(every)])
    ties = (every[1:] + every[:-1]) / 2
    values = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    got = quantized_exactly(backend, values, Quantize(dtype, 1.0)).values
    np.testing.assert_array_equal(wide(got), wide(values.astype(dtype)))


@each("dtype", [E4M3, E5M2])
def test_float8_rounds_as_numpy_does(backend, dtype):
    check_every_float8(backend, dtype)


def test_every_cpu_build(cpu_build):
    check_every_float8(cpu_build, E4M3)
    check_every_float8(cpu_build, E5M2)
    check_quantized(cpu_build, "layer_norm", Quantize(INT8), Problem.draw((9, 133)))


@each("dtype", TYPES)
def test_saturation_and_nan(backend, dtype):
    got = quantized_exactly(backend, [1e9, -1e9, np.inf, -np.inf, np.nan], Quantize(dtype, 1.0))
    most, nan = HIGHEST[dtype], 0 if dtype == INT8 else np.nan
    np.testing.assert_array_equal(wide(got.values), [most, -most, most, -most, nan])
    got = quantized_exactly(backend, [[1, 2], [1, np.nan]], Quantize(dtype))
    np.testing.assert_array_equal(wide(got.values)[:, 1], [most, nan])
    assert np.isnan(got.scale[1])


@each("dtype", TYPES)
def test_rows_of_zeros_and_tiny_values(backend, dtype):
    got = quantized_exactly(backend, [[0, 0, 0], [1e-37, -3e-37, 0]], Quantize(dtype))
    assert np.all(np.isfinite(got.scale) & (got.scale > 0))
    assert not wide(got.values[0]).any()
    np.testing.assert_allclose(
        wide(got.values[1]) * wide(got.scale[1]), [1e-37, -3e-37, 0], rtol=0.13
    )


@each("margin", [1, 64])
def test_buffers_between_guards(kernels, margin):
    problems = [Problem.draw(shape, BF16) for shape in [(37, 7), (40, 1023), (9, 4096), (3, 20001)]]
    with guarded(kernels, margin):
        check_quantized(kernels, "layer_norm", Quantize(INT8), *problems)


def test_a_traced_scale_under_vmap(backend):
    x, scales = normal((3, 4, 50)), np.array([0.01, 0.02, 0.05], F32)
    mapped = jax.vmap(lambda x, quantize: backend.bind(jaxnorm.rms_norm)(x, quantize=quantize))
    got = backend.run(mapped, x, Quantize(INT8, scales))
    for i, scale in enumerate(scales):
        one = jaxnorm.Quantized(got.values[i], got.scale[i])
        assert_quantized(one, Norm(False, x[i], None, None).y, Quantize(INT8, scale))


def test_the_float_result_is_never_written(kernels):
    ((_, _, written),) = kernel_calls(
        lambda x: jaxnorm.layer_norm(x, quantize=Quantize(INT8)), normal(8)
    )
    assert written == {"quantized", "row_scale"}


def test_another_activation_comes_before_quantisation():
    x = normal((4, 50), BF16)
    got, stats = jaxnorm.rms_norm(x, activation=jnp.sin, quantize=Quantize(INT8), return_stats=True)
    assert_quantized(jax.device_get(got), np.sin(Norm(False, x, None, None).y), Quantize(INT8))
    assert stats.var.shape == (4,)


@pytest.mark.parametrize("activation", [None, jnp.sin], ids=["fused", "own"])
@each("stopped", [False, True])
def test_differentiation_is_refused(activation, stopped):
    def loss(x):
        inner = jax.lax.stop_gradient(x) if stopped else x
        options = {"quantize": Quantize(INT8), "activation": activation}
        results = (
            jaxnorm.layer_norm(inner, **options),
            jaxnorm.add_rms_norm(inner, inner, **options)[0],
        )
        return x.sum() + sum((q.values.astype(F32) * q.scale).sum() for q in results)

    refusal = pytest.raises(TypeError, match="quantize= cannot be differentiated")
    with contextlib.nullcontext() if stopped else refusal:
        np.testing.assert_array_equal(jax.grad(loss)(normal(8)), np.ones(8))


@each("dtype", [F32, F64])
@each("rounding", ["even", "away"])
@each("scale", [None, 1.0, 3.0, 41.0])
def test_ties_and_their_neighbours(backend, dtype, rounding, scale):
    ties = np.arange(-126.5, 127, dtype=dtype)
    steps = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), [127]], dtype=dtype
    )
    if scale not in (None, 1):  # Only the ties stay exact under such a scale.
        steps = ties
    function = partial(backend.bind(jaxnorm.rms_norm), quantize=Quantize(INT8, scale, rounding))
    got = backend.run(lambda b: function(jnp.zeros_like(b), None, b), steps * (scale or 1))
    is_tie = np.abs(steps) % 1 == 0.5
    away = np.where(is_tie, np.trunc(steps) + np.sign(steps), np.round(steps))
    assert got.scale == (scale or 1)
    np.testing.assert_array_equal(got.values, away if rounding == "away" else np.round(steps))
