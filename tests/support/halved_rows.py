"""Runs the kernels of split rows on one device, where a row's halves stand for two shards."""

import contextlib
from unittest import mock

import jax.numpy as jnp
from jax import lax

from jaxnorm.primitives.axes import Rows
from jaxnorm.primitives.call import Role
from jaxnorm.primitives.ffi import dispatch

_launch = dispatch.launch


class _Halves(Rows):
    """The last axis but one numbers the shards."""

    def __init__(self, shape):
        super().__init__(shape, (-1,), (("halves", 2),))

    def _over_shards(self, collective, array):
        pairs, join = array.reshape(-1, 2), jnp.sum if collective is lax.psum else jnp.max
        return join(pairs, 1).repeat(2).reshape(array.shape)

    def start(self, axis):
        shard = lax.expand_dims(jnp.arange(2, dtype=jnp.int32)[:, None], range(len(self.shape) - 2))
        return shard * self.shape[-1] if axis == -1 else 0


def _launch_halves(signature, call, rows, operands):
    *leading, width = shape = rows.shape
    if rows.are_split or call.axes != (-1,) or signature.whole_axes or width % 2:
        return _launch(signature, call, rows, operands)

    def halved(name, array):
        if array.ndim > len(shape):  # A key.
            return array[..., None, :]
        if signature.roles[name] is Role.ROW:
            return jnp.stack([array, array], -2)
        parts = 2 if array.shape[-1] == width else 1
        return array.reshape(*array.shape[:-1], parts, array.shape[-1] // parts)

    def moved(axes, of_row=(-2, -1)):
        return (*(axis - 1 for axis in axes if axis != -1), *of_row * (-1 in axes))

    def slot_of(slot):
        of_row = (-1,) if signature.roles[slot.name] is Role.ROW else (-2, -1)
        return slot._replace(reduced_axes=moved(slot.reduced_axes, of_row))

    halves = _Halves((*leading, 2, width // 2))
    results = signature.across_shards(
        lambda call, operands: _launch(signature, call, halves, operands),
        halves,
        call.replace(results=tuple(map(slot_of, call.results)), numbered=moved(call.numbered)),
        {name: halved(name, array) for name, array in operands.items()},
    )
    return {
        name: array[..., 0, :] if signature.roles[name] is Role.ROW else lax.collapse(array, -2)
        for name, array in results.items()
    }


@contextlib.contextmanager
def halving_rows():
    """For what is lowered meanwhile: every row of even width."""
    with mock.patch.object(dispatch, "launch", _launch_halves):
        yield
