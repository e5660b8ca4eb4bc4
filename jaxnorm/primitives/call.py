"""What a primitive is told besides its arrays.

A call's first array has the call's shape. Each axis of any other array has either that size or size
1, and a key has one more axis, for its words. Axes are negative, so that `vmap` can add one in
front.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array

from .axes import NamedAxes, Rows

T = TypeVar("T")
Shape = tuple[int, ...]
Arrays = dict[str, Array]
Program = Callable[..., Sequence[Array]]  # From a call's operands to its results, both in order.
Summary = list[Array]  # A kernel's numbers for each row. See ffi/split_rows.py.
Merge = Callable[[Rows, Summary, "Call", Arrays], Summary]
Launch = Callable[["Call", Arrays], Arrays]  # Runs a kernel on named operands.


class Role(enum.Enum):
    FULL = enum.auto()  # The call's shape.
    ROW = enum.auto()  # One value for each row: the normalised axes have size 1.
    HALF = enum.auto()  # Size 1 on the axis -2, along which a packed array has its two halves.
    PARAM = enum.auto()  # An operand that broadcasts, or a result summed over its reduced axes.


def with_derivatives(roles: Mapping[str, Role]) -> dict[str, Role]:
    """Adds `dname`, the cotangent or gradient of each `name`."""
    return {**roles, **{f"d{name}": role for name, role in roles.items()}}


def is_derivative(name: str, roles: Mapping[str, Role]) -> bool:
    return name[0] == "d" and name[1:] in roles


def size_one_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] == 1)


class Slot(NamedTuple):
    """A wanted result. It has the call's shape, except for size 1 on its `reduced_axes`."""

    name: str
    dtype: np.dtype
    reduced_axes: tuple[int, ...] = ()

    def shape_in(self, shape: Shape) -> Shape:
        return tuple(
            1 if axis in self.reduced_axes else shape[axis] for axis in range(-len(shape), 0)
        )

    def __repr__(self) -> str:
        return f"{self.name}:{self.dtype.name}{list(self.reduced_axes) or ''}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    operands: tuple[str, ...] = ()  # The names of those that are present.
    results: tuple[Slot, ...]
    axes: tuple[int, ...]  # The normalised ones. A pointwise operation has none.
    numbered: tuple[int, ...] = ()  # The axes along which the dropout mask varies.
    across: NamedAxes = ()  # The axes of a `shard_map` along which the rows continue.
    options: Any  # The operation's own, hashable.
    implementation: str | None

    def named(self, operands: Iterable[T]) -> dict[str, T]:
        return dict(zip(self.operands, operands, strict=True))

    def result_shapes(self, shape: Shape) -> dict[str, Shape]:
        """`shape` is the first operand's."""
        return {slot.name: slot.shape_in(shape) for slot in self.results}

    def rows(self, shape: Shape) -> Rows:
        return Rows(shape, self.axes, self.across)

    def replace(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)


class ColumnTarget(NamedTuple):
    """A kernel of the column engines, which reduce over axes that are not the last."""

    name: str
    # True for a row operation, such as layer norm, over an axis that is not the last.
    by_row: bool = False
    takes: Callable[[Call], bool] = lambda call: True
    measures: bool = True  # Whether it computes its statistics, or is given them.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Signature:
    """All that the machinery needs to know about one kernel."""

    name: str  # As `explain` shows it.
    target: str | None = None  # On the row engines, without its version.
    roles: Mapping[str, Role]  # Of operands and results alike.
    definition: Callable[..., Arrays]  # In plain JAX. See jaxnorm/_ops/__init__.py.
    attributes: Callable[[Any], dict[str, Any]]  # From the call's options.
    columns: ColumnTarget | None = None
    # For rows that are split among devices. The row engines stop after each of a call's summaries,
    # which `merges(call)` join. `finish(rows, summary, call, operands)` may then give the results
    # that have a number for each row.
    merges: Callable[[Call], Sequence[Merge]] | None = None
    finish: Callable[..., Arrays] | None = None
    unsummarized: tuple[str, ...] = ()  # Operands that a call which stops early need not read.
    # `resume(call, operands, written)` may hand over to a kernel that reads less, after a stop.
    # It gives that one's signature, call and operands, and the results that are complete.
    resume: Callable[..., tuple["Signature", Call, Arrays, Arrays] | None] = lambda *_: None
    # `across_shards(launch, rows, call, operands)` stands around `launch` for such rows.
    across_shards: Callable[..., Arrays] = lambda launch, rows, *call: launch(*call)
    joins_sums: bool = False  # Whether that also adds the shards' parts of parameters' gradients.
    whole_axes: tuple[int, ...] = ()  # Gathered if they are split: values move along them.
    overwrites: str | None = None  # A result that may take the first operand's buffer.
    # From a call and its operands' types: why XLA is faster on NVIDIA's GPUs, if it is. For split
    # rows, it gets only the first operand's, of one shard.
    why_xla_wins: Callable[[Call, Mapping[str, Any]], str] = lambda call, types: ""
    # `for_xla(rows, call, operands)` then stands in for the definition.
    for_xla: Callable[[Rows, Call, Arrays], Arrays] | None = None
    # Whether `target` is faster than `columns`, for a call that both can take. None means always.
    suits_rows: Callable[[Call, Mapping[str, Shape]], bool] | None = None

    def backward(self, definition: Callable[..., Arrays], **changes: Any) -> "Signature":
        """The signature of this forward kernel's backward kernel."""
        target, columns = self.target, self.columns
        splitting = {"merges": self.merges and (lambda call: ()), "resume": Signature.resume}
        changes = splitting | {"finish": None} | changes
        return dataclasses.replace(
            self,
            name=f"{self.name}_backward",
            target=target and target.replace("_forward", "_backward"),
            columns=columns
            and columns._replace(name=columns.name.replace("_forward", "_backward")),
            roles=with_derivatives(self.roles),
            definition=definition,
            **changes,
        )

    def evaluate(self, call: Call, rows: Rows, operands: Arrays) -> Arrays:
        """The call's results, by the definition."""
        return self.fit(call, self.definition(rows, call.options, **operands))

    def fit(self, call: Call, results: Arrays) -> Arrays:
        """Selects the wanted results, and sums and rounds them as their slots say."""

        def fitted(slot: Slot) -> Array:
            result = results[slot.name]
            if self.roles[slot.name] is Role.PARAM:
                result = result.sum(slot.reduced_axes, keepdims=True)
            return result.astype(slot.dtype)

        return {slot.name: fitted(slot) for slot in call.results}
