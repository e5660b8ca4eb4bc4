"""The instances of `vmap`, `pmap` or `shard_map` over which batch norm joins its batch."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .. import arguments as check


class Replicas(NamedTuple):
    """The mapped instances that share statistics."""

    axis_name: Hashable | None = None
    groups: tuple[tuple[int, ...], ...] | None = None

    def size(self) -> int:
        if self.axis_name is None:
            return 1
        return len(self.groups[0]) if self.groups else lax.axis_size(self.axis_name)

    def total(self, array: Array) -> Array:
        if self.axis_name is None:
            return array
        if not self.groups:
            return lax.psum(array, self.axis_name)
        # Neither vmap nor shard_map's checks take a psum with groups.
        every, index = lax.all_gather(array, self.axis_name), lax.axis_index(self.axis_name)
        own = (sum(every[i] for i in group) for group in self.groups)
        member = (sum((index == i).astype(int) for i in group) > 0 for group in self.groups)
        return sum(
            (jnp.where(m, total, 0) for m, total in zip(member, own, strict=True)),
            jnp.zeros_like(array),
        )


NO_REPLICAS = Replicas()


def replicas_of(axis_name: Any, index_groups: Sequence[Sequence[int]] | None) -> Replicas:
    if axis_name is None:
        if index_groups is not None:
            raise ValueError("axis_index_groups needs an axis_name")
        return NO_REPLICAS
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    try:
        hash(axis_name)
    except TypeError:
        raise TypeError(
            f"axis_name must be a name or a tuple of names, not {axis_name!r}"
        ) from None
    try:
        size = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name {axis_name!r} must name an axis of an enclosing vmap, pmap or shard_map"
        ) from None
    if index_groups is None:
        return Replicas(axis_name)
    groups = tuple(
        check.integers("axis_index_groups", group) for group in check.unwrap(index_groups)
    )
    if sorted(sum(groups, ())) != [*range(size)] or len(set(map(len, groups))) != 1:
        raise ValueError(
            f"axis_index_groups must split the {size} indices into equal groups, not {index_groups}"
        )
    return Replicas(axis_name, groups)
