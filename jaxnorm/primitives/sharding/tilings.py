"""Finds a mesh whose axes can name the shardings that XLA chose.

A lowering rule is not told the program's mesh, and XLA may split an array by parts of that mesh's
axes. Axes of prime sizes can name every such split, once they are in the right order.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec


class Tiling(NamedTuple):
    parts: Sequence[int]  # Along each axis of the array.
    devices: Sequence[int]  # Of each tile in turn, with those that hold copies of it together.


def _prime_orders(count: int) -> Iterator[tuple[int, ...]]:
    """Each way to write `count` as a product of primes."""
    if count == 1:
        yield ()
    primes: list[int] = []
    for factor in range(2, count + 1):
        if count % factor == 0 and all(factor % prime for prime in primes):
            primes.append(factor)
            yield from ((factor, *rest) for rest in _prime_orders(count // factor))


def _spec(tiling: Tiling, mesh: AbstractMesh) -> PartitionSpec | None:
    sizes, order = mesh.axis_sizes, list[int]()
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    # From the innermost, each mesh axis shows in the step that it makes between devices.
    while (covered := math.prod(sizes[axis] for axis in order)) < mesh.size:
        step = tiling.devices[covered]
        if step not in strides or strides.index(step) in order:
            return None
        order.insert(0, strides.index(step))
    if np.arange(mesh.size).reshape(sizes).transpose(order).ravel().tolist() != [*tiling.devices]:
        return None
    entries, names = [], (mesh.axis_names[axis] for axis in order)
    for parts in tiling.parts:
        entry: list[str] = []
        while (reached := math.prod(mesh.shape[name] for name in entry)) < parts:
            entry.append(next(names))
        if reached != parts:
            return None
        entries.append(tuple(entry) or None)
    return PartitionSpec(*entries)


def name_tilings(tilings: Sequence[Tiling]) -> tuple[AbstractMesh, list[PartitionSpec]]:
    """Earlier tilings come first. One that fits no common mesh counts as replicated."""
    meshes = (
        AbstractMesh(sizes, tuple(f"prime{i}" for i in range(len(sizes))))
        for sizes in _prime_orders(len(tilings[0].devices))
    )
    named = ((mesh, [_spec(tiling, mesh) for tiling in tilings]) for mesh in meshes)
    mesh, specs = min(named, key=lambda pair: [spec is None for spec in pair[1]])
    return mesh, [spec or PartitionSpec() for spec in specs]
