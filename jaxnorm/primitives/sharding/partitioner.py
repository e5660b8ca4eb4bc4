"""What an operation tells about its calls on a mesh."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jax.sharding import PartitionSpec

from ..call import Program
from .specs import Placed

Names = list[str]


class Split(NamedTuple):
    """What each device runs, and the specs that its operands and results have."""

    program: Program
    ins: Sequence[PartitionSpec]
    outs: Sequence[PartitionSpec]


class Partitioner(Protocol):
    """How one call is spread over a mesh."""

    label: str  # All that its program depends on, besides the types.

    def factors(self) -> tuple[list[Names], list[Names]]:
        """Of each operand and result, for Shardy: axes with one name are sharded together."""

    def split(self, mesh: Any, given: Sequence[Placed], wanted: Sequence[Placed]) -> Split:
        """`wanted` is empty where the operands' types decide."""
