"""var_mean, var, std and mean against float64."""

import itertools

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
    LONG_WIDTHS,
    assert_same_bits,
    each,
    kernel_calls,
    normal,
    residuals,
)
from oracle_moments import check_moments

import jaxnorm


@each("dtype", DTYPES)
def test_every_set_of_axes(backend, dtype):
    x = normal((3, 8, 5, 16), dtype, mean=1)
    sets = [axes for count in range(5) for axes in itertools.combinations(range(4), count)]
    check_moments(
        backend, (x, None), *((x, axes) for axes in sets), (x.reshape(3, 2, 4, 5, 16), (0, 2, -1))
    )


@each("dtype", [BF16, F32])
@pytest.mark.exhaustive
def test_widths(kernels, dtype):
    widths = [*range(1, 131, 3), 64, 128, 4096, 32768, 32776, *LONG_WIDTHS]
    check_moments(kernels, *((normal((3, width), dtype, mean=width % 3), -1) for width in widths))


def test_large_arrays(kernels):
    check_moments(
        kernels,
        (normal(2**24, mean=3), None),
        (normal((70001, 24), BF16), 1),
        (normal((70001, 24), BF16), 0),
        (normal((9, 70001)), 0),
    )


@each("shape, axes", [((4, 1000), 1), ((3, 100000), 1), ((5000, 8), 0), ((6, 3, 500, 2), (0, 2))])
def test_hard_statistics(backend, shape, axes):
    noise = normal(shape, float)
    outlier = noise.copy()
    outlier.flat[0] = 3000
    inputs = [noise + 1e4, outlier, noise * 1e18, noise * 1e30, np.full(shape, 1234.567)]
    check_moments(
        backend,
        *((x.astype(F32), axes) for x in inputs),
        (np.clip(noise * 3e4, -6e4, 6e4).astype(F16), axes),
    )


@each(
    "shape, ddof", [((5, 3), 1), ((5, 3), 2.5), ((1, 3), 1), ((2, 3), 3), ((0, 3), 0), ((3, 0), 0)]
)
def test_ddof_and_small_sizes_follow_jax_numpy(shape, ddof):
    x = normal(shape)
    for name in ("var", "std"):
        np.testing.assert_allclose(
            getattr(jaxnorm, name)(x, 0, ddof=ddof), getattr(jnp, name)(x, 0, ddof=ddof), rtol=1e-6
        )
    np.testing.assert_allclose(jaxnorm.mean(x, 0), jnp.mean(x, 0), rtol=1e-5)


def test_types_and_shapes():
    assert_same_bits(jaxnorm.var_mean(jnp.array([1, 5])), (np.float32(4), np.float32(3)))
    assert_same_bits(jaxnorm.var_mean(np.float16(2), keepdims=True), (np.float16(0), np.float16(2)))
    assert_same_bits(jaxnorm.mean(jnp.ones((2, 3), BF16), 1, keepdims=True), np.ones((2, 1), BF16))


@each("margin", [1, 64])
def test_only_its_own_memory_is_touched(kernels, margin):
    with guarded(kernels, margin):
        check_moments(
            kernels,
            *((normal((5, width), BF16), axis) for width in (13, 64, 40001) for axis in (0, 1)),
        )


def test_the_input_is_read_once_and_the_mean_keeps_nothing(kernels):
    x = normal((3, 8, 5, 16))
    for axes in [(0, 2), (1, 3), -1, None]:
        function = jax.jit(lambda x, axes=axes: kernels.bind(jaxnorm.var_mean)(x, axes))
        assert len(kernel_calls(function, x)) == 1
        assert "transpose" not in function.lower(x).as_text()
    assert not [shape for shape, _ in residuals(jaxnorm.mean, x) if np.prod(shape) > 1]
    np.testing.assert_allclose(jax.grad(jaxnorm.mean)(x), 1 / x.size, rtol=1e-6)


def test_every_cpu_build_adds_in_short_chains(cpu_build):
    check_moments(cpu_build, *((normal((7, w), BF16, mean=3), -1) for w in (2056, 4096, 20000)))


@each("implementation", [None, "xla"])
def test_an_axis_beyond_int32_lowers(implementation):
    x = jax.ShapeDtypeStruct((2**31,), BF16)
    functions = [jaxnorm.var, jaxnorm.std, jaxnorm.mean, jaxnorm.layer_norm, jaxnorm.log_softmax]
    functions += [lambda x, **k: jaxnorm.batch_norm(x[:, None], **k)]
    functions += [lambda x, **k: jaxnorm.cross_entropy(x, 5, label_smoothing=0.1, **k)]
    for function in functions:
        gradient = jax.grad(lambda x, f=function: f(x, implementation=implementation).sum())
        assert jax.jit(gradient).lower(x).out_info.shape == x.shape
