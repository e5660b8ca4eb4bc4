"""The sharding of a call: one spec for its shape, which each array follows on the axes it has."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from .call import Shape

Splits = list[tuple[Any, ...]]  # For each axis, the mesh axes that split it, outermost first.


def shared_axes(shape: Shape, call_shape: Shape) -> list[int]:
    return [i for i, full in enumerate(call_shape) if shape[i] == full]


def spec_for(shape: Shape, call_shape: Shape, call_spec: PartitionSpec) -> PartitionSpec:
    entries = dict(enumerate(call_spec.partitions))
    shared = shared_axes(shape, call_shape)
    return PartitionSpec(*(entries.get(i) if i in shared else None for i in range(len(shape))))


def splits_of(spec: PartitionSpec, shape: Shape) -> Splits:
    return [tuple(jax.tree.leaves(entry)) for entry in spec_for(shape, shape, spec)]


def _refines(fine: tuple[Any, ...], coarse: tuple[Any, ...]) -> bool:
    return fine[: len(coarse)] == coarse


def _merge(offers: Sequence[Splits]) -> PartitionSpec:
    """The first offer, split further wherever a later one can be had by slicing it."""
    merged, *rest = map(list, offers)
    for offer in rest:
        for axis, names in enumerate(offer):
            added = set(names[len(merged[axis]) :])
            if _refines(names, merged[axis]) and added.isdisjoint(sum(merged, ())):
                merged[axis] = names
    return PartitionSpec(*(names or None for names in merged))


def _splits(aval: Any) -> Splits:
    return splits_of(aval.sharding.spec, aval.shape)


def _of_activations(operands: Sequence[Any]) -> list[Splits]:
    """The splits of those with the call's shape. The others are cheap to move."""
    return [_splits(aval) for aval in operands if aval.shape == operands[0].shape]


def common_spec(operands: Sequence[Any]) -> PartitionSpec:
    """The first operand's, split further so that no other activation has to be gathered."""
    return _merge(_of_activations(operands))


def cheapest_spec(
    operands: Sequence[Any], results: Sequence[Any], axes: tuple[int, ...]
) -> PartitionSpec:
    """Where operands and wanted results disagree, the spec that moves the fewest values."""
    shape = operands[0].shape

    def asked_by(result: Any) -> Splits:
        """A split row would cost the kernel, and a whole one is sliced for nothing."""
        return [() if i - len(shape) in axes else names for i, names in enumerate(_splits(result))]

    def moved(spec: PartitionSpec) -> int:
        def followed(aval: Any) -> Splits:
            return splits_of(spec_for(aval.shape, shape, spec), aval.shape)

        steps = [(aval, followed(aval), _splits(aval)) for aval in operands]
        steps += [(aval, _splits(aval), followed(aval)) for aval in results]
        return sum(aval.size for aval, to, start in steps if not all(map(_refines, to, start)))

    offers = _of_activations(operands) + [*map(asked_by, results)]
    return min([*(_merge([offer, *offers]) for offer in offers), common_spec(operands)], key=moved)
