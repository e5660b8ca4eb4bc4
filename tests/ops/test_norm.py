"""layer_norm and rms_norm against float64: sizes, types and options."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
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
    gradient_bound,
    normal,
    residuals,
    result_bound,
    threshold_widths,
    wide,
)
from oracle_norm import Norm, Problem, check_norms

import jaxnorm

both_norms = each("name", ["layer_norm", "rms_norm"])
ACTIVATIONS = ["relu", "silu", "gelu", "gelu_exact", "sigmoid", "squared_relu"]


def usual(name, shape, dtype, **options):
    """RMS norm usually has no bias, and has kernels of its own for that."""
    return Problem.draw(shape, dtype, bias=None if name == "rms_norm" else (), **options)


@both_norms
@each("dtype", DTYPES)
def test_every_short_width(kernels, name, dtype):
    check_norms(kernels, name, *(usual(name, (11, width), dtype) for width in range(1, 131)))


@both_norms
@each("dtype", DTYPES)
def test_long_widths(backend, name, dtype):
    widths = [1, 2, 4097, 50257] if backend.name == "xla" else LONG_WIDTHS
    check_norms(backend, name, *(usual(name, (3, width), dtype) for width in widths))


@each(
    "name, dtype", [("layer_norm", BF16), ("rms_norm", F16), ("layer_norm", F32), ("rms_norm", F64)]
)
def test_both_sides_of_each_threshold(kernels, name, dtype):
    check_norms(kernels, name, *(usual(name, (2, w), dtype) for w in threshold_widths(kernels)))


@both_norms
@each("dtype", [BF16, F32])
def test_many_rows(kernels, name, dtype):
    shapes = [(70001, 5), (66000, 24), (9001, 129), (3001, 768), (1100, 4099), (150, 20001)]
    check_norms(kernels, name, *(usual(name, shape, dtype) for shape in shapes))


def test_more_groups_than_a_grid_has_rows(kernels):
    check_norms(kernels, "layer_norm", Problem.draw((66000, 2, 8), scale=(66000, 1, 8)))


@both_norms
@each("dtype", [BF16, F32])
def test_broadcast_parameters(backend, name, dtype):
    shape = (3, 21, 4, 37)
    own = [None, (37,), (1,), (3, 1, 1, 37), (4, 37), (21, 1, 1), (3, 1, 4, 37), shape]
    pairs = (
        zip(own, own[3:] + own[:3], strict=True)
        if backend.name == "xla"
        else itertools.product(own, own)
    )
    check_norms(backend, name, *(Problem.draw(shape, dtype, *pair) for pair in pairs))


def test_adaptive_parameters_with_many_rows(kernels):
    adaptive = Problem.draw((5, 700, 1152), BF16, (5, 1, 1152), (5, 1, 1152), scale_offset=1.0)
    per_head = Problem.draw((2, 900, 6, 64), BF16, (6, 64), None)
    check_norms(kernels, "layer_norm", adaptive, per_head)


def test_parameters_are_not_expanded(kernels):
    x, scale, bias = (
        jax.ShapeDtypeStruct(s, F32) for s in [(6, 50, 4, 32), (6, 1, 1, 32), (4, 32)]
    )
    text = jax.jit(kernels.bind(jaxnorm.layer_norm)).lower(x, scale, bias).as_text()
    assert "(tensor<6x50x4x32xf32>, tensor<6x1x1x32xf32>, tensor<1x1x4x32xf32>) ->" in text


@both_norms
def test_several_trailing_axes(backend, name):
    own = [(5, 6), (6,), (5, 1), (2, 1, 5, 6), (1, 1)]
    check_norms(
        backend,
        name,
        *(Problem.draw((2, 3, 5, 6), F32, shape, shape, axis=(-1, 2)) for shape in own),
        Problem.draw((4, 9), F32, (4, 9), None, axis=(0, 1)),
        Problem.draw((33,), F32),
        Problem.draw((4, 9, 1), F32, (9, 1), None, axis=1),
    )


@both_norms
@each("axis", [0, 1, (0, 2), (1, 0)])
def test_inner_axes(name, axis):
    x = normal((4, 4, 5))
    axes = sorted(np.atleast_1d(axis))
    scale = normal([x.shape[i] for i in axes], seed=1)
    spread = scale.reshape([size if i in axes else 1 for i, size in enumerate(x.shape)])
    want = Norm(name == "layer_norm", x, spread, None, axis)
    assert_within(getattr(jaxnorm, name)(x, scale, axis=axis), want.y, 2e-6, axis)


@both_norms
@each("dtype", DTYPES)
def test_activations(backend, name, dtype):
    shapes = [(7, 100)] if backend.name == "xla" else [(7, 100), (2, 9000)]
    problems = (Problem.draw(s, dtype, activation=a) for a in ACTIVATIONS for s in shapes)
    check_norms(backend, name, *problems)


@each("dtype, size", [(F16, 300), (F32, 1e20)])
@each("activation", ACTIVATIONS)
def test_activations_far_from_zero(backend, activation, dtype, size):
    x = np.resize([1.0, -1.0], (2, 40)).astype(dtype)
    size = size**0.5 if activation == "squared_relu" else size  # The result must fit the type.
    problem = Problem(x, np.full(40, size, F32), np.zeros(40, F32), {"activation": activation})
    check_norms(backend, "rms_norm", problem)


def test_relu_is_flat_at_zero_and_keeps_nan(backend):
    def relu(bias):
        return backend.bind(jaxnorm.layer_norm)(jnp.zeros((1, 3)), None, bias, activation="relu")

    bias = np.array([0, np.nan, 2], F32)
    y, dbias = backend.run(lambda b: (relu(b), jax.grad(lambda b: relu(b).sum())(b)), bias)
    np.testing.assert_array_equal(y[0], bias)
    np.testing.assert_array_equal(dbias[::2], [0, 1])


@each("name", ACTIVATIONS[:3])
def test_stock_activations_are_fused(name):
    def lowered(activation):
        return (
            jax.jit(lambda x: jaxnorm.rms_norm(x, activation=activation)).lower(normal(8)).as_text()
        )

    assert lowered(getattr(jax.nn, name)) == lowered(name) != lowered(None)


def test_other_activations_see_the_unrounded_value(backend):
    x = normal((5, 64), BF16)
    y = backend.run(
        lambda x: backend.bind(jaxnorm.layer_norm)(x, activation=lambda z: jnp.sin(50 * z)), x
    )
    assert y.dtype == BF16
    assert_within(y, np.sin(50 * Norm(True, x, None, None).y), result_bound(BF16))


@each("dtype", DTYPES)
def test_every_mix_of_types(backend, x64, dtype):
    problems = [Problem.draw((5, 70), dtype, parameter_type=other) for other in DTYPES]
    for other in DTYPES:
        problems.append(Problem.draw((5, 70), dtype))
        problems[-1].options["dtype"] = other
    check_norms(backend, "layer_norm", *problems)


def test_scale_offset_is_added_in_float32(backend):
    x, scale = normal((4, 64), BF16), np.full(64, 1e-3, BF16)
    check_norms(backend, "rms_norm", Problem(x, scale, None, {"scale_offset": 1.0, "dtype": F32}))
    check_norms(backend, "rms_norm", Problem(x, None, None, {"scale_offset": 1.0}))


@each("dtype, promoted", [("int8", F32), ("int32", F32), ("bool", F32), ("int64", F64)])
def test_integers_are_promoted(x64, dtype, promoted):
    x = np.array([[0, 1, 1, 0, 1]], dtype)
    y = jaxnorm.layer_norm(x, 2, np.arange(5))
    assert y.dtype == promoted == jnp.mean(x).dtype
    assert_within(y, Norm(True, x, 2, np.arange(5)).y, result_bound(promoted))


@both_norms
@each("dtype", [BF16, F32])
@each("width", [50, 9000, 300000])
def test_gradients_through_the_statistics(backend, name, dtype, width):
    x, dy = normal((3, width), dtype, mean=3), normal((3, width), dtype, 1)
    dmean, dvar = (normal(3, F32, seed, std=width) for seed in (2, 3))
    want = Norm(name == "layer_norm", x, None, None)

    def loss(x, with_y):
        y, stats = backend.bind(getattr(jaxnorm, name))(x, return_stats=True)
        total = stats.var @ dvar + (stats.mean @ dmean if want.centered else 0)
        return total + (y * dy).astype(F32).sum() if with_y else total

    gradients = backend.run(lambda x: [jax.grad(loss)(x, with_y) for with_y in (0, 1)], x)
    for with_y, got in enumerate(gradients):
        dx, terms, *_ = want.backward(
            with_y * wide(dy), wide(dmean)[:, None] * want.centered, wide(dvar)[:, None]
        )
        assert_within(got, dx, gradient_bound(dtype), -1, terms)


@both_norms
@each("dtype", DTYPES)
@each("margin", [1, 64])
def test_buffers_between_guards(kernels, name, dtype, margin):
    shapes = [(1, 1), (37, 7), (70, 16), (600, 64), (40, 1023), (9, 4096), (3, 20001), (1, 300001)]
    with guarded(kernels, margin):
        check_norms(kernels, name, *(usual(name, shape, dtype) for shape in shapes))


@both_norms
@each("dtype", [BF16, F32])
def test_a_row_has_the_same_bits_in_any_batch(kernels, name, dtype):
    function = kernels.bind(getattr(jaxnorm, name))
    sizes = [(999, 8), (999, 72), (4300, 1000), (1100, 4096), (40, 40000), (20, 262144)]
    batches = [Problem.draw(size, dtype).x for size in sizes]
    alone = kernels.run(lambda xs: [*map(function, xs)], [x[5:6] for x in batches])
    together = kernels.run(lambda xs: [*map(function, xs)], batches)
    assert_same_bits(alone, [y[5:6] for y in together])


@each("shape", [(300000, 10), (20000, 96), (700, 5000), (3, 400000)])
def test_two_runs_give_the_same_bits(kernels, shape):
    problem, function = Problem.draw(shape), kernels.bind(jaxnorm.layer_norm)
    step = jax.jit(lambda *a: jax.vjp(function, *a)[1](a[0]))
    first, second = (
        kernels.watch(lambda: step(problem.x, problem.scale, problem.bias)) for _ in range(2)
    )
    assert_same_bits(first, second)


def test_the_backward_pass_keeps_little(backend):
    p = Problem.draw((6, 64), BF16)
    x, scale, row = ((6, 64), "bfloat16"), ((1, 64), "float32"), ((6, 1), "float32")
    assert residuals(backend.bind(jaxnorm.layer_norm), p.x, p.scale, p.bias) == [
        scale,
        row,
        row,
        row,
        x,
    ]
    assert residuals(backend.bind(jaxnorm.rms_norm), p.x, p.scale, p.bias) == [scale, row, x]


@each("shared_bytes, cluster", [(64 << 10, 1), (99 << 10, 1), (0, 8)])
@each("dtype", [BF16, F32])
def test_plans_of_smaller_cards(cuda, shared_bytes, cluster, dtype):
    cuda.library.override(shared_bytes=shared_bytes, cluster_blocks=cluster)
    widths = [256, 1023, 4096, 8192, 16384, 20001, 140000]
    check_norms(cuda, "layer_norm", *(Problem.draw((19, width), dtype) for width in widths))


@each("dtype", [BF16, F32])
def test_many_waves_of_blocks(cuda, dtype):
    cuda.library.override(resident_blocks=8, direct=1)
    shapes = [(3000, 256), (4300, 1024), (700, 1023), (300, 20000)]
    check_norms(cuda, "layer_norm", *(Problem.draw(shape, dtype) for shape in shapes))


@both_norms
@each("dtype", [F16, BF16])
@each("direct", [0, 1, 2])
def test_rows_alone_and_in_walks(cuda, name, dtype, direct):
    cuda.library.override(direct=direct)
    widths = [256, 520, 768, 1000, 1152, 4096, 5120, 16384]
    check_norms(
        cuda,
        name,
        *(Problem.draw((9, width), dtype) for width in widths),
        *(
            Problem.draw((9, width), dtype, (width,), None, parameter_type=dtype)
            for width in widths
        ),
    )
