"""What all tests share: back ends, inputs and the error bounds."""

import dataclasses
import os
import re
import subprocess
import sys
from functools import lru_cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quick_compiler

from jaxnorm.primitives.ffi import library

ROOT = Path(__file__).parents[2]
F16, BF16, F32, F64 = DTYPES = tuple(map(np.dtype, ("float16", jnp.bfloat16, "float32", "float64")))


def _name_of(value):
    """Without addresses, which differ between the workers."""
    return re.sub(r" at 0x\w+| ", "", str(value))


each = partial(pytest.mark.parametrize, ids=_name_of)


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    device: jax.Device
    library: object

    def __str__(self):
        return self.name

    @property
    def implementation(self):
        return "xla" if self.name == "xla" else "native"

    def bind(self, function):
        return partial(function, implementation=self.implementation)

    def watch(self, thunk):
        """Runs `thunk`, and proves that the kernels served it, or under "xla" that they did not."""
        before = self.library.calls()
        with jax.default_device(self.device):
            results = jax.block_until_ready(thunk())
        assert (self.library.calls() > before) == (self.name != "xla")
        return results

    def compile(self, function, leaves):
        """Optimising a sweep of many shapes takes seven times as long as the rest of its test."""
        sweeps = self.device.platform == "cpu" and len(leaves) > 12
        return jax.jit(function, compiler_options=quick_compiler.OPTIONS if sweeps else None)

    def run(self, function, *args):
        """`jit(function)(*args)` as NumPy arrays. x64 is on if an argument needs it."""
        leaves = jax.tree.leaves(args)
        wide = any(getattr(leaf, "dtype", None) == F64 for leaf in leaves)
        program = self.compile(function, leaves)
        with jax.enable_x64(wide or jax.config.jax_enable_x64):
            return jax.device_get(self.watch(lambda: program(*args)))


def _backend(name, device):
    return Backend(name, device, library.LIBRARIES[library.platform_of(device)].module)


PLATFORM = library.platform_of(jax.devices()[0])  # Where a program runs by default.
KERNEL_BACKENDS = [_backend("cpu", jax.devices("cpu")[0])]
if PLATFORM in library.GPU_PLATFORMS:
    KERNEL_BACKENDS.append(_backend(PLATFORM, jax.devices()[0]))
BACKENDS = [*KERNEL_BACKENDS, _backend("xla", jax.devices()[0])]


@lru_cache(16)
def _first_draws(seed):
    return np.random.default_rng(seed).standard_normal(2**22)


def normal(shape, dtype=F32, seed=0, mean=0.0, std=1.0):
    if 2**17 < (size := int(np.prod(shape))) <= 2**22:  # The same numbers, drawn once.
        return (mean + std * _first_draws(seed)[:size].reshape(shape)).astype(dtype, copy=False)
    return np.asarray(np.random.default_rng(seed).normal(mean, std, shape)).astype(dtype)


def real_type(dtype):
    return F64 if dtype == F64 else F32


def wide(array):
    return None if array is None else np.asarray(array).astype(np.float64)


def result_bound(dtype):
    return {F64: 1e-13, F32: 2e-6}.get(dtype) or float(jnp.finfo(dtype).eps)


def gradient_bound(dtype):
    return {F64: 1e-12, F32: 2e-5}.get(dtype) or 2 * float(jnp.finfo(dtype).eps)


def assert_within(got, want, bound, axes=-1, terms=0.0, name="result"):
    """max|got - want| <= bound * max|want| in each row. What cancels has its `terms` instead."""
    assert got.shape == want.shape, name
    step = float(jnp.finfo(got.dtype).smallest_subnormal)
    if got.dtype != F16:  # XLA flushes these types' subnormals to zero on the CPU.
        step = float(jnp.finfo(got.dtype).smallest_normal)
    got, finite = wide(got), np.isfinite(want)
    if not finite.all():
        np.testing.assert_array_equal(got[~finite], want[~finite], name)
        got, want, terms = (np.where(finite, array, 0) for array in (got, want, terms))
    size, error = (
        np.max(array, axes, keepdims=True, initial=0)
        for array in (np.maximum(np.abs(want), terms), np.abs(got - want))
    )
    excess = (error - step) / np.maximum(size, 1e-300)
    worst = excess.max(initial=0)
    assert worst <= bound, f"{name}: error {worst:.3g} over {bound:.3g}, shape {want.shape}"


def assert_same_bits(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def assert_trees_close(got, want, tolerance=1e-9):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def sum_to(array, shape):
    """Undoes the broadcast from `shape`."""
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def assert_summed_gradient(got, terms, like, bound, name, sizes=None):
    """`terms` at full size, summed to the shape and type of the parameter `like`."""
    assert got.dtype == like.dtype, name
    sizes = terms if sizes is None else sizes
    want, spread = sum_to(terms, like.shape), np.sqrt(sum_to(sizes**2, like.shape))
    assert_within(got, want, max(bound, gradient_bound(like.dtype)), None, spread, name)


def residuals(function, *args):
    """The shapes and types of what the backward pass keeps."""
    kept = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(function, *a)[1], *args))
    return sorted((leaf.shape, str(leaf.dtype)) for leaf in kept)


def kernel_calls(function, *args):
    """For each custom call in the program: its target, its operands' names, its results' names."""
    calls = []

    def visit(operation):
        attributes = operation.attributes
        if "call_target_name" in attributes and "jaxnorm" in attributes["call_target_name"].value:
            config = attributes["mhlo.backend_config"]
            names = (set(config[side].value.split(",")) for side in ("operands", "results"))
            calls.append((attributes["call_target_name"].value, *names))
        for block in (block for region in operation.regions for block in region):
            for inner in block:
                visit(inner)

    visit(jax.jit(function).lower(*args).compiler_ir().operation)
    return calls


def run_python(*arguments, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


LONG_WIDTHS = [197, 255, 257, 781, 1000, 2049, 4095, 4097, 8193, 50257, 65537, 262144, 1000003]


def threshold_widths(backend):
    """Widths on both sides of each change of plan."""
    if backend.name == "cpu":  # Tiles of 4096: one, prefetched, shared among threads.
        edges = {4096 * tiles for tiles in (1, 2, 3, 8, 31, 32)}
    else:  # A team of lanes, a block or a cluster, whose threads hold 1 to 4 packs of 8.
        teams = (8, 16, 32, 64, 128, 256, 512, 2 * 512, 16 * 512)
        edges = {team * packs * 8 for team in teams for packs in (1, 2, 3, 4)}
    return sorted(edge + step for edge in edges for step in (-1, 0, 8))
