"""Norms in which a kernel only measures and XLA does the rest, as NVIDIA GPUs run some."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import modules_of
from harness import BF16, F32, F64, Backend, each, normal
from oracle_channels import Images, check_channels

import jaxnorm
from jaxnorm.primitives import lowering


class _Default(Backend):
    implementation = None


@pytest.fixture
def default(kernels, monkeypatch):
    """A back end that makes an NVIDIA GPU's choices."""
    monkeypatch.setattr(lowering, "_COMPARED_ON", kernels.name)
    jax.clear_caches()
    yield _Default(kernels.name, kernels.device, kernels.library)
    jax.clear_caches()


def on_kernels(function, *args):
    rows = jaxnorm.explain(function, *args)
    return [row.op for row in rows if row.implementation != "xla"]


def noise_like(array):
    return jnp.zeros_like(array) + normal(array.shape, array.dtype, 2)


def with_gradients(function):
    """Every result gets a cotangent, the statistics too."""

    def step(*args):
        results, pull_back = jax.vjp(function, *args)
        return results, pull_back(jax.tree.map(noise_like, results))

    return step


def assert_close(got, want):
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max())


def odd_planes(dtype, **options):
    return Images.draw("group_norm", (3, 12, 5, 7), dtype, num_groups=4, channel_axis=1, **options)


@each("dtype", [BF16, F32, F64])
def test_odd_planes(default, dtype):
    check_channels(
        default,
        odd_planes(dtype, activation="silu", scale_offset=1.0),
        odd_planes(dtype, per_sample=True, shortcut=True, activation="gelu"),
        odd_planes(dtype, affine=False, shortcut=True, activation="relu"),
        Images.draw("instance_norm", (2, 3, 33), dtype, channel_axis=1),
    )


@each("mean, size", [(1e4, 1), (0, 1e30), (0, 1e-15)])
def test_hard_values(default, mean, size):
    problem = odd_planes(F32, activation="silu", epsilon=0.0)
    check_channels(default, problem.with_x(normal((3, 12, 5, 7), F64) * size + mean))


def through_statistic(name, implementation=None):
    def total(x):
        keywords = {"num_groups": 2, "channel_axis": 1, "implementation": implementation}
        return getattr(jaxnorm.group_norm(x, return_stats=True, **keywords)[1], name).sum()

    return jax.grad(total)


every_statistic = each("name, size", [("mean", 1), ("var", 1), ("mean", 3e38), ("var", 1e20)])


@every_statistic
def test_gradients_through_the_statistics(default, name, size):
    x = np.tanh(normal((4, 4, 6, 5))) * np.float32(size)
    assert_close(*(default.run(through_statistic(name, how), x) for how in (None, "native")))


@every_statistic
def test_gradients_through_the_statistics_of_split_groups(cpu, name, size):
    x, gradient = np.tanh(normal((4, 4, 6, 5))) * np.float32(size), through_statistic(name)
    mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, None, "a")))
    assert_close(cpu.run(gradient, split), cpu.run(gradient, x))


def test_an_empty_batch_has_zero_gradients(default):
    x = jnp.zeros((0, 4))

    def total(scale):
        return jaxnorm.batch_norm(x, scale, shortcut=x, activation="relu").sum()

    assert jax.grad(total)(jnp.ones(4)).tolist() == [0] * 4


@each(
    "shape, expected",
    [
        ((3, 12, 5, 7), ["moments"]),
        ((3, 12, 4, 7), ["group_norm", "group_norm_backward"]),
        ((32, 12, 5, 7), ["group_norm", "group_norm_backward"]),
    ],
)
def test_only_few_odd_planes_go_to_xla(default, shape, expected):
    def norm(x, scale):
        return jaxnorm.group_norm(x, scale, num_groups=4, channel_axis=1)

    assert on_kernels(with_gradients(norm), normal(shape, F32), normal(12, F32)) == expected


def test_large_wide_odd_planes_keep_the_kernel(default):
    def norm(x):
        return jaxnorm.group_norm(x, jnp.ones(128), num_groups=4, channel_axis=1)

    for dtype, expected in ((F32, "group_norm"), (BF16, "moments")):
        assert on_kernels(norm, jax.ShapeDtypeStruct((4, 128, 129, 129), dtype)) == [expected]


@each("dtype", [BF16, F32])
def test_a_batch_norms_gradient_behind_a_shortcut_and_a_relu(default, dtype):
    problem = Images.draw("batch_norm", (6, 5, 4, 16), dtype, shortcut=True, activation="relu")
    check_channels(default, problem)
    step = with_gradients(lambda arrays: jaxnorm.batch_norm(**arrays, **problem.options))
    assert on_kernels(step, problem.arrays) == ["batch_norm"]


def layer_step(name, axis_name=None, **options):
    """Of a Linen layer, on (2, 4, 5, 8) values with a large mean."""
    x = normal((2, 4, 5, 8), F32, mean=1e3)
    named = {"axis_name": axis_name} if axis_name else {}
    layer = getattr(modules_of("linen")[1], name)(**options, **named)
    variables = jax.tree.map(
        lambda leaf: normal(leaf.shape, F32, 1, 1, 0.1),
        jax.eval_shape(layer.init, jax.random.key(0), x),
    )

    def apply(variables, x):
        return layer.apply(variables, x, mutable=["batch_stats"])

    mapped = jax.vmap(apply, (None, 0), axis_name=axis_name) if axis_name else apply
    return with_gradients(mapped), variables, x


TRAINING = {"use_running_average": False}
BARE = {"use_scale": False, "use_bias": False}


@each(
    "name, options, expected",
    [
        ("BatchNorm", TRAINING, ["moments"]),
        ("BatchNorm", TRAINING | BARE, ["moments"]),
        ("BatchNorm", TRAINING | {"axis_name": "batch"}, ["moments"]),
        ("BatchNorm", {"use_running_average": True}, []),
        ("BatchNorm", TRAINING | {"activation": "relu"}, ["batch_norm", "batch_norm_backward"]),
        ("LayerNorm", BARE, ["moments"]),
        ("LayerNorm", BARE | {"reduction_axes": (2, 3)}, ["moments"]),
        ("LayerNorm", {}, ["layer_norm", "layer_norm_backward"]),
    ],
)
def test_layers_whose_neighbors_xla_joins(default, monkeypatch, name, options, expected):
    step, *args = layer_step(name, **options)
    assert on_kernels(step, *args) == expected
    got = jax.jit(step)(*args)
    monkeypatch.setenv("JAXNORM_IMPLEMENTATION", "native")
    jax.clear_caches()
    assert_close(got, default.run(step, *args))


@each("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@each("name, options", [("BatchNorm", TRAINING), ("LayerNorm", BARE)])
@each("spec", [("a", "b"), ("a", None, None, "b")])
def test_on_a_mesh(cpu, monkeypatch, kind, name, options, spec):
    step, variables, x = layer_step(name, **options)
    want = jax.jit(step)(variables, x)
    monkeypatch.setattr(lowering, "_COMPARED_ON", "cpu")
    jax.clear_caches()
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        x = jax.device_put(x, jax.P(*spec))
        assert on_kernels(step, variables, x) == ["moments"]
        assert_close(jax.jit(step)(variables, x), want)
    jax.clear_caches()
