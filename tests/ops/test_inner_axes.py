"""The row norms and softmax over axes that are not the last."""

import jax
import numpy as np
from guards import guarded
from harness import BF16, DTYPES, F32, assert_trees_close, each, normal
from oracle_norm import Problem, check_norms
from oracle_softmax import Attention, check_softmax

import jaxnorm

norms = each("name", ["layer_norm", "rms_norm"])
softmaxes = each("name", ["softmax", "log_softmax"])
SHAPES = [
    ((128, 24, 24), 0),
    ((3, 96, 7, 7), 1),
    ((2, 3, 5, 1000), (1, 2)),
    ((5, 2), 0),
    ((2, 3000, 40), 1),
    ((70000, 3), 0),
    ((3, 70001), 0),
]


def norm_over(shape, axis, dtype=F32, **options):
    own = tuple(size if a in np.atleast_1d(axis) else 1 for a, size in enumerate(shape))
    return Problem.draw(shape, dtype, own, own, axis=axis, **options)


@norms
@each("dtype", DTYPES)
def test_norms(backend, name, dtype):
    check_norms(backend, name, *(norm_over(shape, axis, dtype) for shape, axis in SHAPES))


@norms
@each("dtype", [BF16, F32])
def test_options_of_norms(backend, name, dtype):
    shape = (3, 20, 8, 8)
    check_norms(
        backend,
        name,
        norm_over(shape, 1, dtype, activation="gelu", scale_offset=1.0, parameter_type=BF16),
        Problem.draw(shape, dtype, (3, 20, 1, 1), None, axis=1),
        Problem.draw(shape, dtype, None, None, axis=(1, 2)),
        Problem.draw(shape, dtype, (20, 8, 1), (8,), axis=1),
        norm_over(shape, (0, 2), dtype),
        Problem.draw(shape, dtype, None, (20, 1, 8), axis=(1, 3)),
    )


@norms
@each("shape", [(100, 16), (50000, 8)])
def test_hard_statistics(backend, name, shape):
    problem, noise = norm_over(shape, 0), normal(shape, float)
    outlier = noise.copy()
    outlier[0] = 3000
    check_norms(
        backend,
        name,
        *(problem.with_x(x.astype(F32)) for x in (noise + 1e4, outlier, noise * 1e30)),
    )


@softmaxes
@each("dtype", DTYPES)
def test_softmax(backend, name, dtype):
    check_softmax(
        backend,
        name,
        *(
            Attention.draw(shape, dtype, axis=axis, scale=[1.0, 0.3][i % 2])
            for i, (shape, axis) in enumerate(SHAPES)
        ),
    )


@softmaxes
def test_options_of_softmax(backend, name):
    shape = (3, 20, 8, 8)
    options = [
        {"where": (20, 1, 8)},
        {"bias": (20, 8, 1), "soft_cap": 3.0},
        {"causal": True},
        {"traced": 0.5},
    ]
    check_softmax(
        backend,
        name,
        *(Attention.draw(shape, axis=axis, **chosen) for chosen in options for axis in (1, 2)),
    )


@softmaxes
@each("length", [20, 60000])
def test_irregular_columns(backend, name, length):
    x = normal((length, 8))
    x[:, 0], x[3, 1], x[-1, 2], x[:-2, 3], x[:, 4] = (
        -np.inf,
        np.inf,
        np.nan,
        -np.inf,
        np.finfo(F32).min,
    )
    x[:, 5] += 1e4
    check_softmax(backend, name, Attention(x, options={"axis": 0}))


def test_fusions_equal_those_of_the_transposed_array(backend):
    def fused(x, residual, axis):
        y, total = backend.bind(jaxnorm.add_rms_norm)(x, residual, axis=axis)
        return (
            y,
            total,
            *backend.bind(jaxnorm.layer_norm)(x, axis=axis, quantize=jaxnorm.Quantize(np.int8)),
        )

    x, residual = normal((40, 6)), normal((40, 6), seed=1)
    want = jax.tree.map(np.transpose, backend.run(lambda *a: fused(*a, 1), x.T, residual.T))
    assert_trees_close(backend.run(lambda *a: fused(*a, 0), x, residual), want, 2e-6)


@each("margin", [1, 64])
def test_only_its_own_memory_is_touched(kernels, margin):
    shapes = [(13, 5), (64, 1200), (9000, 16)]
    with guarded(kernels, margin):
        check_norms(kernels, "layer_norm", *(norm_over(shape, 0, BF16) for shape in shapes))
        check_softmax(
            kernels, "log_softmax", *(Attention.draw(shape, BF16, axis=0) for shape in shapes)
        )
