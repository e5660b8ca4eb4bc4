"""The check of quantised results against the textbook norm of oracle_norm.py."""

import jax.numpy as jnp
import numpy as np
from harness import F32, assert_same_bits, assert_within, wide
from oracle_norm import Norm

import jaxnorm

INT8, E4M3, E5M2 = TYPES = tuple(map(jnp.dtype, ("int8", jnp.float8_e4m3fn, jnp.float8_e5m2)))
HIGHEST = {INT8: 127, E4M3: 448, E5M2: 57344}


def rounded(steps, dtype):
    return np.round(steps) if dtype == INT8 else wide(steps.astype(dtype))


def assert_quantized(got, y, quantize, axis=-1):
    lowest, highest = quantize.bounds or (-HIGHEST[quantize.dtype], HIGHEST[quantize.dtype])
    assert (got.values.dtype, got.scale.dtype) == (quantize.dtype, F32)
    largest = np.abs(y).max(axis, keepdims=True)
    if quantize.scale is None:
        assert_within(got.scale, largest / highest, 4e-6, (), 1 / highest)
    else:
        assert_same_bits(got.scale, np.float32(quantize.scale))
    # Near a tie, y's own error may decide.
    low, high = (
        rounded(np.clip((y + slack) / wide(got.scale), lowest, highest), quantize.dtype)
        for slack in (-4e-6 * (largest + 1), 4e-6 * (largest + 1))
    )
    assert np.all((low <= wide(got.values)) & (wide(got.values) <= high))


def check_quantized(backend, name, quantize, *problems):
    function = backend.bind(getattr(jaxnorm, name))

    def run(problem, x, scale, bias):
        if name.startswith("add"):
            return function(x, x[::-1], scale, bias, quantize=quantize, **problem.options)
        return function(x, scale, bias, quantize=quantize, **problem.options), x

    arrays = [(p.x, p.scale, p.bias) for p in problems]
    results = backend.run(
        lambda arrays: [run(p, *a) for p, a in zip(problems, arrays, strict=True)], arrays
    )
    for p, (got, total) in zip(problems, results, strict=True):
        norm = Norm("layer" in name, total, p.scale, p.bias, **p.options)
        assert_quantized(got, norm.y, quantize, norm.axis)
