"""Bad arguments get errors that name the argument, what came and what fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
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
