"""A ReLU behind a shortcut, which is differentiated by the norm's result.

The backward kernel could only tell the ReLU's sign from the shortcut, and so would keep that alive.
So the norm's tangent leaves the ReLU out, and a select on the result's sign applies it. XLA joins
that with the sum of the result's cotangents.
"""

import jax
import jax.numpy as jnp
from jax import Array

from ...primitives.call import Arrays, Call


def follows_shortcut(call: Call, operands: Arrays) -> bool:
    return call.options.activation == "relu" and "shortcut" in operands


def differentiated(call: Call, operands: Arrays, joins_neighbors: bool = False) -> Call:
    """The call whose tangent the norm takes. Its result must then go through `masking_tangent`.

    `joins_neighbors` suits batch norm: its sums need a pass, which XLA shares with the select.
    """
    if not follows_shortcut(call, operands):
        return call
    options = call.options._replace(activation=None, joins_neighbors=joins_neighbors)
    return call.replace(options=options)


@jax.custom_jvp
def masking_tangent(y: Array) -> Array:
    return y


# Under a checkpoint, or its array of zeros would be kept as well.
_masked = jax.checkpoint(lambda mask, dy: jnp.where(mask, dy, 0), prevent_cse=False)
masking_tangent.defjvps(lambda dy, y, _: _masked(y > 0, dy))
