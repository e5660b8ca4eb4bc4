"""All-to-alls for arrays that are split along another axis than their call.

XLA makes them itself, and only once for all the calls that read an array. But if some mesh axis
holds copies of the array, JAX 0.11 and 0.12 gather all of it instead.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from jax import Array, lax
from jax.sharding import PartitionSpec

from ..call import Program, Shape
from .specs import Placed, splits_of

Move = Callable[[Array], Array]


def _all_to_all(
    shape: Shape, start: PartitionSpec, end: PartitionSpec, mesh: Mapping[Any, int]
) -> Move | None:
    """For a shard, if some mesh axes pass from one axis to another and no shard is padded."""
    before, after = splits_of(start, shape), splits_of(end, shape)
    changed = [axis for axis in range(len(shape)) if before[axis] != after[axis]]
    has_copies = len(sum(before, ())) < len(mesh)
    if len(changed) != 2 or not has_copies:
        return None
    for source, target in itertools.permutations(changed):
        names = before[source][len(after[source]) :]
        passes = before[source] == after[source] + names and after[target] == before[target] + names
        finest = ((source, before[source]), (target, after[target]))
        if passes and not any(shape[a] % math.prod(mesh[n] for n in own) for a, own in finest):
            return partial(
                lax.all_to_all, axis_name=names, split_axis=target, concat_axis=source, tiled=True
            )
    return None


def with_exchanges(
    program: Program,
    ins: Sequence[PartitionSpec],
    outs: Sequence[PartitionSpec],
    operands: Sequence[Placed],
    results: Sequence[Placed],
    mesh: Mapping[Any, int],
) -> tuple[Program, tuple[PartitionSpec, ...], list[PartitionSpec]]:
    """A shard's program and specs. An array that one all-to-all can move keeps its own spec."""
    first = [_all_to_all(a.shape, a.spec, s, mesh) for a, s in zip(operands, ins, strict=True)]
    last = [_all_to_all(a.shape, s, a.spec, mesh) for a, s in zip(results, outs, strict=True)]

    def moved(arrays: Sequence[Array], moves: Sequence[Move | None]) -> list[Array]:
        return [move(array) if move else array for array, move in zip(arrays, moves, strict=True)]

    def outer(*sides: Sequence[Any]) -> list[PartitionSpec]:
        return [array.spec if move else spec for array, spec, move in zip(*sides, strict=True)]

    return (
        lambda *arrays: moved(program(*moved(arrays, first)), last),
        tuple(outer(operands, ins, first)),
        outer(results, outs, last),
    )
