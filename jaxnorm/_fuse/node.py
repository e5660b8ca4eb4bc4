"""One value of a program, and the questions that only its users can answer."""

import heapq
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import compat
from .spans import Shape, stand_in

BF16, F16, F32, F64 = FLOATS = tuple(map(jnp.dtype, ("bfloat16", "float16", "float32", "float64")))

MARKERS = ("name", "sharding_constraint")  # They change no value, but ask something of JAX or XLA.


class Node:
    """`op` is an equation's, or "input", "value" (a constant), or "result" (one of several)."""

    def __init__(
        self,
        op: str,
        aval: compat.Aval,
        index: int,
        inputs: Sequence["Node"] = (),
        eqn: compat.Eqn = None,
        origin: Any = None,
        value: Any = None,
    ) -> None:
        self.op, self.aval, self.index, self.inputs = op, aval, index, inputs
        self.eqn, self.origin = eqn, origin
        self.value = value  # A constant's value, or a result's position.
        self.params: Mapping[str, Any] = eqn.params if eqn else {}
        is_array = isinstance(aval, jax.core.ShapedArray)
        self.shape: Shape = tuple(map(stand_in, aval.shape)) if is_array else (0,)
        self.dtype: Any = aval.dtype if is_array else np.dtype(object)
        self.size = math.prod(self.shape)
        self.const: Any = None  # Set if all its elements are one known number.
        self.source: Node | None = None  # An input that it only repeats, reshapes, rounds or marks.
        self.after: tuple[Node, ...] = ()  # The effect that must come before its own.
        self.users: list[Node] = []  # Dead code is left out.

    def __repr__(self) -> str:
        return f"<{self.index}: {self.op} {self.aval}>"

    @property
    def producer(self) -> "Node":
        """The operation that it is one of several results of, or else itself."""
        return self.inputs[0] if self.op == "result" else self

    def bind(self, values: Mapping["Node", Any]) -> Any:
        """Computes it as it was written."""
        if self.eqn is None:
            return values[self.inputs[0]][self.value] if self.op == "result" else self.value
        with compat.written_at(self.eqn, self.origin):
            return compat.bind(self.eqn, [values[source] for source in self.inputs])


OUTPUT = Node("output", None, sys.maxsize)  # The user of a program's results and effects.


def encloses(root: Node, node: Node) -> bool:
    """Whether `node` matters only through `root`."""
    stack, seen = [node], {root}
    while stack:
        if (node := stack.pop()).index > root.index:
            return False
        stack += [user for user in node.users if user not in seen and node is not root]
        seen.update(node.users)
    return True


def reaches(source: Node, target: Node) -> bool:
    """Whether `target` depends on `source`."""
    stack, seen = [source], {source}
    while stack and target not in seen:
        found = {user for user in stack.pop().users if user.index <= target.index} - seen
        stack += found
        seen |= found
    return target in seen


def interior(results: Collection[Node], operands: Collection[Node]) -> list[Node]:
    """The results, and what is dead once they are computed from the operands. In program order."""
    inside: set[Node] = set()
    queue, seen = [(-node.index, node) for node in results], {*results}
    heapq.heapify(queue)
    while queue:
        node = heapq.heappop(queue)[1]
        is_given = node in operands or _is_opaque(node)
        if node in results or (not is_given and inside.issuperset(node.users)):
            inside.add(node)
            for source in set(node.inputs) - seen:
                seen.add(source)
                heapq.heappush(queue, (-source.index, source))
    return sorted(inside, key=lambda node: node.index)


def _is_opaque(node: Node) -> bool:
    """Whether it cannot be computed alone. A site replaces all the results of a kernel's call."""
    return not node.eqn and node.const is None and [n.op for n in node.inputs] != ["jaxnorm"]


def uses_of(node: Node) -> list[Node]:
    """The operations that use `node`, beyond casts, reshapes and markers."""
    found, stack = [], [(node, user) for user in reversed(node.users)]
    while stack:
        used, user = stack.pop()
        if user.source is used and user.size == used.size:
            stack += [(user, own) for own in reversed(user.users)]
        else:
            found.append(user)
    return found


def next_use(node: Node) -> Node | None:
    """The only one of `uses_of`, if it keeps the size."""
    uses = uses_of(node)
    return uses[0] if len(uses) == 1 and uses[0].size == node.size else None


def narrowed(node: Node) -> np.dtype:
    """The type to write: 16 bits, if every user casts to that. XLA cancels the cast back."""
    while all(user.source is node and user.size == node.size for user in node.users):
        dtypes = {user.dtype for user in node.users}
        if len(dtypes) == 1 and dtypes != {node.dtype}:
            return min(*dtypes, node.dtype, key=lambda dtype: dtype.itemsize)
        if len(node.users) != 1:
            break
        node = node.users[0]
    return node.dtype
