"""Bad arguments get errors that name the argument, what came and what fits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import DROPPING
from harness import assert_same_bits, each, normal

import jaxnorm

X = normal((2, 3, 4))


@each("function", ["layer_norm", "rms_norm"])
@each(
    "arguments, error, message",
    [
        ({"x": X.astype("complex64")}, TypeError, "x must hold floats or integers, not complex64"),
        ({"x": X.astype(jnp.float8_e5m2)}, TypeError, "x must be float16.*not float8_e5m2"),
        ({"x": [1.0, 2.0]}, TypeError, "x must be an array, not list"),
        ({"x": None}, TypeError, "x must be an array, not NoneType"),
        ({"x": 1.0}, ValueError, r"axis -1 is out of range for the shape \(\)"),
        ({"scale": np.ones(5)}, ValueError, r"scale has the shape \(5,\).*\(4,\).*\(2, 3, 4\)"),
        ({"bias": np.ones((1, 2, 3, 4))}, ValueError, r"bias has the shape \(1, 2, 3, 4\)"),
        ({"scale": np.ones(4, "complex64")}, TypeError, "scale must hold floats"),
        ({"axis": 3}, ValueError, r"axis 3 is out of range for the shape \(2, 3, 4\)"),
        ({"axis": (2, -1)}, ValueError, r"axis \(2, -1\) must name each axis"),
        ({"axis": ()}, ValueError, "axis must name at least one axis"),
        ({"axis": 1.0}, TypeError, "axis must be an int or a tuple of ints, not 1.0"),
        ({"epsilon": -1e-5}, ValueError, r"epsilon must be .* in \[0, inf\], not -1e-05"),
        ({"epsilon": np.nan}, ValueError, "epsilon must be a finite number"),
        ({"epsilon": "small"}, TypeError, "epsilon must be a real number, not 'small'"),
        ({"scale_offset": np.ones(4)}, TypeError, "scale_offset must be a real number"),
        ({"activation": "tanh"}, ValueError, "activation must be.*'gelu_exact'.*not 'tanh'"),
        ({"activation": 3}, TypeError, "activation must be a name, a function or None, not 3"),
        ({"dtype": "int8"}, TypeError, "dtype must be float16.*not 'int8'"),
        ({"dtype": "real"}, TypeError, "dtype must be float16.*not 'real'"),
        ({"implementation": "fast"}, ValueError, "implementation must be 'native'.*not 'fast'"),
    ],
)
def test_norms(function, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(jaxnorm, function)(**{"x": X, **arguments})


KEY = np.array([0, 1], np.uint32)


@each("function", DROPPING)
@each(
    "arguments, error, message",
    [
        ({"rate": 1.5}, ValueError, r"rate must be a finite number in \[0, 1\], not 1.5"),
        ({"rate": -0.1}, ValueError, "rate must be a finite number"),
        ({"rate": np.float32("nan")}, ValueError, "rate must be a finite number"),
        ({"rate": np.ones(2)}, ValueError, r"rate must be a scalar, not of shape \(2,\)"),
        ({"key": None}, ValueError, "key is missing: rate=0.5 needs a JAX key"),
        ({"key": 0}, TypeError, "key must be a JAX key.*not 0"),
        ({"key": np.ones(2, "float32")}, TypeError, "key must be a JAX key.*float32"),
        ({"key": np.ones((3, 2), "uint32")}, ValueError, r"key must be one key.*\(3, 2\)"),
        ({"broadcast_dims": (3,)}, ValueError, "broadcast_dims 3 is out of range"),
    ],
)
def test_dropout(function, arguments, error, message):
    with pytest.raises(error, match=message):
        DROPPING[function](**{"rate": 0.5, "key": KEY, **arguments})


@each("function", DROPPING)
def test_a_traced_rate_needs_a_key(function):
    with pytest.raises(ValueError, match="key is missing: a traced rate"):
        jax.jit(lambda rate: DROPPING[function](rate=rate, key=None))(0.0)


def test_dropout_add_needs_a_residual():
    with pytest.raises(TypeError, match="residual must be an array, not NoneType"):
        jaxnorm.dropout_add(X, None, rate=0)


@each("function", ["dropout_add", "add_rms_norm"])
def test_residuals_and_their_parameters(function):
    function = partial(getattr(jaxnorm, function), rate=0)
    with pytest.raises(ValueError, match=r"residual has the shape \(3, 4\).*\(2, 3, 4\)"):
        function(X, X[0])
    for name in ("x_bias", "gate"):
        with pytest.raises(ValueError, match=rf"{name} has the shape \(3,\)"):
            function(X, X, **{name: np.ones(3)})


@each(
    "arguments, error, message",
    [
        ({"dtype": "int16"}, TypeError, "dtype must be int8, float8_e4m3fn or float8_e5m2"),
        ({"rounding": "up"}, ValueError, "rounding must be one of .* not 'up'"),
        ({"dtype": "float8_e5m2", "rounding": "away"}, ValueError, "rounding must be one of"),
        ({"bounds": (-200, 200)}, ValueError, r"bounds for int8 must be .* \[-128, 127\]"),
        ({"bounds": (5, 1)}, ValueError, "bounds must rise"),
        ({"bounds": (-1.5, 1)}, ValueError, "bounds must be whole numbers"),
        ({"bounds": 3}, ValueError, "bounds must be a pair"),
        ({"scale": 0}, ValueError, "scale must be a finite number"),
        ({"scale": np.ones(3)}, ValueError, r"scale must be a scalar or None, not of shape \(3,\)"),
    ],
)
def test_quantize(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxnorm.rms_norm(X, quantize=jaxnorm.Quantize(**{"dtype": "int8", **arguments}))


def test_quantize_beside_other_arguments():
    with pytest.raises(
        TypeError, match=r"quantize must be a jaxnorm\.Quantize or None, not 'int8'"
    ):
        jaxnorm.rms_norm(X, quantize="int8")
    with pytest.raises(ValueError, match="cannot go with quantize="):
        jaxnorm.rms_norm(X, quantize=jaxnorm.Quantize("int8"), dtype="float16")


def test_a_traced_epsilon():
    with pytest.raises(TypeError, match="epsilon must be a number, not a traced value"):
        jax.jit(lambda epsilon: jaxnorm.layer_norm(X, epsilon=epsilon))(1e-5)


def test_numbers_and_axes_may_come_in_any_usual_form():
    want = jaxnorm.layer_norm(X, axis=(1, 2), epsilon=1.0)
    for axis, epsilon in [
        ([2, 1], 1),
        (np.array([-1, 1]), np.float32(1)),
        (range(1, 3), jnp.ones(())),
    ]:
        assert_same_bits(jaxnorm.layer_norm(X, axis=axis, epsilon=epsilon), want)


@each("name", ["layer_norm", "instance_norm", "softmax", "var"])
def test_float64_is_not_taken_for_no_dtype(x64, name):
    function, x = getattr(jaxnorm, name), np.ones((2, 3, 4), np.float32)
    assert [function(x, dtype=dtype).dtype for dtype in (None, np.float64, None)] == [
        np.float32,
        np.float64,
        np.float32,
    ]
