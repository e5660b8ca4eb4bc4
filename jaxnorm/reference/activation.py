"""The activations that kernels have, in forms whose derivatives stay finite."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax


def _relu(z: Array) -> Array:
    return jnp.where(z <= 0, 0, z)  # Keeps NaN, and has the slope 0 at 0.


def _silu(z: Array) -> Array:
    return z * lax.logistic(z)


def _gelu(z: Array) -> Array:
    near = jnp.clip(z, -30, 30)  # Beyond this the gate is 0 or 1, and the cube could overflow.
    return z * lax.logistic(math.sqrt(8 / math.pi) * (near + 0.044715 * near**3))


def _gelu_exact(z: Array) -> Array:
    return z * (lax.erfc(jnp.clip(z, -40, 40) * -math.sqrt(0.5)) / 2)


# In the order of common/activation.h.
ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda z: z,
    "relu": _relu,
    "silu": _silu,
    "gelu": _gelu,
    "gelu_exact": _gelu_exact,
}


def pull_back(activation: str | None, z: Array, cotangent: Array) -> Array:
    return jax.vjp(ACTIVATIONS[activation], z)[1](cotangent)[0]
