"""Random arguments, and the programs that are timed on them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .operations import Function

MODES = ("forward", "training")  # Training is forward + backward.


@partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape).astype(dtype)


def draw(kinds: Sequence[str], shape: tuple[int, ...], dtype: Any) -> list[Array]:
    """Activations have `dtype`. Parameters are float32."""
    real = jnp.float64 if dtype == jnp.float64 else jnp.float32
    types = {
        "activation": (shape, dtype),
        "skip": (shape, dtype),
        "soft_labels": (shape, dtype),
        "parameter": (shape[-1:], real),
        "table": ((*shape[1:-2], 1, shape[-1] // 2), real),  # For each position, not each head.
        "of_axis_0": (shape[:1], real),
        "of_axis_1": (shape[1:2], real),
        "mask": ((shape[0], 1, *shape[2:]), dtype),
        "per_sample": ((shape[0], *[1] * (len(shape) - 2), shape[-1]), real),
    }
    others = {
        "key": lambda: jax.random.PRNGKey(0),
        "labels": lambda: jax.random.randint(jax.random.key(0), shape[:-1], 0, shape[-1]),
    }
    return [
        _normal(seed, *types[kind]) if kind in types else others[kind]()
        for seed, kind in enumerate(kinds)
    ]


def _vjp(function: Function, varying: Sequence[int], *args: Array) -> Any:
    def of_varying(*arrays: Array) -> Any:
        given = dict(zip(varying, arrays, strict=True))
        return function(*(given.get(i, array) for i, array in enumerate(args)))

    return jax.vjp(of_varying, *(args[i] for i in varying))


def backward_program(
    function: Function, args: Sequence[Array], varying: Sequence[int]
) -> Callable[[], Any]:
    """The backward pass alone, with the results as their own cotangents."""
    results, pull_back = jax.jit(partial(_vjp, function, varying))(*args)
    cotangents = jax.tree.map(jnp.copy, results)  # A saved result would be read once for both.
    return partial(jax.jit(lambda pull_back, each: pull_back(each)), pull_back, cotangents)


def program(
    function: Function, mode: str, args: Sequence[Array], varying: Sequence[int]
) -> Callable[[], Any]:
    """One compiled call, forward or forward + backward."""
    if mode == "forward":
        return partial(jax.jit(lambda *a: function(*a)).lower(*args).compile(), *args)

    def step(cotangents: Any, *args: Array) -> Any:
        # In a model, other layers lie between the results and their cotangents. XLA stays free to
        # recompute what it saved, as it would be there.
        results, pull_back = _vjp(function, varying, *args)
        results, cotangents = jax.lax.optimization_barrier((results, cotangents))
        return results, pull_back(cotangents)

    results, tree = jax.tree.flatten(jax.eval_shape(function, *args))
    cotangents = jax.tree.unflatten(
        tree, [_normal(99 + i, r.shape, r.dtype) for i, r in enumerate(results)]
    )
    return partial(jax.jit(step).lower(cotangents, *args).compile(), cotangents, *args)
