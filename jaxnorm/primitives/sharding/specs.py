"""The sharding of a call: one spec for its shape, which each array follows on the axes it has."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from ..call import Shape

Splits = list[tuple[Any, ...]]  # For each axis, the mesh axes that split it, outermost first.


def shared_axes(shape: Shape, call_shape: Shape) -> list[int]:
    return [i for i, full in enumerate(call_shape) if shape[i] == full]


def spec_for(shape: Shape, call_shape: Shape, call_spec: PartitionSpec) -> PartitionSpec:
    entries = dict(enumerate(call_spec.partitions))
    shared = shared_axes(shape, call_shape)
    return PartitionSpec(*(entries.get(i) if i in shared else None for i in range(len(shape))))


def unsplit(spec: PartitionSpec, shape: Shape, axes: tuple[int, ...]) -> PartitionSpec:
    entries = enumerate(spec_for(shape, shape, spec), -len(shape))
    return PartitionSpec(*(None if axis in axes else entry for axis, entry in entries))


def splits_of(spec: PartitionSpec, shape: Shape) -> Splits:
    return [tuple(jax.tree.leaves(entry)) for entry in spec_for(shape, shape, spec)]


class Placed(NamedTuple):
    """An operand as it arrives, or a result as it is wanted."""

    shape: Shape
    spec: PartitionSpec

    def splits(self) -> Splits:
        return splits_of(self.spec, self.shape)


def _refines(fine: tuple[Any, ...], coarse: tuple[Any, ...]) -> bool:
    return fine[: len(coarse)] == coarse


def _merge(offers: Sequence[Splits]) -> PartitionSpec:
    """The first of several shardings, split further wherever a later one only subdivides it."""
    merged, *rest = map(list, offers)
    for offer in rest:
        for axis, names in enumerate(offer):
            added = set(names[len(merged[axis]) :])
            if _refines(names, merged[axis]) and added.isdisjoint(sum(merged, ())):
                merged[axis] = names
    return PartitionSpec(*(names or None for names in merged))


def _of_activations(operands: Sequence[Placed]) -> list[Splits]:
    """The splits of the operands that have the call's shape. The others are cheap to move."""
    return [array.splits() for array in operands if array.shape == operands[0].shape]


def common_spec(operands: Sequence[Placed]) -> PartitionSpec:
    """The first operand's, split further so that no other activation has to be gathered."""
    return _merge(_of_activations(operands))


def common_leading_spec(shape: Shape, specs: Iterable[PartitionSpec]) -> PartitionSpec:
    """The same for the leading axes of arrays, which have this shape."""
    return common_spec([Placed(shape, spec_for(shape, shape, spec)) for spec in specs])


def cheapest_spec(
    operands: Sequence[Placed], results: Sequence[Placed], axes: tuple[int, ...]
) -> PartitionSpec:
    """Where operands and wanted results disagree, the spec that moves the fewest values."""
    shape = operands[0].shape

    def asked_by(result: Placed) -> Splits:
        """Leaves rows whole: kernels need that, and slicing the result afterwards is free."""
        return [() if i - len(shape) in axes else names for i, names in enumerate(result.splits())]

    def moved(spec: PartitionSpec) -> int:
        def followed(array: Placed) -> Splits:
            return splits_of(spec_for(array.shape, shape, spec), array.shape)

        steps = [(array, followed(array), array.splits()) for array in operands]
        steps += [(array, array.splits(), followed(array)) for array in results]
        return sum(
            math.prod(array.shape)
            for array, to, start in steps
            if not all(map(_refines, to, start))
        )

    offers = [*_of_activations(operands), *map(asked_by, results)]
    return min([*(_merge([offer, *offers]) for offer in offers), common_spec(operands)], key=moved)
