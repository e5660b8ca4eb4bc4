"""Group, instance and batch norm against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guards import guarded
from harness import BF16, DTYPES, F16, F32, assert_same_bits, each, kernel_calls, normal, residuals
from oracle_channels import Images, check_channels
from raw_calls import record_calls

import jaxnorm

every_norm = each("name", ["group_norm", "instance_norm", "batch_norm"])
both_layouts = each("layout", ["last", "first"])


def draw(name, layout, shape, dtype=F32, groups=2, /, **options):
    """`shape` has its channels last."""
    if name == "group_norm":
        options["num_groups"] = groups
    if layout == "first" and len(shape) > 2:
        shape, options["channel_axis"] = (shape[0], shape[-1], *shape[1:-1]), 1
    return Images.draw(name, shape, dtype, **options)


SMALL = [  # Shapes, and their groups.
    ((3, 12), 4),
    ((3, 1, 1, 30), 1),
    ((2, 7, 7, 3), 3),
    ((2, 7, 7, 3), 1),
    ((2, 7, 7, 60), 2),
    ((3, 5, 320), 32),
    ((2, 3, 4, 5, 24), 8),
    ((5, 14, 14, 40), 4),
    ((2, 8, 8, 64), 64),
    ((9, 3, 3, 33), 11),
    ((2, 6, 6, 2560), 32),
    ((2, 4, 4, 4100), 1),
    ((1, 40, 8), 2),
]
LARGE = [
    ((2, 64, 64, 320), 32),
    ((40, 16, 16, 1280), 32),
    ((1, 256, 256, 128), 32),
    ((2, 128, 128, 64), 1),
    ((2, 301, 301, 3), 1),
    ((70001, 2, 4), 2),
    ((1, 3, 140002), 70001),
    ((150, 7, 7, 96), 8),
    ((3, 1001, 260), 2),
]


@every_norm
@both_layouts
@each("dtype", DTYPES)
def test_small_shapes(backend, name, layout, dtype):
    check_channels(backend, *(draw(name, layout, shape, dtype, groups) for shape, groups in SMALL))


@every_norm
@both_layouts
@each("dtype", [BF16, F32])
@pytest.mark.exhaustive
def test_large_shapes(kernels, name, layout, dtype):
    for shape, groups in LARGE[:: 1 if name == "group_norm" else 2]:
        check_channels(kernels, draw(name, layout, shape, dtype, groups))


@every_norm
@both_layouts
@each("dtype", [F16, BF16, F32])
def test_options(backend, name, layout, dtype):
    other = BF16 if dtype == F32 else F32
    options = [
        *(
            {"activation": activation, "shortcut": True}
            for activation in (
                None,
                "relu",
                "silu",
                "gelu",
                "gelu_exact",
                "sigmoid",
                "squared_relu",
            )
        ),
        {
            "activation": "silu",
            "scale_offset": 1.0,
            "per_sample": name != "batch_norm",
            "parameter_type": dtype,
        },
        {"affine": False, "dtype": other, "shortcut": other, "activation": "relu"},
    ]
    if name != "group_norm":
        options += [
            {"given": True, **chosen}
            for chosen in (options[0], options[1], options[-2], {"affine": False})
        ]
    check_channels(
        backend,
        *(
            draw(name, layout, shape, dtype, **chosen)
            for chosen in options
            for shape in ((3, 8, 8, 16), (2, 1500, 6))
        ),
    )


@each("name", ["group_norm", "instance_norm"])
@each("dtype", [BF16, F32])
def test_many_small_planes(kernels, name, dtype):
    options = [
        {"activation": "silu"},
        {"activation": "relu", "scale_offset": 1.0, "parameter_type": dtype},
        {"affine": False, "dtype": F32},
        {"shortcut": True},  # Only its backward pass is a layer norm's.
    ]
    shapes = [(33, 7, 7, 6), (32, 4, 4, 4), (32, 17, 17, 2), (40, 12)]
    check_channels(
        kernels,
        *(draw(name, "first", shapes[0], dtype, **chosen) for chosen in options),
        *(draw(name, "first", shape, dtype) for shape in shapes[1:]),
    )


@each(
    "shape, scale_shape, engine",
    [
        ((32, 64, 7, 7), (64,), "layer"),
        ((32, 64, 33, 33), (64,), "layer"),
        ((32, 64, 8, 8), (64,), "layer"),
        ((32, 64, 16, 16), (64,), "group"),
        ((32, 64, 255, 255), (64,), "group"),
        ((4, 64, 7, 7), (64,), "group"),
        ((32, 64, 7, 7), (32, 64), "group"),
    ],
)
@pytest.mark.usefixtures("cpu")
def test_parameters_are_expanded_only_where_that_pays(shape, scale_shape, engine):
    def loss(x, scale):
        return jaxnorm.group_norm(x, scale, num_groups=8, channel_axis=1).sum()

    arrays = (jax.ShapeDtypeStruct(own, F32) for own in (shape, scale_shape))
    assert [call.target for call in record_calls(jax.grad(loss, (0, 1)), *arrays)] == [
        f"jaxnorm_{engine}_norm_{direction}_v1" for direction in ("forward", "backward")
    ]


def test_many_small_planes_with_what_only_the_column_engines_take(kernels):
    def variance(norm, x):
        return norm(x, shortcut=x, return_stats=True)[1].var.sum()

    def under_six_maps(norm, x, scale):
        for level in range(6):
            norm = jax.vmap(norm, (0, 0 if level % 2 else None))
        return norm(x, scale)

    def both(implementation, x, scale):
        norm = partial(
            jaxnorm.group_norm, num_groups=2, channel_axis=1, implementation=implementation
        )
        return jax.grad(variance, 1)(norm, x[(0,) * 6]), under_six_maps(norm, x, scale)

    args = normal((2,) * 6 + (32, 4, 3)), normal((2, 2, 2, 4))
    gots, wants = kernels.run(partial(both, "native"), *args), both("xla", *args)
    for got, want in zip(gots, wants, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def test_other_arrangements_of_axes(backend):
    check_channels(
        backend,
        Images.draw("group_norm", (5, 6, 12), num_groups=3, batch_dims=0),
        Images.draw("group_norm", (12,), num_groups=3, batch_dims=0),
        Images.draw("group_norm", (2, 3, 5, 12), num_groups=3, batch_dims=2, per_sample=True),
        Images.draw("group_norm", (2, 5, 12, 40), num_groups=3, channel_axis=-2),
        Images.draw("instance_norm", (6, 5, 7), batch_dims=0, channel_axis=0),
        Images.draw("batch_norm", (6, 5, 7), channel_axis=0),
        Images.draw("batch_norm", (6,)),
    )


@every_norm
@both_layouts
@each("shape", [(2, 10, 10, 8), (1, 300, 300, 8)])
def test_hard_statistics(backend, name, layout, shape):
    problem = draw(name, layout, shape)
    noise = normal(problem.arrays["x"].shape, float)
    outlier = noise.copy()
    outlier.flat[0] = 3000
    step = noise + 1e3 * (np.arange(noise.size).reshape(noise.shape) > noise.size / 3)
    inputs = [
        noise + 1e4,
        outlier,
        step,
        noise * 1e18,
        noise * 1e30,
        (noise + 50) * 1e30,
        np.where(noise > 2.5, noise, 0),
    ]
    half = draw(name, layout, shape, F16).with_x(np.clip(noise * 3e4, -6e4, 6e4))
    check_channels(
        backend,
        *map(problem.with_x, inputs),
        half,
        draw(name, layout, shape, BF16).with_x(noise * 1e30),
    )


@every_norm
@both_layouts
@each("shape", [(3, 25, 40, 4), (2, 300, 301, 4), (1, 1, 1, 2)])
def test_constant_groups_give_exactly_the_bias(backend, name, layout, shape):
    problem = draw(name, layout, shape)
    arrays = problem.arrays | {"x": np.full_like(problem.arrays["x"], 1234.567)}
    y = backend.run(lambda a: backend.bind(getattr(jaxnorm, name))(**a, **problem.options), arrays)
    np.testing.assert_array_equal(
        np.moveaxis(y, problem.options.get("channel_axis", -1), -1),
        np.broadcast_to(arrays["bias"], shape),
    )


@every_norm
@both_layouts
@each("value", [np.nan, np.inf])
@each("side", [6, 200])
def test_a_bad_value_spoils_only_its_group(backend, name, layout, value, side):
    problem = draw(name, layout, (2, side, side, 8))
    function, x = backend.bind(getattr(jaxnorm, name)), problem.arrays["x"]
    bad = x.copy()
    bad.flat[0] = value
    clean, spoilt = (
        np.moveaxis(y, problem.options.get("channel_axis", -1), -1)
        for y in backend.run(lambda *xs: [function(x, **problem.options) for x in xs], x, bad)
    )
    own = np.zeros(clean.shape, bool)
    own[: 2 if name == "batch_norm" else 1, ..., : 4 if name == "group_norm" else 1] = True
    assert np.isnan(spoilt[own]).all()
    np.testing.assert_array_equal(spoilt[~own], clean[~own])


def test_long_sums(kernels):
    check_channels(
        kernels,
        Images.draw("batch_norm", (2**20, 8)),
        Images.draw("instance_norm", (1, 1, 2**24), channel_axis=1),
    )


@every_norm
def test_an_empty_batch(name):
    problem = draw(name, "last", (0, 4, 4, 6))
    y, pull_back = jax.vjp(lambda a: getattr(jaxnorm, name)(**a, **problem.options), problem.arrays)
    assert_same_bits(pull_back(y), (jax.tree.map(np.zeros_like, problem.arrays),))


@every_norm
@both_layouts
@each("margin", [1, 64])
def test_only_its_own_memory_is_touched(kernels, name, layout, margin):
    shapes = [(3, 7, 7, 6), (2, 8, 8, 48), (1, 200, 200, 8)]
    with guarded(kernels, margin):
        check_channels(
            kernels,
            *(
                draw(name, layout, shape, BF16, shortcut=True, activation="silu")
                for shape in shapes
            ),
        )


@both_layouts
@each("dtype", DTYPES)
def test_every_cpu_build(cpu_build, layout, dtype):
    check_channels(
        cpu_build,
        draw("group_norm", layout, (2, 9, 9, 22), dtype, activation="silu"),
        draw("batch_norm", layout, (2, 150, 150, 3), dtype),
    )


@each("limits", [(0, 1), (64 << 10, 1), (99 << 10, 1), (0, 8)])
def test_the_plans_of_smaller_cards(cuda, limits):
    cuda.library.override(shared_bytes=limits[0], cluster_blocks=limits[1])
    check_channels(
        cuda,
        *(
            draw("group_norm", layout, shape, BF16, 32, activation="silu", shortcut=True)
            for layout in ("last", "first")
            for shape in ((2, 32, 32, 320), (3, 16, 16, 640))
        ),
    )


@both_layouts
def test_blocks_that_fill_a_multiprocessor(cuda, layout):
    cuda.library.override(multiprocessors=4)
    check_channels(cuda, draw("group_norm", layout, (2, 128, 128, 32), BF16, 1, activation="silu"))


@both_layouts
def test_blocks_that_read_ahead(cuda, layout):
    cuda.library.override(ahead_kilobytes=128)
    check_channels(cuda, draw("group_norm", layout, (37, 8, 8, 640), BF16, 32, activation="silu"))


@every_norm
@both_layouts
def test_two_runs_agree_and_nothing_is_transposed(kernels, name, layout):
    problem = draw(name, layout, (3, 90, 90, 16), BF16)

    def step(arrays):
        y, pull_back = jax.vjp(
            lambda a: kernels.bind(getattr(jaxnorm, name))(**a, **problem.options), arrays
        )
        return y, pull_back(y)

    assert_same_bits(kernels.run(step, problem.arrays), kernels.run(step, problem.arrays))
    assert "stablehlo.transpose" not in jax.jit(step).lower(problem.arrays).as_text()


@every_norm
@each(
    "activation, shortcut, more",
    [("silu", False, []), (None, True, []), ("silu", True, ["bfloat16"]), ("relu", True, ["bool"])],
)
def test_the_backward_pass_keeps_x_and_statistics(name, activation, shortcut, more):
    problem = draw(name, "last", (2, 8, 8, 16), BF16, activation=activation, shortcut=shortcut)
    kept = residuals(lambda a: getattr(jaxnorm, name)(**a, **problem.options), problem.arrays)
    assert [kind for shape, kind in kept if np.prod(shape) > 32] == ["bfloat16", *more]


def test_batch_norm_writes_one_gradient_of_xs_size(kernels):
    def step(x, scale, shortcut):
        y, pull_back = jax.vjp(
            lambda x, s, r: kernels.bind(jaxnorm.batch_norm)(x, s, shortcut=r), x, scale, shortcut
        )
        return pull_back(y)

    calls = kernel_calls(step, normal((8, 4)), normal(4), normal((8, 4)))
    assert [written for _, _, written in calls[1:]] == [{"dscale", "dx"}]


def test_an_activation_of_ones_own():
    x = normal((2, 5, 4), BF16)
    want = jnp.tanh(jaxnorm.group_norm(x, num_groups=2, dtype=F32)).astype(BF16)
    assert_same_bits(jaxnorm.group_norm(x, num_groups=2, activation=jnp.tanh), want)


@each(
    "name, keywords, error, message",
    [
        ("group_norm", {"num_groups": 4}, ValueError, "num_groups=4 must divide the 6 channels"),
        ("group_norm", {"num_groups": 0}, ValueError, "num_groups=0"),
        ("group_norm", {"num_groups": 2.0}, TypeError, "num_groups must be an int"),
        (
            "instance_norm",
            {"channel_axis": 0},
            ValueError,
            "batch_dims=1 must count axes before channel_axis=0",
        ),
        ("instance_norm", {"channel_axis": 3}, ValueError, "channel_axis 3 is out of range"),
        (
            "instance_norm",
            {"scale": np.ones(5)},
            ValueError,
            r"scale has the shape \(5,\), .* \(6,\) or \(2, 6\)",
        ),
        (
            "batch_norm",
            {"bias": np.ones((2, 6))},
            ValueError,
            r"bias has the shape \(2, 6\), .* \(6,\)",
        ),
        ("batch_norm", {"shortcut": np.ones(6)}, ValueError, "shortcut has the shape"),
        ("batch_norm", {"stats": (0, 1)}, TypeError, "stats must be a jaxnorm.Stats"),
        (
            "batch_norm",
            {"stats": jaxnorm.Stats(np.ones(6), np.ones(2))},
            ValueError,
            "stats.var has the shape",
        ),
        ("batch_norm", {"axis_name": "i"}, ValueError, "axis_name 'i' must name an axis"),
        (
            "batch_norm",
            {"axis_index_groups": [[0]]},
            ValueError,
            "axis_index_groups needs an axis_name",
        ),
        ("batch_norm", {"epsilon": -1.0}, ValueError, "epsilon must be"),
    ],
)
def test_errors(name, keywords, error, message):
    with pytest.raises(error, match=message):
        getattr(jaxnorm, name)(jnp.ones((2, 5, 6)), **keywords)


@each("name", ["batch_norm", "instance_norm"])
@each("dtype, activation", [(F32, None), (BF16, "relu")])
def test_with_given_stats_dx_does_not_depend_on_x(backend, name, dtype, activation):
    def gradients(x, scale, bias, stats):
        function = backend.bind(getattr(jaxnorm, name))
        y, pull_back = jax.vjp(
            lambda x, b: function(x, scale, b, stats=stats, activation=activation), x, bias
        )
        return pull_back(jnp.ones_like(y))

    x, ones = np.abs(normal((2, 40, 16), dtype)), np.ones(16, F32)
    spoilt, rest = x.copy(), (2 * ones, ones, jaxnorm.Stats(0 * ones, ones))
    spoilt[1, 7, 3] = np.inf
    assert_same_bits(backend.run(gradients, spoilt, *rest), backend.run(gradients, x, *rest))
