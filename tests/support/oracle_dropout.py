"""The mask as docs/dropout.md defines it, and the checks of what is fused with it."""

import dataclasses
import math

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
from oracle_norm import Norm, activate, check_stats

import jaxnorm

KEY = np.array([0x12345678, 0x9ABCDEF0], np.uint32)


def philox(counter, key):
    c0, c1, c2, c3 = (np.asarray(word, np.uint64) for word in counter)
    k0, k1 = map(int, key)
    for _ in range(10):
        (high0, low0), (high2, low2) = (
            divmod(c0 * 0xD2511F53, 2**32),
            divmod(c2 * 0xCD9E8D57, 2**32),
        )
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def bits_from(first, count, key):
    """The 16 bits of `count` elements, from the index `first` on."""
    words = [*map(int, key), 0, 0]
    draws = np.arange(first // 8, (first + count) // 8 + 1, dtype=np.uint64)
    output = np.stack(
        np.broadcast_arrays(*philox([draws % 2**32, draws >> 32, *words[2:4]], words[:2])), -1
    )
    return output.astype("<u4").view("<u2").ravel()[first % 8 :][:count]


def mask_of(shape, rate, key, broadcast_dims=(), **_):
    shared = [axis % len(shape) for axis in broadcast_dims]
    drawn = [1 if axis in shared else size for axis, size in enumerate(shape)]
    keep = bits_from(0, math.prod(drawn), key).astype(int) >= round(float(np.float32(rate)) * 65536)
    return np.broadcast_to(keep.reshape(drawn), shape)


@dataclasses.dataclass
class Fused:
    """A call of any function with dropout: its arrays by their keywords, and its options."""

    name: str
    arrays: dict
    options: dict

    @classmethod
    def draw(cls, name, shape, dtype=F32, residual_type=None, shapes=None, **options):
        """`shapes` gives the parameters that are present. () stands for the last axis."""
        arrays = {"x": normal(shape, dtype, std=2)}
        if "add" in name:
            arrays["residual"] = normal(shape, residual_type or dtype, 1, mean=0.5)
        for seed, (parameter, own) in enumerate((shapes or {}).items(), 2):
            arrays[parameter] = normal(own or shape[-1:], real_type(dtype), seed, 0.5, 0.5)
        return cls(name, arrays, {"rate": 0.3, "key": KEY, **options})

    @property
    def is_norm(self):
        return self.name.endswith("norm")

    def call(self, backend, arrays):
        function = backend.bind(getattr(jaxnorm, self.name))
        if not self.is_norm:
            return {"total": function(**arrays, **self.options)}, None
        y, total, stats = function(**arrays, **self.options, return_stats=True)
        return {"y": y, "total": total}, stats


def check_fused(backend, *problems, through=("y", "total")):
    """Checks the results, and every gradient of a loss that goes `through` some of them."""

    def run(problem, arrays, cotangents):
        def chosen(arrays):
            results, stats = problem.call(backend, arrays)
            return {name: results[name] for name in cotangents}, (results, stats)

        _, pull_back, (results, stats) = jax.vjp(chosen, arrays, has_aux=True)
        return results, stats, *pull_back(cotangents)

    def cotangents_of(problem):
        x, total = problem.arrays["x"], problem.arrays.get("residual", problem.arrays["x"])
        both = {"y": normal(x.shape, x.dtype, 20), "total": normal(x.shape, total.dtype, 21)}
        return {name: both[name] for name in (through if problem.is_norm else ["total"])}

    cotangents = [*map(cotangents_of, problems)]
    outcomes = backend.run(
        lambda *a: [*map(run, problems, *a)], [p.arrays for p in problems], cotangents
    )
    for problem, given, outcome in zip(problems, cotangents, outcomes, strict=True):
        _check(problem, given, *outcome)


def _check(problem, cotangents, results, stats, gradients):
    arrays, options = problem.arrays, problem.options
    x, rate = arrays["x"], options["rate"]
    bias_name = "bias" if problem.name == "bias_act_dropout" else "x_bias"
    x_bias, gate, residual = (
        wide(arrays.get(n, v)) for n, v in [(bias_name, 0), ("gate", 1), ("residual", 0)]
    )
    if options.get("deterministic") or rate == 0:
        factor = 1 if options.get("upscale", True) else 1 - rate
    else:
        factor = mask_of(x.shape, **options) / (
            1 - rate if options.get("upscale", True) and rate < 1 else 1
        )
    activation = options.get("activation", "gelu") if problem.name == "bias_act_dropout" else None
    value, slope = activate(activation, wide(x) + x_bias)

    axis, total = options.get("axis", -1) if x.ndim else None, results["total"]
    assert total.dtype == arrays.get("residual", x).dtype
    terms = np.abs(residual) + np.abs(gate * factor) * (np.abs(wide(x)) + np.abs(x_bias))
    assert_within(
        total, residual + gate * factor * value, result_bound(total.dtype), axis, terms, "total"
    )

    dtotal = wide(cotangents.get("total", np.zeros(x.shape)))
    terms, summed = np.abs(dtotal), {}
    if problem.is_norm:
        norm = Norm(
            "layer" in problem.name, total, arrays.get("scale"), arrays.get("bias"), **options
        )
        assert results["y"].dtype == x.dtype
        assert_within(results["y"], norm.y, result_bound(x.dtype), axis, norm.y_terms, "y")
        check_stats(stats, norm, real_type(x.dtype))
        dx, dx_terms, summed["scale"], summed["bias"] = norm.backward(
            cotangents.get("y", 0 * dtotal)
        )
        dtotal, terms = dtotal + dx, terms + dx_terms

    full = {"residual": 1, "x": gate * factor * slope}
    sizes = {"residual": 1, "x": np.abs(gate * factor)}
    summed |= {bias_name: dtotal * full["x"], "gate": dtotal * factor * value}
    # In a very short row, the norm's gradient is itself what is left of a cancellation.
    floors = {bias_name: terms * sizes["x"], "gate": terms * factor * value}
    for name, array in arrays.items():
        if name in full:
            assert gradients[name].dtype == array.dtype
            bound = gradient_bound(array.dtype)
            assert_within(
                gradients[name], dtotal * full[name], bound, axis, terms * sizes[name], f"d{name}"
            )
        else:
            bound = gradient_bound(real_type(x.dtype))
            assert_summed_gradient(
                gradients[name], summed[name], array, bound, f"d{name}", floors.get(name)
            )
