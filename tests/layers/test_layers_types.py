"""Results and state have the stock types, and nothing is lost to 16 bits on the way there."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import FRAMEWORKS, default_promotion, drop, modules_of, native  # noqa: F401
from harness import BF16, F16, F32, each
from layer_cases import USUAL, equinox_case, flax_case, haiku_case

pytestmark = pytest.mark.usefixtures("native")


def types(function, *args):
    leaves = jax.tree.leaves(jax.eval_shape(function, *args))
    return [(leaf.dtype, leaf.weak_type) for leaf in leaves]


@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")
@each("case", USUAL)
def test_a_numpy_epsilon_or_a_weak_input_gives_the_stock_types(case):
    options = {"epsilon" if case.framework in ("linen", "nnx") else "eps": np.float32(1e-5)}
    options |= {"linen": {"param_dtype": BF16}, "nnx": {"param_dtype": BF16}, "haiku": {},
                "equinox": {"dtype": BF16}}[case.framework]  # fmt: skip
    drivers = dataclasses.replace(case, options=case.options | options).drivers()
    half = jax.ShapeDtypeStruct(case.shape, BF16)
    weak = jax.ShapeDtypeStruct(case.shape, F32, weak_type=True)
    for x in [half] if (case.framework, case.layer) == ("equinox", "BatchNorm") else [half, weak]:
        with default_promotion():
            want, got = (
                types(lambda h, x, d=d: d.apply(*d.init(h, **case.call), x, **case.call), half, x)
                for d in drivers
            )
        assert got == want, x


@each("framework", FRAMEWORKS)
def test_dropout_has_the_stock_type(framework):
    inputs = [jnp.full(4, 1.0), jnp.ones(4), jnp.ones(4, BF16), jnp.arange(4)]
    rates = [0.5, np.float32(0.5), np.float64(0.5), jnp.asarray(0.5), np.asarray(0.5, BF16)]
    compared = 0
    for x, rate in itertools.product(inputs, rates):

        def outcome(module, x=x, rate=rate):
            return types(lambda x, key: drop(framework, module, x, rate, key), x, jax.random.key(0))

        stock, ours = modules_of(framework)
        try:
            with default_promotion():
                want = outcome(stock)
        except TypeError:  # Flax takes no rate that changes the type.
            continue
        assert outcome(ours) == want, (x, rate)
        compared += 1
    assert compared >= 8


@each("framework", ["haiku", "equinox"])
def test_dropout_into_float32_does_not_overflow_float16(kernels, framework):
    (_, ours), x = modules_of(framework), np.full(64, 60000, F16)
    y = kernels.run(lambda x: drop(framework, ours, x, np.float32(0.5), jax.random.key(0)), x)
    assert set(y.tolist()) == {0, 120000}


def run(kernels, case, x, change):
    """Our layer's result and state. `change(name, array)` edits the variables of a float32 run."""
    _, ours = case.drivers()

    def step(x):
        variables = ours.init(x.astype(F32), **case.call)
        variables = jax.tree.map_with_path(
            lambda p, v: change(jax.tree_util.keystr(p), v), variables
        )
        return ours.apply(*variables, x, **case.call)

    return kernels.run(step, x)


_FROZEN = {"use_running_average": True}
_UNFORCED = {"force_float32_reductions": False, "dtype": F16}
_BARE = {"create_scale": False, "create_offset": False}


@each(
    "case",
    [
        flax_case("linen", "BatchNorm", "", dtype=F16, **_FROZEN),
        flax_case("linen", "BatchNorm", "", param_dtype=F16, **_UNFORCED, **_FROZEN),
        flax_case("nnx", "BatchNorm", "", 2, dtype=F16, **_FROZEN),
        haiku_case("BatchNorm", "", call={"is_training": False}, **_BARE),
    ],
)
def test_a_running_variance_beyond_float16(kernels, case):
    def change(name, value):
        if "var" in name or "mean" in name:
            return jnp.full(value.shape, 1e6 if "var" in name else 0, F32)
        return value

    y, _ = run(kernels, case, np.array([[1000, -500]], F16), change)
    assert (y.dtype, y.tolist()) == (F16, [[1, -0.5]])


@each(
    "case",
    [
        flax_case("linen", "BatchNorm", "", momentum=0.0, **_UNFORCED),
        flax_case("nnx", "BatchNorm", "", 1, momentum=0.0, dtype=F16),
        haiku_case("BatchNorm", "", decay_rate=0.0, **_BARE),
        equinox_case("BatchNorm", "", (2, 1), momentum=0.0, mode="batch"),
    ],
)
def test_float32_state_takes_a_batchs_variance_beyond_float16(kernels, case):
    y, state = run(kernels, case, np.array([[1000], [-1000]], F16), lambda name, value: value)
    np.testing.assert_allclose(y.ravel(), [1, -1], rtol=1e-6)
    assert max(leaf.max() for leaf in jax.tree.leaves(state)) == 1e6


@each(
    "case",
    [
        flax_case("nnx", "LayerNorm", "", 3, dtype=F16, use_bias=False, epsilon=0.0),
        flax_case("linen", "LayerNorm", "", param_dtype=F16, use_bias=False, **_UNFORCED),
    ],
)
def test_a_scale_beyond_float16(kernels, case):
    y, _ = run(kernels, case, np.array([-1, 0, 1], F16), lambda *_: jnp.array([1, 1e6, 1]))
    np.testing.assert_allclose(y, [-(1.5**0.5), 0, 1.5**0.5], rtol=1e-3)


def test_nnx_does_not_round_a_float32_parameters_gradient_to_float16(kernels):
    case = flax_case("nnx", "LayerNorm", "", 2, dtype=F16)
    (_, ours), x = case.drivers(), np.array([[1, -1]] * 4, F16)
    parameters, state = ours.init(x)
    scaled_loss = jax.grad(lambda p: 30000 * ours.apply(p, state, x)[0].astype(F32).sum())
    assert kernels.run(scaled_loss, parameters)["bias"].tolist() == [120000] * 2


def test_equinox_normalises_with_averages_that_its_float16_state_cannot_hold(kernels):
    x = np.array([[1000], [-1000]], F16)
    training = equinox_case("BatchNorm", "", (2, 1), mode="ema", dtype=F16)
    y, state = run(kernels, training, x, lambda name, value: value)
    assert (y.dtype, y.tolist(), state[-1].dtype) == (F16, [[1], [-1]], F16)

    def after_one_step(name, value):  # The sum of variances is 1/64 of their average.
        return {"[1][0]": value + 1, "[1][2]": jnp.full(1, 1e6 / 64, F16)}.get(name, value)

    options = {"mode": "batch", "dtype": F16, "momentum": 63 / 64, "inference": True}
    y, _ = run(kernels, equinox_case("BatchNorm", "", (2, 1), **options), x, after_one_step)
    assert (y.dtype, y.tolist()) == (F16, [[1], [-1]])


@each(
    "case",
    [
        flax_case("linen", "BatchNorm", "", momentum=0.97),
        flax_case("nnx", "BatchNorm", "", 1, momentum=0.97),
    ],
)
def test_bfloat16_state_does_not_round_the_momentum(kernels, case):
    """Rounded to 0.96875 beside a weight of 0.03, it would make a steady average drift."""

    def steady(name, value):
        return jnp.full(value.shape, 255, BF16) if "mean" in name else value

    _, state = run(kernels, case, np.full((2, 1), 255, BF16), steady)
    assert float(jax.tree.leaves(state)[0][0]) == pytest.approx(255, rel=1e-6)


def test_a_scale_for_each_pixel_meets_unrounded_values(kernels):
    x = np.array([[[1.0], [3.0], [8.0]]], BF16)
    exact = (x.astype(F32) - 4) / np.sqrt(26 / 3 + 1e-5)
    offset = -exact.astype(BF16)  # What is left is the error of rounding.
    case = haiku_case("GroupNorm", "", groups=1, call={"offset": offset}, **_BARE)
    y, _ = run(kernels, case, x, None)
    np.testing.assert_allclose(y.astype(F32), exact + offset.astype(F32), rtol=1e-2)
