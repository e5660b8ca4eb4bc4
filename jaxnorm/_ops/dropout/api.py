"""Dropout, alone and fused with a bias, an activation, a gate and a residual."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ...primitives.autodiff import Operation
from ...primitives.axes import arithmetic_type, widen
from ...primitives.call import Call, Slot
from ...primitives.sharding.partitioning import shard_alike
from .. import arguments as check
from ..arguments import Activation, Axis, Implementation, chosen_implementation, unwrap
from . import kernels
from .masking import Inputs, Masking, Randomness, split_masking


def dropout(
    x: ArrayLike,
    *,
    rate: ArrayLike,
    key: Array | None = None,
    broadcast_dims: Axis = (),
    deterministic: bool = False,
    upscale: bool = True,
    implementation: Implementation = None,
) -> Array:
    """Zeroes a random share of `x`. No mask is stored: the backward pass draws it again.

    The mask depends only on the key, the rate, the shape and the element's index.

    Args:
        x: float16, bfloat16, float32 or float64. Integers are promoted.
        rate: The share to drop, in [0, 1], with a resolution of 2⁻¹⁶. A traced rate is clamped to
            that range, and always needs a key. Its derivative is that of the scaling, with the
            mask held fixed.
        key: Any JAX key, typed or raw. Inside `vmap`, `pmap` and `shard_map` one key repeats one
            mask, as with `jax.random`: fold in the axis index.
        broadcast_dims: Axes that share one draw, as for stochastic depth or whole channels.
        deterministic: Whether to drop nothing, as for inference.
        upscale: True divides by `1 - rate` in training. False multiplies by it at inference.
        implementation: As in `layer_norm`.

    Examples:
        >>> jaxnorm.dropout(jnp.ones(6), rate=0.5, key=jax.random.key(0)).tolist()
        [2.0, 0.0, 2.0, 2.0, 2.0, 2.0]
    """
    masking, randomness = split_masking(
        rate, key, broadcast_dims=broadcast_dims, deterministic=deterministic, upscale=upscale
    )
    inputs = Inputs(unwrap(x), randomness=randomness)
    return bind_dropout(inputs, kernels.dropout, masking, chosen_implementation(implementation))


def dropout_add(
    x: ArrayLike,
    residual: ArrayLike,
    *,
    rate: ArrayLike,
    key: Array | None = None,
    x_bias: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    broadcast_dims: Axis = (),
    deterministic: bool = False,
    upscale: bool = True,
    implementation: Implementation = None,
) -> Array:
    """`residual + gate * dropout(x + x_bias)`, in `residual`'s type.

    `residual` has `x`'s shape, and may be float32 beside a 16-bit `x`. `x_bias` and `gate`
    broadcast against `x`. The other arguments are those of `dropout`.

    Examples:
        >>> gate = jnp.array([2.0, 3.0])
        >>> jaxnorm.dropout_add(jnp.ones(2), jnp.ones(2), rate=0.0, gate=gate).tolist()
        [3.0, 4.0]
    """
    masking, randomness = split_masking(
        rate, key, broadcast_dims=broadcast_dims, deterministic=deterministic, upscale=upscale
    )
    inputs = Inputs(unwrap(x), unwrap(residual), unwrap(x_bias), unwrap(gate), randomness)
    check.require_array("residual", inputs.residual)
    return bind_dropout(inputs, kernels.dropout_add, masking, chosen_implementation(implementation))


def bias_act_dropout(
    x: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = "gelu",
    rate: ArrayLike = 0.0,
    key: Array | None = None,
    broadcast_dims: Axis = (),
    deterministic: bool = False,
    upscale: bool = True,
    implementation: Implementation = None,
) -> Array:
    """`dropout(activation(x + bias))`. The backward pass keeps only `x`, `bias` and the key.

    `bias` broadcasts against `x`. `activation` is as in `layer_norm`, and the other arguments are
    those of `dropout`.

    Examples:
        >>> x, bias = jnp.array([-3.0, 1.0]), jnp.ones(2)
        >>> jaxnorm.bias_act_dropout(x, bias, activation="relu").tolist()
        [0.0, 2.0]
    """
    fused, unfused = check.split_activation(activation)
    masking, randomness = split_masking(
        rate, key, broadcast_dims=broadcast_dims, deterministic=deterministic, upscale=upscale
    )
    operation, chosen = kernels.bias_act_dropout, chosen_implementation(implementation)
    if not unfused:
        inputs = Inputs(unwrap(x), x_bias=unwrap(bias), randomness=randomness)
        return bind_dropout(inputs, operation, masking, chosen, activation=fused)
    x = check.floats("x", x)
    bias = check.parameter("bias", bias, x, ())
    z = widen(x)
    if bias is not None:
        alike = shard_alike({"x": z, "x_bias": widen(bias)})
        z = alike["x"] + alike["x_bias"]
    inputs = Inputs(unfused(z), randomness=randomness)
    return bind_dropout(inputs, operation, masking, chosen).astype(x.dtype)


def dropout_mask(
    shape: Sequence[int] | ArrayLike,
    *,
    rate: ArrayLike,
    key: Array | None,
    broadcast_dims: Axis = (),
    implementation: Implementation = None,
) -> Array:
    """The mask that every function uses for this shape, rate and key: True marks a kept value.

    It is the same for every type, back end and sharding, and in every release.

    Examples:
        >>> jaxnorm.dropout_mask((6,), rate=0.5, key=jax.random.key(0)).tolist()
        [True, False, True, True, True, True]
    """
    masking, randomness = split_masking(
        rate, key, broadcast_dims=broadcast_dims, deterministic=False, upscale=True
    )
    shape = check.sizes("shape", shape)
    return _mask(randomness, shape, masking, chosen_implementation(implementation))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _mask(
    randomness: Randomness, shape: tuple[int, ...], masking: Masking, implementation: Implementation
) -> Array:
    numbered = masking.options(shape).numbered
    drawn = jnp.ones(
        [shape[a] if a in numbered else 1 for a in range(-len(shape), 0)], jnp.bfloat16
    )
    inputs = Inputs(drawn, randomness=randomness)
    kept = bind_dropout(inputs, kernels.dropout, masking, implementation)
    return jnp.broadcast_to(kept != 0, shape)


@partial(jax.jit, static_argnames=("operation", "masking", "implementation", "activation"))
def bind_dropout(
    inputs: Inputs,
    operation: Operation,
    masking: Masking,
    implementation: Implementation,
    activation: str | None = None,
) -> Array:
    x, residual, x_bias, gate, randomness = inputs
    x = check.floats("x", x)
    options, dtype = masking.options(x.shape, activation), x.dtype
    operands: dict[str, Any] = {}
    if residual is not None:
        residual = check.like_x("residual", residual, x)
        dtype = residual.dtype
        if arithmetic_type(dtype) != arithmetic_type(x.dtype):
            x, residual = x.astype(jnp.float64), residual.astype(jnp.float64)
        operands["residual"] = residual
    bias_name = "bias" if operation is kernels.bias_act_dropout else "x_bias"
    for role, name, value in (("x_bias", bias_name, x_bias), ("gate", "gate", gate)):
        if value is not None:
            operands[role] = check.parameter(name, value, x, ())
    if not operands and not activation and randomness.key is None and masking.upscale:
        return x

    shape, operands = x.shape, {"x": x, **operands}
    operands = {name: jnp.atleast_1d(array) for name, array in operands.items()}
    total = Slot("total", operands.get("residual", x).dtype)
    call = Call(
        results=(total,),
        axes=(),
        numbered=options.numbered,
        options=options,
        implementation=implementation,
    )
    results = operation(call, **operands, **randomness.operands(operands["x"], masking))
    return results["total"].reshape(shape).astype(dtype)
