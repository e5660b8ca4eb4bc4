"""Knows a rotary embedding however it is spelled, by following each column of its input.

A value's *tail* is its axes from the input's last one on. For each place in the tail, the value is
a sum of terms `sign * input[column] * table[entry]`.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._ops.rope.reference import Pairing
from ..matching import NoMatch, need
from ..node import FLOATS, MARKERS, Node
from ..site import Reader
from ..spans import axes_of, wide_axes
from ..views import View, view

# Of the shape (3, terms, *tail): the signs, columns and entries. A term that is absent has sign 0.
Terms = np.ndarray

_ZERO, _ONE = range(2)  # Two entries that come before those of the tables.
_MOST_STEPS = 48


class Table(NamedTuple):
    value: View
    like: Node  # The product that it is a factor of.


class Rotation(NamedTuple):
    result: Node
    pairing: Pairing
    tables: list[Table]
    signs: np.ndarray  # Of the shape (2, width): for a column itself, and for its partner.
    entries: np.ndarray

    def wide_tables(self, read: Reader, rank: int) -> tuple[Array, Array]:
        """The kernels' `cos` and `sin`, which have `rank` leading axes."""
        arrays = [read(value, like) for value, like in self.tables]
        leading = jnp.broadcast_shapes(*(array.shape[:rank] for array in arrays))
        parts = [jnp.broadcast_to(jnp.arange(2, dtype=arrays[0].dtype), (*leading, 2))]
        for array, (_, like) in zip(arrays, self.tables, strict=True):
            parts.append(jnp.broadcast_to(array, leading + like.shape[rank:]).reshape(*leading, -1))
        joined = jnp.concatenate(parts, -1)
        cos, sin = (
            joined[..., entries] * signs.astype(joined.dtype)
            for signs, entries in zip(self.signs, self.entries, strict=True)
        )
        return cos, sin

    def is_per_row(self, rank: int) -> bool:
        """Whether no two rows share their tables."""
        varying = {axis for v, like in self.tables for axis in axes_of(v.span, like.shape)}
        return varying >= wide_axes(self.tables[0].like.shape[:rank])


def rotation_after(z: Node) -> Rotation:
    """The rotation of the last axis that is `z`'s only use."""
    columns, pending = _Columns(z), set(z.users)
    while pending and len(columns.known) < _MOST_STEPS:
        node = min(pending, key=lambda node: node.index)
        pending.remove(node)
        columns.follow(node)
        if not pending and node.size == z.size and len(columns.known[node][0]) == 2:
            return _rotation(node, columns.known[node].reshape(3, 2, -1), columns.tables)
        pending.update(node.users)
    raise NoMatch


def _rotation(result: Node, terms: Terms, tables: list[Table]) -> Rotation:
    own = np.arange(terms.shape[-1])
    is_swapped = (terms[1, 0] != own) | (terms[0, 0] == 0)
    signs, columns, entries = np.where(is_swapped, terms[:, ::-1], terms)
    pairs = np.count_nonzero(signs[1]) // 2
    paired, rest = own[: 2 * pairs], slice(2 * pairs, None)
    need(pairs and tables and signs[0].all() and (columns[0] == own).all())
    need(not signs[1, rest].any() and (signs[0, rest] == 1).all())
    need((entries[0, rest] == _ONE).all())
    interleaved = bool(columns[1, 0] == 1)
    need((columns[1, paired] == (paired ^ 1 if interleaved else np.roll(paired, pairs))).all())
    return Rotation(result, Pairing(int(pairs), interleaved), tables, signs, entries)


class _Columns:
    def __init__(self, z: Node) -> None:
        self._z, self._leading, self._entries = z, z.shape[:-1], _ONE + 1
        start = np.broadcast_arrays(1, np.arange(z.shape[-1]), _ONE)
        self.known: dict[Node, Terms] = {z: np.stack(start)[:, None]}
        self.tables: list[Table] = []

    def follow(self, node: Node) -> None:
        rank = len(self._leading)
        if node.op in ("split", "unstack"):
            self.known[node] = self.known[node.inputs[0]]
            return
        need(node.dtype in FLOATS and node.shape[:rank] == self._leading)
        need(node.op not in MARKERS or node.size == self._z.size)  # Only those move to the result.
        if node.op == "mul":
            terms = self._times_table(node)
        else:
            need(all(source in self.known for source in node.inputs))
            terms = self._moved(node, [self.known[source] for source in node.inputs])
        need(terms.shape[1] <= 2 and terms[0, 0].size == math.prod(node.shape[rank:]))
        self.known[node] = terms.reshape(3, -1, *node.shape[rank:])

    def _axis(self, axis: int) -> int:
        """That of the terms."""
        need(axis >= len(self._leading))
        return axis - len(self._leading) + 2

    def _times_table(self, node: Node) -> Terms:
        side = int(node.inputs[0] not in self.known)
        own, other = node.inputs[side], node.inputs[1 - side]
        need(other not in self.known and own.shape == node.shape)
        signs, columns, entries = self.known[own]
        if other.const == -1:
            return np.stack([-signs, columns, entries])
        need(len(signs) == 1 and (entries == _ONE).all())
        self.tables.append(Table(view(node).args()[1 - side], node))
        entries = self._entries + np.arange(signs.size).reshape(signs.shape)
        self._entries += signs.size
        return np.stack([signs, columns, entries])

    def _moved(self, node: Node, args: list[Terms]) -> Terms:
        op, params = node.op, node.params
        if node.source:
            return args[0]
        if op == "neg":
            return _negated(args[0])
        if op in ("add", "sub"):
            need(args[0].shape[2:] == args[1].shape[2:])
            return np.concatenate([args[0], args[1] if op == "add" else _negated(args[1])], 1)
        if op == "result":
            cut = node.inputs[0].params
            axis = self._axis(cut["axis"])
            sizes = cut.get("sizes", [1] * args[0].shape[axis])
            return np.split(args[0], np.cumsum(sizes), axis)[node.value]
        if op == "slice":
            strides = params["strides"] or [1] * len(node.shape)
            cuts = [*map(slice, params["start_indices"], params["limit_indices"], strides)]
            need(node.inputs[0].shape[: len(self._leading)] == self._leading)
            return args[0][:, :, *cuts[len(self._leading) :]]
        if op == "rev":
            return np.flip(args[0], tuple(map(self._axis, params["dimensions"])))
        need(op in ("concatenate", "stack"))
        most = max(terms.shape[1] for terms in args)
        args = [t if t.shape[1] == most else np.concatenate([t, _ZERO * t], 1) for t in args]
        if op == "stack":
            return np.stack(args, self._axis(params["axis"]))
        return np.concatenate(args, self._axis(params["dimension"]))


def _negated(terms: Terms) -> Terms:
    return np.concatenate([-terms[:1], terms[1:]])
