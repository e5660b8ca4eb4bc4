"""Inputs and small programs for the tests of `fuse`, and the comparison with the original."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import subjaxprs

import jaxnorm

BF16, F32 = jnp.bfloat16, jnp.float32
_rng = np.random.default_rng(0)


def normal(*shape, rng=_rng):
    return (rng.standard_normal(shape) + 0.5).astype(np.float32)


X, R, W, B, M = normal(2, 6, 8), normal(2, 6, 8), normal(8), normal(8), normal(2, 1, 8)
CUBE, IMAGE, MATRIX = normal(8, 8, 8), normal(2, 4, 4, 8), normal(8, 8) / 4
LABELS = _rng.integers(0, 8, (2, 6)).astype(np.int32)
PADDED = np.where(np.arange(6) % 2, LABELS, [[-1, 0, 8, 0, -100, 0]]).astype(np.int32)
MASK = (_rng.random((2, 6, 8)) < 0.6) & (np.arange(6) != 2)[:, None]  # Row 2 is masked entirely.


def mean(x, axis=-1):
    return jnp.mean(x, axis, keepdims=True)


def var(x, axis=-1, **keywords):
    return jnp.var(x, axis, keepdims=True, **keywords)


def rms(x, w=1.0):
    return x * lax.rsqrt(mean(x * x) + 1e-3) * w


def ln(x, axis=-1):
    return (x - mean(x, axis)) / jnp.sqrt(var(x, axis) + 1e-3)


def native(fn, **options):
    return jaxnorm.fuse(fn, **{"implementation": "native", **options})


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_gradients(fn, *args):
    """The results, and the gradients for fixed random cotangents."""
    leaves, tree = jax.tree.flatten(args)

    def of_floats(floats):
        return fn(*tree.unflatten([floats.get(i, leaf) for i, leaf in enumerate(leaves)]))

    results, pull_back = jax.vjp(of_floats, {i: x for i, x in enumerate(leaves) if is_float(x)})
    draw = np.random.default_rng(1).standard_normal
    cotangents = jax.tree.map(lambda y: jnp.zeros_like(y) + draw(y.shape).astype(y.dtype), results)
    return results, pull_back(cotangents)


def labels_of(rows):
    """Such as "rms_norm: scale", and for a site that stays in XLA, its reason in brackets."""
    return [
        row.op + f": {row.fused}" * bool(row.fused) + f" [{row.reason}]" * bool(row.reason)
        for row in rows
        if row.op != "moments"
    ]


def sites(fn, *args, **options):
    return labels_of(jaxnorm.explain(native(fn, **options), *args))


def primitives(fn, *args):
    """The names of those at any depth, but not inside a function with a derivative rule."""

    def visit(jaxpr):
        yield from (eqn.primitive.name for eqn in jaxpr.eqns)
        for eqn in jaxpr.eqns:
            if not eqn.primitive.name.startswith("custom_"):
                for inner in subjaxprs(jaxpr.replace(eqns=[eqn])):
                    yield from visit(getattr(inner, "jaxpr", inner))

    return [*visit(jax.make_jaxpr(fn)(*args).jaxpr)]


def assert_close(got, want, tolerance=2e-4, floor=1e-2):
    """NaNs and infinities must be in the same places."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        size = np.abs(b[np.isfinite(b)]).max(initial=floor)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * size)


def quickly(fn):
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})


def check(kernels, fn, args, expected, *, reference=None, tolerance=2e-4, floor=1e-2, **options):
    """`fn` has the expected sites, if any are given, and fusing them changes nothing."""
    found = sites(fn, *args, **options)
    assert expected is None or found == ([expected] if isinstance(expected, str) else expected)
    pair = (native(fn, **options), reference or fn)
    program = quickly(lambda *args: [with_gradients(f, *args) for f in pair])
    runs_kernels = any("[" not in label for label in found)
    got, want = kernels.watch(lambda: program(*args)) if runs_kernels else program(*args)
    assert_close(got, want, tolerance, floor)
    return found
