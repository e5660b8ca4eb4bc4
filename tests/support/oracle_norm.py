"""The textbook norms in NumPy's float64, and the check of a back end against them."""

import dataclasses

import jax
import numpy as np
from harness import (
    F32,
    assert_summed_gradient,
    assert_within,
    gradient_bound,
    normal,
    real_type,
    result_bound,
    wide,
)
from scipy.special import expit, ndtr

import jaxnorm


def activate(activation, z):
    """The value and the slope."""
    if activation is None:
        return z, np.ones_like(z)
    if activation == "relu":
        return np.maximum(z, 0), (z > 0).astype(z.dtype)
    if activation == "squared_relu":
        return np.maximum(z, 0) ** 2, 2 * np.maximum(z, 0)
    if activation == "sigmoid":
        return expit(z), expit(z) * expit(-z)
    if activation == "silu":
        return z * expit(z), expit(z) * (1 + z * expit(-z))
    if activation == "gelu":
        c = np.sqrt(8 / np.pi)
        u, du = c * (z + 0.044715 * z**3), c * (1 + 3 * 0.044715 * z**2)
        return z * expit(u), expit(u) * (1 + z * expit(-u) * du)
    return z * ndtr(z), ndtr(z) + z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


class Norm:
    """One norm's values. Parameters broadcast against x."""

    def __init__(
        self, centered, x, scale, bias, axis=-1, epsilon=1e-5, scale_offset=0, activation=None, **_
    ):
        x, self.centered, self.axis = wide(x), centered, axis
        self.mean = self.average(x) if centered else 0 * self.average(x)
        self.centred = x - self.mean
        if centered:  # float64 input needs the correction too.
            self.centred -= self.average(self.centred)
        self.var = self.average(self.centred**2)
        self.rstd = 1 / np.sqrt(self.var + epsilon)
        self.normalised = self.centred * self.rstd
        self.factor = 1 if scale is None else scale_offset + wide(scale)
        self.z = self.normalised * self.factor + (0 if bias is None else wide(bias))
        self.y, self.slope = activate(activation, self.z)
        self.size = x.size // max(self.var.size, 1)
        # In a short row, the largest y may itself be a difference, or an activation's tail.
        short = self.size < 32
        self.y_terms = np.abs(self.normalised * self.factor) + np.abs(self.z) if short else 0

    def average(self, array):
        return array.mean(self.axis, keepdims=True)

    def backward(self, dy, dmean=0, dvar=0):
        """dx, the size of its terms, and the terms of the scale's and the bias's gradients."""
        dz = wide(dy) * self.slope
        g = dz * self.factor
        dx = self.rstd * (g - self.normalised * self.average(g * self.normalised))
        dx -= self.rstd * self.average(g) * self.centered
        from_stats = (dmean + 2 * dvar * self.centred) / self.size
        terms = np.abs(wide(dy) * self.factor * self.rstd) + np.abs(from_stats)
        return dx + from_stats, terms, dz * self.normalised, dz


@dataclasses.dataclass
class Problem:
    x: np.ndarray
    scale: np.ndarray | None = None
    bias: np.ndarray | None = None
    options: dict = dataclasses.field(default_factory=dict)

    @classmethod
    def draw(cls, shape, dtype=F32, /, scale=(), bias=(), parameter_type=None, **options):
        """A parameter's shape is the last axis by default, and None leaves it out."""

        def parameter(own, seed, mean):
            if own is not None:
                return normal(
                    own or shape[-1:], parameter_type or real_type(dtype), seed, mean, 0.5
                )
            return None

        # Means on both sides of the standard deviation, where the kernels change their method.
        x = normal(shape, float, std=2) + normal((*shape[:-1], 1), float, 1, std=2)
        return cls(x.astype(dtype), parameter(scale, 2, 1), parameter(bias, 3, 0), options)

    def with_x(self, x):
        return dataclasses.replace(self, x=x)


def check_norms(backend, name, *problems):
    """Checks y, the statistics and every gradient. The problems share one compiled program."""
    function = backend.bind(getattr(jaxnorm, name))
    wants = [Norm(name == "layer_norm", p.x, p.scale, p.bias, **p.options) for p in problems]

    def run(problem, arrays, dy):
        y, pull_back, stats = jax.vjp(
            lambda *a: function(*a, return_stats=True, **problem.options), *arrays, has_aux=True
        )
        return y, stats, pull_back(dy)

    dys = [
        cotangent_for(w, p.options.get("dtype", p.x.dtype), p.options)
        for p, w in zip(problems, wants, strict=True)
    ]
    arrays = [(p.x, p.scale, p.bias) for p in problems]
    results = backend.run(lambda *a: [*map(run, problems, *a)], arrays, dys)
    for problem, want, dy, (y, stats, gradients) in zip(problems, wants, dys, results, strict=True):
        x = problem.x
        assert y.dtype == dy.dtype
        bound = max(result_bound(y.dtype), result_bound(real_type(x.dtype)))
        assert_within(y, want.y, bound, want.axis, want.y_terms, "y")
        check_stats(stats, want, real_type(x.dtype))
        dx, terms, *summed = want.backward(dy)
        assert gradients[0].dtype == x.dtype
        assert_within(gradients[0], dx, gradient_bound(x.dtype), want.axis, terms, "dx")
        check_parameter_gradients(problem, gradients[1:], summed)


def cotangent_for(want, dtype, options):
    dy = normal(want.y.shape, dtype, 4)
    if options.get("activation") == "relu":
        dy[np.abs(want.z) < 1e-4] = 0  # The kink.
    return dy


def check_parameter_gradients(problem, gradients, terms):
    bound = gradient_bound(real_type(problem.x.dtype))
    for name, got, summed in zip(("scale", "bias"), gradients, terms, strict=True):
        if (like := getattr(problem, name)) is not None:
            assert_summed_gradient(got, summed, like, bound, f"d{name}")


def check_stats(stats, want, dtype):
    mean, var = (array.squeeze(want.axis) for array in (want.mean, want.var))
    assert stats.var.dtype == stats.size.dtype == dtype
    assert stats.size == want.size
    overflowed = np.where(var > np.finfo(dtype).max, np.inf, var)
    assert_within(stats.var, overflowed, result_bound(dtype), (), name="var")
    if want.centered:
        assert_within(stats.mean, mean, result_bound(dtype), (), np.sqrt(var), "mean")
    else:
        assert stats.mean is None
