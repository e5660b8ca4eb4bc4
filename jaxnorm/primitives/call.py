"""What a primitive is told besides its arrays.

A call's first array has the call's shape. Each axis of any other array has either that size or size
1, and a key has one more axis, for its words. Axes are negative, so that `vmap` can add one in
front.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..reference.rows import Rows

Shape = tuple[int, ...]
Arrays = dict[str, Array]
Program = Callable[..., Sequence[Array]]  # From a call's operands to its results, both in order.


class Role(enum.Enum):
    FULL = enum.auto()  # The call's shape.
    ROW = enum.auto()  # One value for each row: the normalised axes have size 1.
    PARAM = enum.auto()  # An operand that broadcasts, or a result summed over its flat axes.


def with_derivatives(roles: Mapping[str, Role]) -> dict[str, Role]:
    """Adds `dname`, the cotangent or gradient of each `name`."""
    return {**roles, **{f"d{name}": role for name, role in roles.items()}}


def flat_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] == 1)


class Slot(NamedTuple):
    """A wanted result. It has the call's shape, except for size 1 on its `flat` axes."""

    name: str
    dtype: np.dtype
    flat: tuple[int, ...] = ()

    def shape_in(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.flat else shape[axis] for axis in range(-len(shape), 0))

    def __repr__(self) -> str:
        return f"{self.name}:{self.dtype.name}{list(self.flat) or ''}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    operands: tuple[str, ...] = ()  # The names of those that are present.
    results: tuple[Slot, ...]
    axes: tuple[int, ...]  # The normalised ones. A pointwise operation has none.
    numbered: tuple[int, ...] = ()  # Those along which a key's mask varies.
    options: Any  # The operation's own, hashable.
    implementation: str | None

    def result_shapes(self, shape: Shape) -> dict[str, Shape]:
        """From the first operand's."""
        return {slot.name: slot.shape_in(shape) for slot in self.results}

    def replace(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)


class ColumnTarget(NamedTuple):
    name: str
    by_row: bool = False  # Whether it reduces one inner run of axes, along which parameters vary.
    takes: Callable[[Call], bool] = lambda call: True
    measures: bool = True  # False if its statistics are given.


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """All that a kernel declares."""

    name: str  # As `explain` shows it.
    target: str | None  # On the row engines.
    roles: Mapping[str, Role]  # Of operands and results alike.
    definition: Callable[..., Arrays]  # See jaxnorm/reference.
    attributes: Callable[[Any], dict[str, Any]]  # The targets', from the call's options.
    columns: ColumnTarget | None = None
    # For rows that are split among devices: `across_shards(launch, rows, call, operands)`
    # may put `rows`' collectives around any `launch(call, operands)` on the device's own part.
    across_shards: Callable[..., Arrays] | None = None
    overwrites: str | None = None  # A result that may take the first operand's buffer.
    # From a call and its first operand's type: why XLA is faster on NVIDIA's GPUs, if it is.
    why_xla_wins: Callable[[Call, Any], str] = lambda call, first: ""
    # If `columns` takes every call: from one whose axes are last and its operands' shapes, whether
    # `target` is faster.
    suits_rows: Callable[[Call, Mapping[str, Shape]], bool] | None = None

    def evaluate(self, call: Call, rows: Rows, operands: Arrays) -> Arrays:
        """The call's results, by the definition."""
        return self.fit(call, self.definition(rows, call.options, **operands))

    def fit(self, call: Call, results: Arrays) -> Arrays:
        """Selects the wanted results, and sums and rounds them as their slots say."""

        def fitted(slot: Slot) -> Array:
            result = results[slot.name]
            if self.roles[slot.name] is Role.PARAM:
                result = result.sum(slot.flat, keepdims=True)
            return result.astype(slot.dtype)

        return {slot.name: fitted(slot) for slot in call.results}
