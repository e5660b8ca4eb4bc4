"""Turns the steps after a norm into the parameters of its call."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ..node import F32
from ..site import Reader
from .layout import Layout
from .normalized import Norm


def affine_keywords(read: Reader, norm: Norm, layout: Layout) -> dict[str, Any]:
    """The steps as a scale and a bias. Several are joined first, on the small arrays."""
    ops, like = [step.op for step in norm.steps], layout.like
    found: dict[str, Any] = {}
    if norm.factor == 1 and ops in ([], ["mul"], ["add"], ["mul", "add"]):
        for op, value, _ in norm.steps:
            found["scale" if op == "mul" else "bias"] = read.parameter(value, like)
        offset = norm.steps[0].offset if ops else 0.0
    else:
        found["scale"], offset = jnp.asarray(norm.factor**-0.5), 0.0
        for op, value, constant in norm.steps:
            array = constant + read(value, like).astype(jnp.promote_types(value.dtype, F32))
            if op in ("add", "sub"):
                found["bias"] = found.get("bias", 0) + (array if op == "add" else -array)
            else:
                found = {k: p * array if op == "mul" else p / array for k, p in found.items()}
    return {name: _parameter(p, layout) for name, p in found.items()} | {"scale_offset": offset}


def _parameter(array: Array, layout: Layout) -> Array:
    """In a shape that the layout's function takes."""
    sizes = layout.like.aval.shape
    own = array.shape or (1,) * len(sizes)
    shape = tuple(sizes[a] if a in layout.covered else size for a, size in enumerate(own))
    array = array if array.shape == shape else jnp.broadcast_to(array, shape)
    if "axis" in layout.keywords:
        return array
    batch = shape[: layout.keywords.get("batch_dims", 0)]
    varies = any(size != 1 for size in batch)
    return array.reshape(*(batch if varies else ()), sizes[layout.covered[0]])
