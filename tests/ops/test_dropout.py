"""dropout, dropout_add and bias_act_dropout against float64."""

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
    each,
    kernel_calls,
    normal,
    residuals,
)
from oracle_dropout import KEY, Fused, check_fused, mask_of

import jaxnorm

ACTIVATIONS = [None, "relu", "silu", "gelu", "gelu_exact", "sigmoid", "squared_relu"]
USUAL = {"dropout": {}, "dropout_add": {"x_bias": ()}, "bias_act_dropout": {"bias": ()}}
every_function = each("name", USUAL)


@each("name, dtype", [("dropout_add", BF16), ("bias_act_dropout", F32)])
def test_every_short_width(kernels, name, dtype):
    check_fused(
        kernels, *(Fused.draw(name, (9, w), dtype, shapes=USUAL[name]) for w in range(1, 131))
    )


@every_function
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
    check_fused(backend, *(Fused.draw(name, shape, dtype, shapes=USUAL[name]) for shape in shapes))


@each("dtype", DTYPES)
def test_activations(backend, dtype):
    shapes = {"bias": ()}
    problems = [
        Fused.draw("bias_act_dropout", (9, 100), dtype, shapes=shapes, activation=a)
        for a in ACTIVATIONS
    ]
    check_fused(
        backend, *problems, Fused.draw("bias_act_dropout", (9, 100), dtype, rate=0, key=None)
    )


def test_every_cpu_build(cpu_build):
    check_fused(
        cpu_build,
        *(Fused.draw("bias_act_dropout", (9, 133), t, shapes={"bias": ()}) for t in DTYPES),
    )


@each("dtype, size", [(F16, 300), (F32, 1e20)])
def test_activations_far_from_zero(backend, dtype, size):
    def problem(activation):
        far = size**0.5 if activation == "squared_relu" else size  # The result must fit the type.
        x = np.resize([far, -far], (2, 40)).astype(dtype)
        options = {"rate": 0.3, "key": KEY, "activation": activation}
        return Fused("bias_act_dropout", {"x": x}, options)

    check_fused(backend, *map(problem, ACTIVATIONS))


def test_another_activation_runs_before_the_kernel(backend):
    x, bias = normal((4, 9)), normal(9)
    function = backend.bind(jaxnorm.bias_act_dropout)
    y = backend.run(lambda x: function(x, bias, activation=jnp.sin, rate=0.5, key=KEY), x)
    assert_trees_close(y, 2 * np.sin(x + bias) * mask_of(x.shape, 0.5, KEY), 1e-6)


@each("dtype", [BF16, F32])
def test_broadcast_parameters_and_masks(backend, dtype):
    own = [(24,), (1,), (3, 1, 1, 24), (3, 1, 1, 1), (4, 24), (5, 1, 1), (3, 5, 4, 24)]
    dims = [(), (0,), (1, 2), (-1,), (1, 2, 3), (0, 2), (2, 3)]
    check_fused(
        backend,
        *(
            Fused.draw(
                "dropout_add",
                (3, 5, 4, 24),
                dtype,
                shapes={"x_bias": own[i], "gate": own[i - k]},
                broadcast_dims=dims[i - 2 * k],
            )
            for i in range(7)
            for k in range(1 if backend.name == "xla" else 3)
        ),
    )


@each("dtype", DTYPES)
def test_a_residual_of_another_type(backend, x64, dtype):
    others = [F32] if dtype != F32 else [BF16, F64]
    check_fused(backend, *(Fused.draw("dropout_add", (5, 70), dtype, other) for other in others))


@every_function
def test_modes_and_extreme_rates(backend, name):
    modes = [
        {"upscale": False},
        {"upscale": False, "deterministic": True, "key": None},
        {"rate": 1.0},
    ]
    modes += [
        {"deterministic": True, "key": None},
        {"rate": 0, "key": None},
        {"rate": 1.0, "upscale": False},
    ]
    check_fused(
        backend, *(Fused.draw(name, (6, 40), BF16, shapes=USUAL[name], **mode) for mode in modes)
    )


def test_a_traced_rate_scales_like_a_fixed_one(backend):
    x, function = normal((6, 40)), backend.bind(jaxnorm.dropout)
    for mode in ({"key": KEY}, {"upscale": False, "deterministic": True}):
        got = backend.run(lambda rate, mode=mode: function(x, rate=rate, **mode), np.float32(0.25))
        assert_same_bits(got, function(x, rate=0.25, **mode))


@each("shape", [(), (1, 1), (0, 4)])
def test_tiny_arrays(backend, shape):
    y = backend.bind(jaxnorm.dropout)(np.ones(shape, F32), rate=0.5, key=KEY)
    np.testing.assert_array_equal(y, 2 * mask_of(shape, 0.5, KEY), strict=False)
    assert y.shape == shape


@each("dtype", [BF16, F32])
@each("poison", [np.nan, np.inf])
def test_dropped_poison_has_no_effect(backend, dtype, poison):
    def everything(x, gate):
        def results(x, gate):
            drop = {"rate": 0.5, "key": KEY, "implementation": backend.implementation}
            return (
                jaxnorm.dropout_add(x, jnp.ones_like(x), gate=gate, **drop),
                jaxnorm.bias_act_dropout(x, gate, **drop),
                jaxnorm.add_layer_norm(x, jnp.ones_like(x), gate=gate, **drop),
            )

        values, pull_back = jax.vjp(results, x, gate)
        return values, pull_back(values)

    x, gate = normal((6, 40), dtype), normal(40)
    spoilt = np.where(mask_of(x.shape, 0.5, KEY), x, np.array(poison, dtype))
    got, want = (
        jax.tree.map(lambda a: a.astype(F32), backend.run(everything, a, gate)) for a in (spoilt, x)
    )
    assert_trees_close(got, want, 0)


@every_function
@each("dtype", [BF16, F32, F64])
@each("margin", [1, 64])
def test_buffers_between_guards(kernels, name, dtype, margin):
    shapes = [(1, 1), (37, 7), (40, 1023), (9, 4096), (3, 20001)]
    with guarded(kernels, margin):
        check_fused(
            kernels, *(Fused.draw(name, shape, dtype, shapes=USUAL[name]) for shape in shapes)
        )


def test_the_backward_pass_keeps_little(backend):
    x, vector = normal((6, 64), BF16), normal(64)
    drop = {"rate": 0.1, "key": KEY, "implementation": backend.implementation}
    key, full, row = ((1, 1, 2), "uint32"), ((6, 64), "bfloat16"), ((1, 64), "float32")
    assert residuals(lambda x: jaxnorm.dropout(x, **drop), x) == [key]
    assert residuals(lambda x, r, b: jaxnorm.dropout_add(x, r, x_bias=b, **drop), x, x, vector) == [
        key
    ]
    assert residuals(lambda b: jaxnorm.dropout_add(x, x, x_bias=b, **drop), vector) == [key]
    assert residuals(lambda x: jaxnorm.dropout_add(x, x, gate=vector, **drop), x) == [key, row]
    assert residuals(lambda x, g: jaxnorm.dropout_add(x, x, gate=g, **drop), x, vector) == [
        key,
        row,
        full,
    ]
    assert residuals(lambda x, b: jaxnorm.bias_act_dropout(x, b, **drop), x, vector) == [
        key,
        row,
        full,
    ]


def test_the_residuals_gradient_is_not_copied(kernels):
    def gradients(x, residual):
        return jax.vjp(lambda *a: jaxnorm.dropout_add(*a, rate=0.1, key=KEY), x, residual)[1](x)

    assert [written for _, _, written in kernel_calls(gradients, normal(8), normal(8))] == [{"dx"}]
