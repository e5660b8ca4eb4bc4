"""Gates, rotations and sandwich norms in NumPy's float64, and the check of a back end against them.

A formula gives its results and its gradients. Each comes with the size of its terms.
"""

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
from oracle_norm import Norm, activate

import jaxnorm
from jaxnorm._ops.gate.api import bind_gate
from jaxnorm._ops.gate.reference import GateOptions
from jaxnorm._ops.norm.settings import rms_options
from jaxnorm._ops.sandwich.api import sandwich_rms_norm
from jaxnorm._ops.sandwich.reference import SandwichOptions


def biased_gate(
    x, up=None, x_bias=None, up_bias=None, activation="silu", up_first=False, implementation=None
):
    """`gated_activation`, with what only `fuse` passes."""
    options = GateOptions(activation, up_first)
    return bind_gate(x, up, (x_bias, up_bias), options, None, implementation)


def sandwich(x, residual, x_scale=None, scale=None, epsilon=1e-5, **keywords):
    options = SandwichOptions(rms_options(2 * epsilon, 1.0), rms_options(epsilon, 0.0))
    return sandwich_rms_norm(x, residual, x_scale, scale, options=options, **keywords)


def _gate(got, dy, x, up=None, x_bias=0, up_bias=0, activation="silu", up_first=False, **_):
    order, is_packed = slice(None, None, -1 if up_first else 1), up is None
    x, up = np.split(x, 2, -1)[order] if is_packed else (x, up)
    (value, slope), size = activate(activation, x + x_bias), np.abs(up) + np.abs(up_bias)
    # In an activation's tail, the error follows its input.
    reach = np.maximum(np.abs(value), np.abs(x) + np.abs(x_bias))
    dx, dup = (dy * slope * (up + up_bias), np.abs(dy) * size), (dy * value, np.abs(dy) * reach)
    gradients = {"x": dx, "up": dup, "x_bias": dx, "up_bias": dup}
    if is_packed:
        gradients["x"] = [np.concatenate(pair[order], -1) for pair in zip(dx, dup, strict=True)]
    return [(value * (up + up_bias), reach * size if x.shape[-1] < 32 else 0)], gradients


def _gated_norm(got, dy, x, gate, scale=None, activation="silu", gate_first=False, **options):
    value, slope = activate(activation, gate)
    reach = np.maximum(np.abs(value), np.abs(gate))
    norm = Norm(False, x * value if gate_first else x, scale, None, **options)
    if gate_first:
        d, terms, dscale, _ = norm.backward(dy)
        gradients = {"x": (d * value, terms * reach), "gate": (d * x * slope, terms * np.abs(x))}
        return [(norm.y, norm.y_terms)], gradients | {"scale": (dscale, None)}
    dx, _, dscale, _ = norm.backward(dy * value)
    _, terms, dscale_terms, _ = norm.backward(dy * reach)
    gradients = {"x": (dx, terms), "gate": (dy * norm.y * slope, np.abs(dy * norm.y))}
    return [(norm.y * value, norm.y_terms * reach)], gradients | {"scale": (dscale, dscale_terms)}


def _rope(got, dy, x, cos, sin, scale=None, interleaved=False, **options):
    h, norm = cos.shape[-1], Norm(False, x, scale, None, **options)
    a, b = (
        (np.s_[..., 0 : 2 * h : 2], np.s_[..., 1 : 2 * h : 2])
        if interleaved
        else (np.s_[..., :h], np.s_[..., h : 2 * h])
    )

    def rotated(z, cos, sin, other):
        y = z.copy()
        y[a], y[b] = z[a] * cos + z[b] * other, z[b] * cos + z[a] * sin
        return y

    def sizes(z):
        return rotated(*map(np.abs, (z, cos, sin, sin)))

    z = norm.y
    dx, _, dscale, _ = norm.backward(rotated(dy, cos, -sin, sin))
    _, terms, dscale_terms, _ = norm.backward(sizes(dy))
    pair = np.hypot(dy[a], dy[b]) * np.hypot(z[a], z[b])
    return [(rotated(z, cos, sin, -sin), sizes(z))], {
        "x": (dx, terms),
        "scale": (dscale, dscale_terms),
        "cos": (dy[a] * z[a] + dy[b] * z[b], pair),
        "sin": (dy[b] * z[a] - dy[a] * z[b], pair),
    }


def _sandwich(got, dy, dtotal, x, residual, x_scale=None, scale=None, epsilon=1e-5):
    inner = Norm(False, x, x_scale, None, epsilon=2 * epsilon, scale_offset=1.0)
    outer = Norm(False, got[1], scale, None, epsilon=epsilon)
    d, terms, dscale, _ = outer.backward(dy)
    d, terms = d + dtotal, terms + np.abs(dtotal)
    dx, _, dx_scale, _ = inner.backward(d)
    _, dx_terms, dx_scale_terms, _ = inner.backward(terms)
    total = inner.y + residual, np.abs(inner.y) + np.abs(residual)
    return [(outer.y, outer.y_terms), total], {
        "x": (dx, dx_terms),
        "residual": (d, terms),
        "x_scale": (dx_scale, dx_scale_terms),
        "scale": (dscale, None),
    }


FUNCTIONS = {
    "gated_activation": (jaxnorm.gated_activation, _gate),
    "biased_gate": (biased_gate, _gate),
    "gated_rms_norm": (jaxnorm.gated_rms_norm, _gated_norm),
    "rms_norm_rope": (lambda scale=None, **k: jaxnorm.rms_norm_rope(scale=scale, **k), _rope),
    "sandwich": (sandwich, _sandwich),
}
_FULL = ("x", "up", "gate", "residual")


@dataclasses.dataclass
class Neighbor:
    """A call: its arrays by their keywords, and its options."""

    name: str
    arrays: dict
    options: dict

    @classmethod
    def draw(cls, name, shape, dtype=F32, shapes=None, **options):
        """`shapes` gives the arrays beside x. () is x's type, or a parameter's usual shape."""
        arrays = {"x": normal(shape, dtype, std=2)}
        for seed, (array, own) in enumerate((shapes or {}).items(), 1):
            if array in _FULL:
                arrays[array] = normal(shape, own or dtype, seed)
            else:
                arrays[array] = normal(own or shape[-1:], real_type(dtype), seed, 0.5, 0.5)
        return cls(name, arrays, options)

    def with_arrays(self, **arrays):
        return dataclasses.replace(self, arrays=self.arrays | arrays)


def gates(shape, dtype, **options):
    """With `shape` for the result: two inputs, and packed."""
    yield Neighbor.draw("gated_activation", shape, dtype, {"up": ()}, **options)
    yield Neighbor.draw("gated_activation", (*shape[:-1], 2 * shape[-1]), dtype, **options)


def gated_norms(shape, dtype, **options):
    for gate_first in (False, True):
        shapes = {"gate": (), "scale": ()}
        yield Neighbor.draw(
            "gated_rms_norm", shape, dtype, shapes, gate_first=gate_first, **options
        )


def ropes(shape, dtype, pairs=None, **options):
    """The tables vary along the first axis."""
    table = (shape[0], *[1] * (len(shape) - 2), shape[-1] // 2 if pairs is None else pairs)
    for interleaved in (False, True):
        shapes = {"scale": (), "cos": table, "sin": table}
        yield Neighbor.draw(
            "rms_norm_rope", shape, dtype, shapes, interleaved=interleaved, **options
        )


def sandwiches(shape, dtype):
    yield Neighbor.draw(
        "sandwich", shape, dtype, dict.fromkeys(["residual", "x_scale", "scale"], ())
    )


def check_neighbors(backend, *problems, through=(0, 1)):
    """Checks the results, and every gradient of a loss that goes `through` some of them."""

    def call(problem, arrays):
        return jax.tree.leaves(
            backend.bind(FUNCTIONS[problem.name][0])(**arrays, **problem.options)
        )

    def run(problem, arrays, cotangents):
        def chosen(arrays):
            results = call(problem, arrays)
            return {i: results[i] for i in cotangents}, results

        _, pull_back, results = jax.vjp(chosen, arrays, has_aux=True)
        return results, *pull_back(cotangents)

    def cotangents_of(problem):
        x, is_packed = (
            problem.arrays["x"],
            "gat" in problem.name and not {*_FULL[1:]} & {*problem.arrays},
        )
        shape = (*x.shape[:-1], x.shape[-1] // 2) if is_packed else x.shape
        types = [problem.options.get("dtype", x.dtype)]
        types += [problem.arrays["residual"].dtype] if problem.name == "sandwich" else []
        return {i: normal(shape, kind, 20 + i) for i, kind in enumerate(types) if i in through}

    cotangents = [*map(cotangents_of, problems)]
    arrays = [problem.arrays for problem in problems]
    outcomes = backend.run(lambda *a: [*map(run, problems, *a)], arrays, cotangents)
    for problem, given, outcome in zip(problems, cotangents, outcomes, strict=True):
        _check(problem, given, *outcome)


def _check(problem, cotangents, results, gradients):
    arrays, real = problem.arrays, real_type(problem.arrays["x"].dtype)
    given = [wide(cotangents.get(i, np.zeros(result.shape))) for i, result in enumerate(results)]
    wants, want_gradients = FUNCTIONS[problem.name][1](
        results, *given, **{name: wide(a) for name, a in arrays.items()}, **problem.options
    )
    for i, (got, (want, terms)) in enumerate(zip(results, wants, strict=True)):
        assert i not in cotangents or got.dtype == cotangents[i].dtype
        bound = max(result_bound(got.dtype), result_bound(real))
        assert_within(got, want, bound, -1, terms, f"{problem.name} {problem.options}")
    for name, array in arrays.items():
        (want, terms), label = want_gradients[name], f"d{name} of {problem.name} {problem.options}"
        if name in _FULL:
            assert gradients[name].dtype == array.dtype
            assert_within(gradients[name], want, gradient_bound(array.dtype), -1, terms, label)
        else:
            assert_summed_gradient(gradients[name], want, array, gradient_bound(real), label, terms)
