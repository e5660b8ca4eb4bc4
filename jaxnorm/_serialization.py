"""Lets `jax.export` store functions whose arguments or results hold jaxnorm's containers.

Stored artifacts hold these names and this encoding, so neither may change.
"""

import json
from typing import Any

import jax
import jax.numpy as jnp

from .quantize import Quantize, Quantized
from .stats import Stats


def _encode(settings: tuple[Any, ...]) -> bytes:
    dtype, rounding, bounds = settings
    return json.dumps([jnp.dtype(dtype).name, rounding, bounds and [*map(float, bounds)]]).encode()


def _decode(encoded: bytes) -> tuple[Any, ...]:
    dtype, rounding, bounds = json.loads(encoded)
    return jnp.dtype(dtype), rounding, bounds and tuple(bounds)


def register_containers() -> None:
    for container in (Stats, Quantized):
        name = f"jaxnorm.{container.__name__}"
        jax.export.register_namedtuple_serialization(container, serialized_name=name)
    jax.export.register_pytree_node_serialization(
        Quantize,
        serialized_name="jaxnorm.Quantize",
        serialize_auxdata=_encode,
        deserialize_auxdata=_decode,
        from_children=lambda settings, scale: Quantize(settings[0], *scale, *settings[1:]),
    )
