"""Arguments in the forms that programs pass them in."""

import copy
import inspect
from functools import partial, wraps

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import F32, assert_same_bits, each, normal

import jaxnorm
from jaxnorm._ops.arguments import split_activation


class Boxed:
    """An array to `jax.numpy`, but no pytree."""

    def __init__(self, array):
        self.array = array

    def __jax_array__(self):
        return jnp.asarray(self.array)


def param(array):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    return nnx.Param(jnp.asarray(array))


X, VECTOR = normal((2, 3, 4)), 1 + normal(4, seed=1) ** 2


def arguments_for(name, wrap):
    """A value for each of the function's arguments that can be an array."""
    stats = jaxnorm.Stats(wrap(VECTOR), wrap(VECTOR), wrap(6))
    every = {
        **dict.fromkeys(("x", "residual", "shortcut", "logits"), X),
        **dict.fromkeys(("scale", "bias", "x_bias", "gate"), VECTOR),
        **dict.fromkeys(("rate", "epsilon", "scale_offset", "soft_cap", "ddof"), 0.25),
        **dict.fromkeys(("momentum", "label_smoothing"), 0.5),
        **dict.fromkeys(("upscale", "causal", "keepdims", "unbiased"), True),
        "key": jax.random.key(0),
        "where": np.array([1, 0, 2, -1]),
        "labels": np.ones((2, 3), np.int32),
        "shape": np.array(X.shape),
        "axis": 2,
        "broadcast_dims": np.array([0, 1]),
        "num_groups": 2,
        "ignore_index": 3,
        **dict.fromkeys(("cos", "sin"), VECTOR[:2]),
    } | ({"scale": 0.5} if "softmax" in name else {})
    every |= {"gate": X, "up": X} if name.startswith("gated") else {}
    if name == "linear_cross_entropy":
        every |= {"kernel": normal((4, 4)), "weights": X[..., 0] ** 2, "z_loss": 0.25}
        every |= {"class_axis": 0, "chunk_size": 4}
    every = {key: wrap(value) for key, value in every.items()}
    every |= dict.fromkeys(("stats", "running", "batch"), stats)
    every["quantize"] = jaxnorm.Quantize("int8", wrap(0.125), bounds=wrap(np.array([-99, 99])))
    own = inspect.signature(getattr(jaxnorm, name)).parameters
    return {key: value for key, value in every.items() if key in own}


FUNCTIONS = [
    name
    for name in jaxnorm.__all__
    if name != "fuse" and "implementation" in inspect.signature(getattr(jaxnorm, name)).parameters
]


@each("name", FUNCTIONS)
@pytest.mark.parametrize("wrap", [Boxed, param])
def test_whatever_jax_numpy_takes_as_an_array(name, wrap):
    function = getattr(jaxnorm, name)
    want = function(**arguments_for(name, jnp.asarray))
    got = function(**arguments_for(name, wrap))
    if name == "update_running_stats":  # Its size is handed on.
        got, want = got[:2], want[:2]
    assert_same_bits(got, want)


@each("name", ["rms_norm", "batch_norm", "bias_act_dropout"])
def test_with_an_activation_that_is_not_fused(name):
    function = partial(getattr(jaxnorm, name), activation=jnp.sin)
    assert_same_bits(function(Boxed(X), Boxed(VECTOR)), function(X, VECTOR))


def test_an_integer_mask_and_an_array_as_a_shape():
    mask = np.array([1, 0, 256, -1])
    assert_same_bits(jaxnorm.softmax(X, where=mask), jaxnorm.softmax(X, where=mask != 0))
    draw = partial(jaxnorm.dropout_mask, rate=0.5, key=jax.random.key(0))
    for shape in (np.array([2, 9]), jnp.array([2, 9]), (jnp.array(2), np.int8(9))):
        assert_same_bits(draw(shape), draw((2, 9)))


def test_bounds_as_an_array_under_jit():
    function = jax.jit(lambda quantize: jaxnorm.rms_norm(X, quantize=quantize).values.max())
    for most in (5, 7):
        assert function(jaxnorm.Quantize("int8", bounds=np.array([-most, most]))) == most


@each("name", FUNCTIONS)
def test_an_array_for_an_option_is_named(name):
    function, usual = getattr(jaxnorm, name), arguments_for(name, lambda value: value)
    usual.pop("stats", None), usual.pop("quantize", None)
    arrays = {"x", "residual", "shortcut", "logits", "scale", "bias", "x_bias", "gate", "up"}
    arrays |= {"kernel", "weights"}
    for option in inspect.signature(function).parameters.keys() - arrays:
        for wrong in (np.ones((2, 2), F32), jnp.ones((2, 2), jnp.complex64)):
            with pytest.raises((TypeError, ValueError), match=option):
                function(**usual | {option: wrong})


SCHEDULED = {
    "dropout": lambda x, v: jaxnorm.dropout(x, rate=v, key=np.uint32([1, 2])),
    "mask": lambda x, v: jaxnorm.dropout_mask(x.shape, rate=v, key=np.uint32([1, 2])),
    "add_norm": lambda x, v: jaxnorm.add_rms_norm(x, x, rate=v, deterministic=True, upscale=False),
    "softmax": lambda x, v: jaxnorm.softmax(x, scale=v),
    "gradient": lambda x, v: jax.grad(lambda x: jaxnorm.log_softmax(x, scale=v).sum())(x),
    "quantize": lambda x, v: jaxnorm.rms_norm(x, quantize=jaxnorm.Quantize("int8", v)),
    "momentum": lambda x, v: jaxnorm.update_running_stats(
        jaxnorm.Stats(None, x), jaxnorm.Stats(None, -x), momentum=v
    ),
}


@each("name", SCHEDULED)
def test_a_new_scalar_array_compiles_nothing(name, caplog):
    function, x = SCHEDULED[name], jnp.asarray(X)
    function(x, jnp.float32(0.125))
    with jax.log_compiles():
        got = function(x, jnp.float32(0.375))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: -x)(x)
        assert "Compiling" in caplog.text
    assert_same_bits(got, function(x, 0.375))


def test_a_known_array_is_checked_like_a_number():
    assert_same_bits(jaxnorm.dropout(X, rate=jnp.float32(0)), X)
    with pytest.raises(ValueError, match=r"rate must be a finite number in \[0, 1\], not 1.5"):
        jaxnorm.dropout(X, rate=jnp.float32(1.5), key=jax.random.key(0))


def cloudpickled(function):
    cloudpickle = pytest.importorskip("cloudpickle")
    return cloudpickle.loads(cloudpickle.dumps(function))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, cloudpickled])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (jax.nn.relu, "relu"),
        (jax.nn.silu, "silu"),
        (jax.nn.gelu, "gelu"),
        (partial(jax.nn.silu), "silu"),
        (partial(jax.nn.gelu, approximate=True), "gelu"),
        (partial(jax.nn.gelu, approximate=False), "gelu_exact"),
        (jax.nn.sigmoid, "sigmoid"),
    ],
)
def test_copies_of_an_activation_are_fused(duplicate, function, name):
    assert split_activation(duplicate(function)) == (name, None)
    np.testing.assert_allclose(
        jaxnorm.bias_act_dropout(X, activation=function), function(X), atol=1e-6
    )


def test_lookalikes_are_not():
    straight_through = jax.custom_jvp(jax.nn.relu.fun)
    straight_through.defjvps(lambda tangent, *_: tangent)
    halved = wraps(jax.nn.silu)(lambda x: jax.nn.silu(x) / 2)
    for function in (straight_through, halved, jax.jit(halved), jax.nn.relu6, jax.nn.softplus):
        assert split_activation(function) == (None, function)
