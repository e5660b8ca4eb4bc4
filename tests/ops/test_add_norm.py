"""add_layer_norm and add_rms_norm against float64."""

from functools import partial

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
    assert_trees_close,
    assert_within,
    each,
    kernel_calls,
    normal,
    residuals,
    result_bound,
    threshold_widths,
)
from oracle_dropout import KEY, Fused, check_fused
from oracle_norm import Norm

import jaxnorm

both_norms = each("name", ["add_layer_norm", "add_rms_norm"])
EVERY_PARAMETER = dict.fromkeys(["x_bias", "gate", "scale", "bias"], ())


def usual(name, shape, dtype):
    """The options of BERT and of Llama, which have kernels of their own."""
    if name == "add_rms_norm":
        return Fused.draw(name, shape, dtype, shapes={"scale": ()}, rate=0, key=None)
    return Fused.draw(name, shape, dtype, shapes=dict.fromkeys(["x_bias", "scale", "bias"], ()))


@each("name, dtype", [("add_layer_norm", BF16), ("add_rms_norm", F32)])
def test_every_short_width(kernels, name, dtype):
    check_fused(kernels, *(usual(name, (9, width), dtype) for width in range(1, 131)))


@both_norms
@each("dtype", DTYPES)
def test_long_widths_and_many_rows(backend, name, dtype):
    shapes = [(3, 4097), (70, 24)]
    if backend.name != "xla":
        shapes += [(2, width) for width in LONG_WIDTHS] + [
            (70001, 5),
            (2100, 1024),
            (600, 1023),
            (40, 20000),
        ]
    check_fused(backend, *(usual(name, shape, dtype) for shape in shapes))


@both_norms
@each("options", [{}, {"x_bias": normal(40)}, {"gate": normal(40), "rate": 0.5, "key": KEY}])
@each("axis", [-1, 1])
def test_no_residual_is_a_residual_of_zeros(backend, name, options, axis):
    function = partial(
        backend.bind(getattr(jaxnorm, name)), axis=axis, return_stats=True, **options
    )

    def step(x, scale, residual):
        results, pull_back = jax.vjp(lambda x, scale: function(x, residual, scale), x, scale)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    x, scale = normal((3, 40, 40)), normal(40, seed=1)
    got, want = backend.run(lambda x, s: (step(x, s, None), step(x, s, 0 * x)), x, scale)
    assert_trees_close(got, want, 2e-5)


@both_norms
def test_without_a_residual_x_passes_through_and_its_cotangents_meet_in_the_kernel(kernels, name):
    function, x = kernels.bind(getattr(jaxnorm, name)), jnp.ones((4, 64), BF16)

    def step(x):
        (y, total), pull_back = jax.vjp(lambda x: function(x, None), x)
        return pull_back((y, total))

    forward, backward = kernel_calls(step, x)
    assert (forward[0], forward[1]) == (f"jaxnorm_{name[4:]}_forward_v1", {"x"})
    assert "total" not in forward[2]
    assert ({"dy", "dtotal"} <= backward[1], backward[2]) == (True, {"dresidual"})
    assert "stablehlo.add" not in jax.jit(step).lower(x).as_text()
    assert function(x, None)[1].unsafe_buffer_pointer() == x.unsafe_buffer_pointer()


def test_both_sides_of_each_threshold(kernels):
    check_fused(
        kernels, *(usual("add_layer_norm", (2, w), BF16) for w in threshold_widths(kernels))
    )


@both_norms
@each("dtype, residual_type", [(BF16, BF16), (BF16, F32), (F16, F32), (F32, F32), (F64, F64)])
@each("through", [("y",), ("total",), ("y", "total")])
def test_every_option_through_each_result(backend, name, dtype, residual_type, through):
    adaptive = dict.fromkeys(EVERY_PARAMETER, (3, 1, 40))
    widths = [100] if backend.name == "xla" else [100, 4099, 9000, 140000]
    check_fused(
        backend,
        usual(name, (5, 64), dtype),
        Fused.draw(
            name,
            (3, 9, 40),
            dtype,
            residual_type,
            adaptive,
            broadcast_dims=(1, 2),
            scale_offset=1.0,
        ),
        Fused.draw(
            name,
            (3, 9, 40),
            dtype,
            residual_type,
            {"gate": (1,), "x_bias": (9, 1)},
            upscale=False,
            deterministic=True,
        ),
        *(
            Fused.draw(name, (3, w), dtype, residual_type, EVERY_PARAMETER, activation="silu")
            for w in widths
        ),
        through=through,
    )


@each("broadcast_dims", [(), (1,), (2,), (1, 2)])
def test_several_axes(backend, broadcast_dims):
    shapes = dict.fromkeys(EVERY_PARAMETER, (5, 6))
    check_fused(
        backend,
        Fused.draw(
            "add_layer_norm", (4, 5, 6), shapes=shapes, axis=(1, 2), broadcast_dims=broadcast_dims
        ),
    )


@each("dtype, residual_type", [(F32, F64), (F64, F32), (F32, BF16)])
def test_other_pairs_of_types(backend, x64, dtype, residual_type):
    x, residual = normal((4, 50), dtype), normal((4, 50), residual_type, 1)
    y, total = backend.run(backend.bind(jaxnorm.add_layer_norm), x, residual)
    assert_same_bits(total, (x.astype(F64) + residual.astype(F64)).astype(residual_type))
    assert y.dtype == dtype
    assert_within(y, Norm(True, total, None, None).y, result_bound(dtype))


@each("mean, size", [(1e4, 1), (0, 1e30)])
def test_large_totals(backend, mean, size):
    problems = [usual("add_layer_norm", (3, width), F32) for width in (37, 4099, 40000)]
    for problem in problems:
        problem.arrays["residual"] = (problem.arrays["residual"] + mean) * np.float32(size)
    check_fused(backend, *problems)


@both_norms
@each("dtype", [BF16, F32, F64])
@each("margin", [1, 64])
def test_buffers_between_guards(kernels, name, dtype, margin):
    shapes = [(1, 1), (37, 7), (40, 1023), (9, 4096), (3, 20001), (1, 300001)]
    general = [Fused.draw(name, shape, dtype, shapes=EVERY_PARAMETER) for shape in shapes[1:4]]
    with guarded(kernels, margin):
        check_fused(kernels, *(usual(name, shape, dtype) for shape in shapes), *general)


def test_only_what_is_used_is_written(kernels):
    x = normal((4, 8))

    def written(function):
        return [results for _, _, results in kernel_calls(function, x, x)]

    assert written(lambda *a: jaxnorm.add_rms_norm(*a)[0]) == [{"y"}]
    assert written(lambda *a: jaxnorm.add_rms_norm(*a)[1]) == [{"total"}]
    assert written(lambda *a: jax.vjp(jaxnorm.add_rms_norm, *a)[1](a))[1] == {"dresidual"}


def test_the_backward_pass_keeps_one_activation(backend):
    x, vector = normal((6, 64), BF16), normal(64)

    def activations(function, *args):
        return sum(shape == x.shape for shape, _ in residuals(function, *args))

    def fused(x, residual, scale, x_bias, gate=vector):
        function = backend.bind(jaxnorm.add_layer_norm)
        return function(x, residual, scale, x_bias=x_bias, gate=gate, rate=0.1, key=KEY)

    assert activations(fused, x, x, vector, vector) == 1
    assert activations(fused, x, x, vector, vector, vector) == 2
